"""What the library chooses and lays out, against what NCCL is known to, and what a user can force."""

from collections import Counter

import numpy as np
import pytest

import fabriclab
from fabriclab.nodes.collectives.kinds import ALLREDUCE
from fabriclab.nodes.collectives.nccl.layout import NO_PARENT, Layout, depths_in, double_binary_tree
from fabriclab.nodes.collectives.rails import Rails, Seat
from fabriclab.orchestrator.jobs.algorithms import Algorithms
from fabriclab.orchestrator.topology.keys.nccl_keys import NcclKeys
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import cli, cli_json, write

KIB = 2**10
MIB = 2**20


def choice(gpus, size, topology="dgx-h100", **keys):
    shape = {"kind": "rail", "xpus": gpus}
    bundled = load_topology(topology).written
    loaded = load_topology(bundled | {"shape": shape, "nccl": bundled["nccl"] | keys})
    return Algorithms(loaded, range(gpus)).built_in(ALLREDUCE, None, size)


@pytest.mark.parametrize(
    ("topology", "gpus", "size", "before", "from_there"),
    [
        # These sizes follow from the tables in NCCL's tuning.cc, and were worked out apart from our code.
        ("dgx-h100", 8, 2 * MIB, "ring-ll", "nvls"),
        ("dgx-h100", 16, 256 * KIB, "tree-ll", "tree-ll128"),
        ("dgx-h100", 16, 4 * MIB, "tree-ll128", "nvls-tree"),
        ("dgx-a100", 128, 256 * KIB, "tree-ll", "tree-ll128"),
        ("dgx-a100", 128, 256 * MIB, "tree-ll128", "ring-ll128"),
    ],
)
def test_it_changes_its_allreduce_where_nccl_does(topology, gpus, size, before, from_there):
    assert choice(gpus, size // 2, topology) == f"nccl-{before}"
    assert choice(gpus, size, topology) == f"nccl-{from_there}"


def test_four_h100s_keep_to_a_ring():
    """NCCL tries no path above 60 GB/s, so it expects 204 GB/s of four heads, and 240 of a ring."""
    assert choice(4, 1024 * MIB) == "nccl-ring-simple"


def test_the_largest_calls_of_many_a100s_take_a_ring_in_simple():
    """NCCL changes to it between 512 MiB and 1 GiB. We do at 465 MB, since we count a NIC as 3% faster."""
    assert choice(128, 1024 * MIB, "dgx-a100") == "nccl-ring-simple"


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ({"algorithm": "ring"}, "nccl-ring-simple"),
        ({"protocol": "ll"}, "nccl-ring-ll"),
        ({"algorithm": "tree", "protocol": "ll128"}, "nccl-tree-ll128"),
        # One node has no NVLS tree, and an A100 no NVLS.
        ({"algorithm": "nvls-tree"}, "nccl-nvls"),
        ({"gpu": "a100"}, "nccl-ring-simple"),
    ],
)
def test_the_topology_can_force_it(keys, chosen):
    assert choice(8, 256 * MIB, **keys) == chosen


def test_a_name_without_a_protocol_leaves_that_to_each_call():
    async def main(xpu):
        for elements in (8, 2**19):
            await xpu.allreduce(np.ones(elements, np.float32), algo="NCCL_Ring")

    result = fabriclab.run("dgx-h100", main, set={"shape.xpus": 2, "transport.burst": "auto"}, workers=0)
    assert result.algorithms == {"allreduce": ["nccl-ring-ll", "nccl-ring-simple"]}


