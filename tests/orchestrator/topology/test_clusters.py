"""The bundled clusters with two networks, and how they grow."""

import re
from collections import Counter

import pytest

import fabriclab
from fabriclab.model.addresses import NetworkId
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.shapes.spine_tiers import non_blocking


def rails_of(radix, xpus, **more):
    shape = {"kind": "rail", "xpus": xpus, "radix": radix, **more}
    return load_topology({"shape": shape, "scale_up": {"xpus": 256}}).wiring


@pytest.mark.parametrize(("cluster", "server"), [("dgx-h100", "nvlink"), ("dgx-a100", "nvlink-a100")])
@pytest.mark.parametrize("job", [{"size": "4KiB"}, {"size": "512KiB", "algo": "ring"}])
def test_one_server_takes_the_time_of_its_network_alone(cluster, server, job):
    library = {"library": "nccl", "nccl.gpu": cluster.removeprefix("dgx-")}
    alone = fabriclab.run(server, set=library, **job).time_us
    assert fabriclab.run(cluster, set={"shape.xpus": 8}, **job).time_us == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize(("xpus", "per_host"), [(1, 8), (3, 1), (11, 8), (5, 2)])
def test_servers_may_have_one_gpu_or_be_part_full(xpus, per_host):
    result = fabriclab.run("dgx-h100", size="4KiB", set={"shape.xpus": xpus, "shape.xpus_per_host": per_host})
    assert result.ok and len(result.ranks) == xpus


@pytest.mark.parametrize(
    ("gpus", "spines", "cores"),
    [(512, 8, 0), (1024, 16, 0), (2048, 32, 0), (4096, 128, 64), (8192, 256, 128), (16384, 512, 256)],
)
def test_the_tiers_are_those_of_the_superpod_reference_architecture(gpus, spines, cores):
    tiers = non_blocking(leaves=gpus // 32, downlinks=32, radix=64)
    assert (tiers.spines, tiers.cores) == (spines, cores)


@pytest.mark.parametrize("more", [{}, {"xpus_per_host": 1}, {"xpus_per_host": 3, "tors": 2, "planes": 2}])
@pytest.mark.parametrize("xpus", [2, 17, 40, 70, 150, 200])
def test_no_switch_has_more_ports_than_the_radix_or_fewer_uplinks_than_downlinks(xpus, more):
    wiring = rails_of(10, xpus, **more)
    height = {"nic": 0, "tor": 1, "spine": 2, "core": 3}
    tier = [height.get(re.sub(r"\d", "", name)) for name in wiring.names]
    up, down = Counter(), Counter()
    for cable in wiring.cables_in(NetworkId.SCALE_OUT):
        lower, upper = sorted(wiring.ends(cable), key=tier.__getitem__)
        up[lower] += 1
        down[upper] += 1
    top = max(tier[switch] for switch in down)
    assert max((up + down).values()) <= 10
    assert all(up[switch] >= down[switch] for switch in down if tier[switch] < top)


@pytest.mark.parametrize(("name", "nic_Gbps", "radix"), [("dgx-h100", 400, 64), ("dgx-a100", 200, 40)])
def test_a_resized_cluster_does_not_block_whatever_spines_its_profile_has(name, nic_Gbps, radix):
    result = fabriclab.check(name, set={"shape.xpus": 320})
    assert result.networks[0].bisection_Gbps == 160 * nic_Gbps
    assert max(each.ports for each in result.parts.switches) == radix


def test_a_job_crosses_the_cores():
    small = {"shape.radix": 4, "shape.xpus": 12, "shape.xpus_per_host": 2}
    assert "core0" in rails_of(4, 12, xpus_per_host=2).names
    assert fabriclab.run("dgx-h100", collective="alltoall", size="12KiB", set=small).ok


@pytest.mark.parametrize(
    ("xpus", "more", "words"),
    [(64, {"hosts_per_segment": 3}, "use 2 or fewer"), (64, {}, "three tiers of switches with 4 ports")],
)
def test_what_the_radix_cannot_hold_is_refused(xpus, more, words):
    with pytest.raises(fabriclab.ConfigError, match=words):
        rails_of(4, xpus, **more)
