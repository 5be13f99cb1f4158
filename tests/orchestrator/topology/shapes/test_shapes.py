"""Fat trees, tori, meshes and rails, and the algorithms that use their tiers."""

import itertools
from collections import Counter

import numpy as np
import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from tests.nodes.collectives.reference import check_calls, job_of, make_call
from tests.support import HOSTILE
from tests.traffic import FRAME, FRAME_US, MIB, PLAIN, send


def wiring_of(**shape):
    return load_topology({"shape": shape}).wiring


def ports(wiring):
    """How many switches of each kind have how many ports."""
    return Counter(
        (wiring.names[each].rstrip("0123456789"), len(wiring.channels_from(each))) for each in wiring.switches
    )


@pytest.mark.parametrize(
    ("shape", "switches", "longest"),
    [
        ({"kind": "fat-tree", "xpus": 16}, {("leaf", 4): 8, ("spine", 4): 8, ("core", 4): 4}, 6),
        ({"kind": "fat-tree", "xpus": 128}, {("leaf", 8): 32, ("spine", 8): 32, ("core", 8): 16}, 6),
        (
            {"kind": "fat-tree", "xpus": 24, "oversubscription": "3:1", "radix": 4},
            {("leaf", 8): 4, ("spine", 4): 4, ("core", 2): 4},
            6,
        ),
        ({"kind": "torus", "xpus": 20}, {("r", 5): 20}, 2 + 2 + 2),
        ({"kind": "torus", "xpus": 64, "dimensions": 3}, {("r", 7): 64}, 2 + 3 * 2),
        ({"kind": "mesh", "xpus": 24, "dims": [4, 3, 2]}, {("r", 1 + 3 + 2 + 1): 24}, 2 + 3),
        (
            {"kind": "rail", "xpus": 48, "hosts_per_segment": 3, "tors": 2, "planes": 2, "spines": 5},
            {("sw", 8): 6, ("tor", 3 + 5): 32, ("spine", 16): 10},
            4,
        ),
    ],
)
def test_a_shape_has_the_parts_and_the_longest_path_of_its_definition(shape, switches, longest):
    topology = load_topology({"shape": shape})
    path = path_map_of(topology).worst_among(range(topology.wiring.xpus))
    assert (ports(topology.wiring), path.cables) == (switches, longest)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"kind": "fat-tree", "xpus": 102}, "use 100 or 108"),
        ({"kind": "fat-tree", "xpus": 20, "radix": 4}, "use 16$"),
        ({"kind": "fat-tree", "xpus": 16, "radix": 5}, "use 6"),
        ({"kind": "torus", "xpus": 13}, "use 12 or 14"),
        ({"kind": "mesh", "xpus": 9, "dimensions": 3}, "use 8 or 12"),
        ({"kind": "mesh", "xpus": 9, "dims": [2, 4]}, "make 8 xPUs"),
        ({"kind": "mesh", "xpus": 4096, "dimensions": 1}, "the limit is"),
        ({"kind": "rail", "xpus": 20}, "use 16 or 24"),
        ({"kind": "rail", "xpus": 16, "planes": 2}, "shape.tors is 1"),
        (
            {"kind": "rail", "xpus": 16, "scale_up": {"optics": "copper", "length": "9m"}},
            "shape.scale_up: copper",
        ),
    ],
)
def test_a_count_that_a_shape_cannot_have_is_refused_with_the_nearest(shape, words):
    with pytest.raises(ConfigError, match=words):
        wiring_of(**shape)


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_oversubscription_slows_traffic_between_pods_by_its_ratio(ratio):
    shape = {"kind": "fat-tree", "xpus": 8 * ratio, "radix": 4, "oversubscription": ratio}
    flows = [(rank, rank + 4 * ratio, MIB) for rank in range(4 * ratio)]
    result = send(flows, {"switch.buffer": "8MiB"}, {**PLAIN, "shape": shape})
    assert result.time_us == pytest.approx(ratio * 256 * FRAME_US + 14, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("control", ["pfc", "credits"])
@pytest.mark.parametrize(
    ("shape", "stride"),
    [({"kind": "torus", "xpus": 7, "dimensions": 1}, 3), ({"kind": "torus", "xpus": 25}, 12)],
)
def test_virtual_lanes_keep_a_lossless_torus_from_deadlock(shape, stride, control):
    flows = [(rank, (rank + stride) % shape["xpus"], MIB // 4) for rank in range(shape["xpus"])]
    tight = {"links.flow_control": control, "switch.pause_above": 2 * FRAME, "links.credits": 3 * FRAME}
    counters = send(flows, tight, {**PLAIN, "shape": shape}).counters
    assert counters.watchdog_trips == counters.congestion_drops == 0
    assert send(
        flows, {**tight, "qos.lanes": 1}, {**PLAIN, "shape": shape}, check=False
    ).counters.watchdog_trips


RAILS = {"shape.kind": "rail", "shape.xpus_per_host": 4, "shape.xpus": 12, "shape.hosts_per_segment": 2}
TIERED = ["allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "alltoall"]


@pytest.mark.slow
@pytest.mark.parametrize("collective", TIERED)
@pytest.mark.parametrize("ranks", [1, 3, 5, 8, 11])
def test_hierarchical_gives_what_numpy_does_also_where_hosts_are_part_full(collective, ranks):
    rng = np.random.default_rng(ranks)
    cases = zip([(), (0,), (3,), (5, 7), (2001,)], itertools.cycle(["sum", "avg", "max"]))
    calls = [
        make_call(rng, collective, "hierarchical", ranks, shape, np.dtype("f4"), op) for shape, op in cases
    ]
    check_calls(fabriclab.run, calls, RAILS | HOSTILE, ranks=ranks)


@pytest.mark.parametrize("collective", ["barrier", "dispatch", "combine"])
def test_the_other_collectives_are_hierarchical_by_default_on_rails(collective):
    result = fabriclab.run("plain", ranks=11, set=RAILS | HOSTILE, **job_of(collective, size="16KiB"))
    assert result.algorithms[collective] == ["hierarchical"]


def test_a_group_in_any_order_finds_its_hosts():
    async def main(xpu):
        group = await xpu.split(xpu.rank % 3 == 0, key=xpu.rank * 5 % 12)
        return (await group.allgather(np.array(xpu.rank), algo="hierarchical")).tolist()

    order = sorted(range(12), key=lambda rank: rank * 5 % 12)
    assert fabriclab.run("plain", main, set=RAILS).ranks[1].result == [rank for rank in order if rank % 3]


@pytest.mark.slow
def test_hierarchical_uses_the_fast_fabric_first():
    settings = {"shape.kind": "rail", "shape.xpus": 16, "switch.reduce_slots": 0}
    tiered, ring = (
        fabriclab.run("plain", size="2MiB", algo=algo, set=settings) for algo in ("hierarchical", "ring")
    )
    slow_us = 2 * MIB * 8 / 400e3
    # An eighth crosses each rail, and seven eighths twice inside the host, eight times faster.
    assert slow_us / 8 < tiered.time_us < 1.3 * (slow_us / 8 + 2 * 7 / 8 * slow_us / 8) + 4
    assert ring.time_us > 2 * 15 / 16 * slow_us


@pytest.mark.slow
def test_a_hierarchical_alltoall_keeps_to_its_rails():
    job = {"collective": "alltoall", "size": "64KiB", "faults": ["kill=spine*,standing=true"]}
    settings = {"shape.kind": "rail", "shape.xpus": 16}
    assert fabriclab.run("plain", algo="hierarchical", set=settings, **job).ok
    with pytest.raises(fabriclab.PeerUnreachable):
        fabriclab.run("plain", algo="direct", set=settings, **job)
