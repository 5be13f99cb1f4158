"""How flows find and get over an outage or a late path, each held against frames."""

import pytest

from fabriclab.api.running import run_quietly
from tests.flow.helpers import LEAF_SPINE, MIB, send
from tests.support import errors

KIB = 2**10
FIDELITIES = ("timing", "flow")


def times(flows, topology, settings=(), **options):
    return [send(flows, topology, settings, each, **options).time_us for each in FIDELITIES]


def ring(collective, fidelity, faults=(), topology="plain", size="1MiB", **options):
    options = {"collective": collective, "algo": "ring", "size": size, "faults": list(faults), **options}
    return run_quietly(topology, None, fidelity=fidelity, workers=0, check=False, **options)


@pytest.mark.parametrize("at", ["2us", "12us", "40us"])
def test_the_timer_runs_from_the_last_acknowledgement_and_shortens_with_each(at):
    frames, flows = times([(0, 4, MIB)], LEAF_SPINE, faults=[f"blackhole=nic0-leaf0,at={at},duration=60us"])
    assert flows == pytest.approx(frames, rel=0.08)


def test_a_lost_tail_waits_for_the_timeout_though_other_paths_work():
    flow = [(0, 4, 64 * KIB)]
    frames, flows = times(flow, LEAF_SPINE, faults=["flap=leaf0-spine0,at=4us,duration=3us"])
    assert flows > 2 * send(flow, LEAF_SPINE).time_us
    assert flows == pytest.approx(frames, rel=0.15)


def test_a_ring_waits_for_the_frames_that_a_brief_outage_has_lost():
    topology = {"profile": "uec", "shape": {"kind": "leaf-spine", "xpus": 8, "xpus_per_leaf": 4, "spines": 4}}
    flap = ["flap=leaf1-spine2,at=10us,duration=2us"]
    frames, flows = (ring("reduce_scatter", each, flap, topology).time_us for each in FIDELITIES)
    assert flows > ring("reduce_scatter", "flow", [], topology).time_us + 10
    assert flows == pytest.approx(frames, rel=0.1)


@pytest.mark.parametrize(
    ("collective", "fault"),
    [
        ("gather", "blackhole=nic1-sw0,at=12us,duration=100us"),
        ("scatter", "blackhole=nic7-sw0,at=9us,duration=5us"),
    ],
)
def test_a_hop_of_a_chain_loses_nothing_before_it_starts_or_after_it_ends(collective, fault):
    for fidelity in FIDELITIES:
        healthy = ring(collective, fidelity).time_us
        assert ring(collective, fidelity, [fault]).time_us == pytest.approx(healthy, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("collective", ["scatter", "broadcast", "reduce"])
@pytest.mark.parametrize("size", ["1KiB", "1MiB"])
@pytest.mark.parametrize("ranks", [2, 8])
def test_a_chain_does_not_get_past_a_hop_that_was_cut_before_it_started(collective, size, ranks):
    cut = [f"blackhole=nic{ranks - 1}-sw0,at=1ns"]
    result = ring(collective, "flow", cut, size=size, ranks=ranks, set={"transport.give_up": "500us"})
    assert not result.ok
    assert "PeerUnreachable" in str(errors(result))


def test_a_sprayed_connection_leaves_a_path_whose_frames_come_late():
    planes = {"profile": "nvlink", "shape": {"kind": "single-tier", "xpus": 4, "planes": 2}}
    frames, flows = times([(0, 1, 4 * MIB)], planes, faults=["degrade=nic1-sw0,at=1us,delay=5us"])
    assert flows == pytest.approx(frames, rel=0.25)


def test_a_nic_gives_fewer_frames_to_a_port_that_is_short_of_credits():
    """The delay is within the reordering allowance, so the port stays in use."""
    planes = {"profile": "nvlink", "shape": {"kind": "single-tier", "xpus": 4, "planes": 2}}
    frames, flows = times([(0, 1, 4 * MIB)], planes, faults=["degrade=nic0-sw0,at=1us,delay=800ns"])
    assert flows == pytest.approx(frames, rel=0.15)
