"""Each connection uses what both of its ends have."""

import pytest

from fabriclab.orchestrator.topology.planning.plan import Blueprint
from tests.orchestrator.topology.bring_up.fabrics import (
    HEADER,
    LEAVES,
    MTU,
    found,
    load,
    muted,
    per_frame,
    put,
    wire_ns,
)
from tests.support import HOSTILE, fingerprint, run, write


def nic(match, **abilities):
    return {"devices": [{"match": match, **abilities}]}


def incast(folder, settings):
    flows = write(folder, "in.csv", "src,dst,size\n" + "".join(f"{n},0,256KiB\n" for n in (1, 2, 3)))
    return run(flows=flows, xpus=4, set=settings)


@pytest.mark.parametrize(("src", "dst", "mtu"), [(0, 1, 1024), (1, 0, 1024), (2, 3, MTU)])
def test_frames_fit_the_smaller_mtu_of_each_pair(tmp_path, src, dst, mtu):
    frames = MTU // mtu
    expected = (2 * frames, wire_ns(frames * (mtu + HEADER), 400))
    assert per_frame(tmp_path, nic("nic1", mtu=1024), src=src, dst=dst) == expected


def test_one_end_without_selective_retransmit_makes_it_go_back_n(tmp_path):
    drop = {"drop": "nic0->sw0", "nth": 5}
    whole = put(tmp_path, {"transport.recovery": "go-back-n"}, drop)
    assert whole.counters.retransmitted > 1
    for end in ("nic0", "nic1"):
        assert fingerprint(put(tmp_path, nic(end, selective=False), drop)) == fingerprint(whole)
    assert put(tmp_path, nic("nic2", selective=False), drop).counters.retransmitted == 1


@pytest.mark.parametrize(("dst", "gbps"), [(1, 400), (2, 800)])
def test_one_end_without_spraying_keeps_it_to_one_plane(tmp_path, dst, gbps):
    settings = {"shape.planes": 2} | nic("nic1", spray=False)
    assert per_frame(tmp_path, settings, dst=dst)[1] == wire_ns(MTU + HEADER, gbps)


@pytest.mark.parametrize(
    ("wanted", "has", "used"),
    [("hpcc", ["dcqcn"], "dcqcn"), ("rccc", ["dcqcn", "hpcc"], "hpcc"), ("hpcc", [], "none")],
)
def test_a_pair_falls_back_on_a_controller_that_both_have(tmp_path, wanted, has, used):
    mixed = incast(tmp_path, {"transport.congestion": wanted} | nic("nic0", controllers=has))
    assert fingerprint(mixed) == fingerprint(incast(tmp_path, {"transport.congestion": used}))
    assert fingerprint(mixed) != fingerprint(incast(tmp_path, {"transport.congestion": wanted}))


def test_the_matrix_can_take_an_ability_away(tmp_path):
    rules = [{"match": "nic1", "action": "degrade", "without": "spray"}]
    assert per_frame(tmp_path, {"shape.planes": 2, "compatibility": rules})[1] == wire_ns(MTU + HEADER, 400)


def test_without_its_frames_an_ability_is_not_learnt():
    heard, unheard = load(nic("nic1", mtu=1024)), load(nic("nic1", mtu=1024), muted("nic1->sw0"))
    assert found(heard, "limited") == ["nic1 has an MTU of 1 KiB"]
    assert not found(unheard, "limited") and not Blueprint(unheard, 0).fabric.abilities


@pytest.mark.parametrize("collective", ["allreduce", "alltoall"])
def test_mixed_nics_are_right_over_hostile_wires(collective):
    devices = [{"match": "nic0..2", "mtu": 1000}, {"match": "nic2..5", "selective": False}]
    result = run(set=LEAVES | HOSTILE | {"devices": devices}, collective=collective, size="16KiB")
    assert result.ok and result.counters.retransmitted