def layout_of(nodes, per_node):
    ranks = range(nodes * per_node)
    return Layout(Rails([rank // per_node for rank in ranks], [Seat(0, rank % per_node) for rank in ranks]))


@pytest.mark.parametrize(("nodes", "per_node"), [(2, 2), (2, 8), (3, 8), (4, 3), (5, 3), (6, 1)])
def test_every_nic_carries_one_ring_each_way_and_no_cable_hop_changes_rail(nodes, per_node):
    layout = layout_of(nodes, per_node)
    crossings = []
    for path in range(per_node):
        ring = layout.ring(path)
        assert sorted(ring) == list(range(nodes * per_node))
        hops = zip(ring, np.roll(ring, -1), strict=True)
        crossings += [(one, other) for one, other in hops if one // per_node != other // per_node]
    senders, receivers = np.array(crossings).T
    assert sorted(senders) == sorted(receivers) == list(range(nodes * per_node))
    assert (senders % per_node == receivers % per_node).all()


@pytest.mark.parametrize("nodes", [2, 3, 4, 7, 12, 13, 64])
def test_the_two_trees_share_the_work(nodes):
    trees = [double_binary_tree(nodes, is_second=is_second) for is_second in (False, True)]
    children = [Counter(parents[parents != NO_PARENT].tolist()) for parents in trees]
    for parents, own in zip(trees, children, strict=True):
        assert (parents == NO_PARENT).sum() == 1 and max(own.values()) <= 2
        assert depths_in(parents).max() <= (nodes - 1).bit_length()
    # With an odd number, the first root also has a child in the second tree.
    assert len(children[0].keys() & children[1].keys()) <= nodes % 2


def test_the_first_tree_is_the_one_that_nccl_describes():
    assert double_binary_tree(14, is_second=False).tolist() == [-1, 2, 4, 2, 8, 6, 4, 6, 0, 10, 12, 10, 8, 12]


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("nvlink --algo nccl-ring", "needs the library; give the topology library: nccl"),
        ("dgx-h100 --algo nccl-rnig", "did you mean 'nccl-ring'"),
        ("dgx-h100 --algo nccl-tree --collective allgather", "has no allgather; choose from nccl-ring"),
        ("dgx-h100 --algo nccl-nvls", "needs all ranks in one node"),
        ("dgx-h100 --algo nccl-nvls-tree --ranks 10", "needs 3 ranks or more in every node"),
        ("dgx-a100 --algo nccl-nvls --ranks 8", "needs engines in every node"),
        ("dgx-h100 --set nccl.algorithm=nvls --set nccl.protocol=ll", "nvls runs only in simple"),
        ("dgx-h100 --set nccl.channels=0", "nccl.channels"),
        ("dgx-h100 --set library=rccl", "nccl"),
        ("nvlink --set nccl.gpu=a100", "has no effect without the library"),
    ],
)
def test_what_cannot_run_is_refused(flags, told):
    done = cli("run", *flags.split())
    assert done.returncode == 2 and told in done.stderr


def test_the_outputs_say_which_software_ran():
    small = ("--size=1KiB", "--ranks=2", "--workers=0")
    told = cli("run", "dgx-h100", *small, "--set=nccl.protocol=ll128").stdout
    assert "nccl-tree-ll128 allreduce (sum) of 1 KiB fp32 on 2 xPUs of dgx-h100 with library nccl" in told
    assert "library nccl, for the H100; forced to protocol ll128" in told
    assert "no library, with the topology's costs under host" in cli("run", "nvlink", *small).stdout
    sweep = ("bench", "allreduce", "dgx-h100", "-b64K", "-e64K", "-g8", "--fidelity=flow")
    assert "# Software: library nccl, for the H100." in cli(*sweep).stdout
    document = cli_json(*sweep)
    # A ring in LL wants 4 KiB for each rank and channel.
    assert (document["library"], document["rows"][0]["channels"]) == ("nccl", 2)


def test_the_library_replaces_the_costs_of_a_profile_and_warns_of_a_users(tmp_path):
    job = {"size": "1KiB", "workers": 0}
    fitted = fabriclab.run("nvlink", set={"library": "nccl"}, **job)
    own = write(tmp_path, "own.yaml", "profile: nvlink\nlibrary: nccl\nhost: {call_cost: 1ms}\n")
    with pytest.warns(UserWarning, match="own.yaml:3: host.call_cost: has no effect"):
        assert fabriclab.run(own, **job).time_us == fitted.time_us < 20


@pytest.mark.parametrize(
    ("topologies", "options", "of_the_library"),
    [
        (["dgx-h100", "dgx-a100"], {}, [True, True]),
        (["dgx-h100", "nvlink"], {}, [False, False]),
        (["dgx-h100", "nvlink"], {"own_software": True}, [True, False]),
        (["dgx-h100", "nvlink"], {"set": {"library": "nccl"}}, [True, True]),
        (["dgx-h100"], {"sweep": {"library": ["none", "nccl"]}}, [False, True]),
    ],
)
def test_a_comparison_keeps_only_a_library_that_all_rows_share(topologies, options, of_the_library):
    rows = fabriclab.compare(topologies, size="1KiB", ranks=8, fidelity="flow", cores=1, **options).rows
    assert ["nccl-" in str(row.algorithms) for row in rows] == of_the_library


def test_a_run_folder_replays_with_its_library(tmp_path):
    first = fabriclab.run("dgx-a100", size="8KiB", set={"nccl.launch": "3us"}, out=tmp_path, workers=0)
    assert fabriclab.replay(tmp_path, workers=0).digest == first.digest


def test_a_b200s_channels_have_twice_the_rates_of_an_h100s_as_the_manual_says():
    h100, b200 = (NcclKeys(gpu=gpu).figures() for gpu in ("h100", "b200"))
    assert (b200.ll_rate, b200.channel_rate) == (2 * h100.ll_rate, 2 * h100.channel_rate)
