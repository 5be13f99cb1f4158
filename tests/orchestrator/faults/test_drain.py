"""A drain moves traffic off a part with nothing lost or resent, and the part can then be cut or killed."""

import random

import numpy as np
import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.transport.endpoint import Endpoint
from tests.support import PLANES, counted, events, fingerprint, returned, run, servers, write

# A quick manager keeps the runs short.
QUICK = {"manager.converge": "3us", "manager.detect": "2us"}
HARMS = ("lost", "retransmitted", "duplicate_drops", "stale_drops", "congestion_drops")
TWO_LEAVES = {"shape.xpus": 4, "shape.xpus_per_leaf": 2, "shape.spines": 2}
TWO_PLANES = {"shape.xpus": 4, **PLANES}
# Each has a topology, its settings, and the parts that can be drained.
FABRICS = {
    "rocev2": ("rocev2", TWO_LEAVES, ["spine0", "leaf0-spine1"]),
    "infiniband": ("infiniband", TWO_LEAVES, ["spine0", "leaf1-spine0"]),
    "uec": ("uec", TWO_LEAVES, ["spine1", "leaf0-spine0"]),
    "upn512": ("upn512", TWO_PLANES, ["sw0", "nic1-sw1"]),
    "ualink": ("ualink", TWO_PLANES, ["nic2-sw0", "sw1"]),
    "hpn": ("hpn", {"shape.xpus": 4, "shape.xpus_per_host": 2}, ["tor0", "nic2-tor1", "sw0"]),
    "ub-mesh": ("ub-mesh", {"shape.xpus": 4, "shape.spares": 0, "transport.paths": "ecmp"}, ["r0-r1"]),
    "servers": (servers(4, 2, outer="infiniband", inner="nvlink"), {}, ["tor0", "nic1", "upnic2", "upsw0"]),
}


def harms(result):
    return {name: result.counters[name] for name in HARMS if result.counters[name]}


def time_of(result, kind):
    return events(result, kind)[0].time_us


def job_on(fabric, settings=(), **usual):
    topology, shape, _ = FABRICS[fabric]

    def job(*faults, **options):
        options = {"size": "96KiB", "fidelity": "timing", "workers": 0, **usual, **options}
        return fabriclab.run(topology, set={**QUICK, **shape, **dict(settings)}, faults=faults, **options)

    return job


def maintain(job, part, at=1.0, **options):
    """Cuts or kills the part the moment that it is empty, and puts it back as the repair ends."""
    step = job().time_us
    drain = {"drain": part, "at": f"{at}us"}
    empty = time_of(job(drain, iters=int(2 + (at + 25) / step)), "empty")
    work = {"flap" if "-" in part else "kill": part, "at": f"{round(empty * 1e6) + 1}ps", "duration": "6us"}
    drain["duration"] = f"{empty - at + 6.1:.3f}us"
    return job(drain, work, iters=int(3 + (empty + 35) / step), **options)


def assert_harmless(result):
    assert harms(result) == {}
    assert time_of(result, "drained") <= time_of(result, "empty") < time_of(result, "detected")
    assert not any("new reduction trees" in event.what for event in events(result, "rerouted"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fabric", "algo"),
    [
        ("rocev2", "ring"),
        ("infiniband", "switch"),
        ("upn512", "switch"),
        ("hpn", "ring"),
        ("servers", "direct"),
    ],
)
def test_work_on_a_drained_part_costs_no_frame_and_without_the_drain_it_does(fabric, algo):
    job = job_on(fabric, algo=algo, size="256KiB")
    part = FABRICS[fabric][2][0]
    result = maintain(job, part)
    assert_harmless(result)
    assert time_of(result, "undrained") < result.time_us
    mid_step = f"{0.6 * job().time_us:.3f}us"
    assert job({"kill": part, "at": mid_step, "duration": "6us"}).counters["lost"] > 0


@pytest.mark.slow
@counted(2, 96)
def test_so_on_any_fabric_with_any_algorithm_paths_and_time(count):
    for seed in range(count):
        draw = random.Random(seed).choice
        fabric = list(FABRICS)[(seed + 3) % len(FABRICS)]
        settings = {"transport.paths": draw(["ecmp", "pinned"]), "transport.connections": draw([1, 2])}
        if fabric in ("uec", "upn512", "ualink"):
            settings["transport.paths"] = draw(["ecmp", "spray", "adaptive", "weighted"])
        algos = ["ring", "direct", *["switch"] * 2 * (fabric in ("infiniband", "upn512"))]
        job = job_on(fabric, settings, algo=draw(algos), seed=seed, fidelity=draw(["full", "timing"]))
        assert_harmless(maintain(job, draw(FABRICS[fabric][2]), at=draw([0.3, 1, 2.7, 4.1])))


def test_without_the_hold_go_back_n_takes_the_new_path_for_a_loss(monkeypatch):
    far_spine = {"degrade": "leaf0-spine0", "set": {"delay": "3us"}, "standing": True}
    job = job_on("rocev2", {"transport.paths": "pinned"}, collective="alltoall", size="2MiB")
    drain = {"drain": "spine0", "at": "1us"}
    held = job(far_spine, drain)
    assert harms(held) == {}
    assert "traffic was held for" in events(held, "drained")[0].what
    monkeypatch.setattr(Endpoint, "hold", lambda self, except_to: None)
    monkeypatch.setattr("fabriclab.orchestrator.manager.draining._PATIENCE_RTTS", 0)
    assert job(far_spine, drain).counters["retransmitted"] > 0


def test_traffic_whose_path_stays_is_not_held():
    job = job_on("rocev2", ranks=2, size="512KiB")
    result = job("drain=spine0,at=1us")
    assert (result.time_us, time_of(result, "drained")) == (job().time_us, 4)


def test_a_collective_that_some_ranks_have_begun_keeps_its_trees_and_the_switch_waits_for_it():
    async def main(xpu):
        await xpu.compute("40us" if xpu.rank == 2 else "1us")
        first = await xpu.allreduce(np.full(4096, xpu.rank, np.int32), algo="switch")
        await xpu.compute("20us")
        return int(first[0]), int((await xpu.allreduce(first, algo="switch"))[-1])

    faults = ["drain=sw0,at=5us", "kill=sw0,at=58us"]
    result = fabriclab.run("upn512", main, set={**QUICK, **TWO_PLANES}, faults=faults)
    assert returned(result) == [(6, 24)] * 4
    assert time_of(result, "drained") == 8
    assert 40 < time_of(result, "empty") < 58
    assert (harms(result), result.counters["host_fallbacks"]) == ({}, 0)


def test_a_group_window_outlives_the_reboot_of_an_engine_that_knew_its_address():
    async def main(xpu):
        window = await xpu.group_window(np.full(4096, xpu.rank, np.int32))
        sums = set()
        while xpu.now < 45e-6:
            sums.update((await window.pull_reduced(0, 2048)).tolist())
            await window.push_all(2048 + xpu.rank, np.ones(1, np.int32))
        await xpu.barrier()
        return sorted(sums)

    faults = ["drain=sw0,at=5us,duration=20us", "restart=sw0,at=22us"]
    result = fabriclab.run("upn512", main, set={**QUICK, **TWO_PLANES}, faults=faults)
    assert returned(result) == [[6]] * 4
    assert time_of(result, "empty") < 22 < time_of(result, "undrained") < 40
    assert (harms(result), result.counters["host_fallbacks"]) == ({}, 0)


def test_flows_leave_a_drained_spine_and_do_not_stall_when_it_dies():
    job = job_on("uec", fidelity="flow", size="8MiB", collective="alltoall")
    drained = job("drain=spine0,at=1us")
    assert time_of(drained, "empty") < 20
    assert job("drain=spine0,at=1us", "kill=spine0,at=20us").time_us == pytest.approx(drained.time_us)
    assert drained.time_us > 1.2 * job().time_us


@pytest.mark.slow
def test_every_placement_gives_the_same_run():
    job = job_on("upn512", algo="switch", iters=12)
    faults = ["drain=sw0,at=1us,duration=18us", "restart=sw0,at=16us"]
    alone, spread = (fingerprint(job(*faults, workers=workers)) for workers in (0, 3))
    assert spread == alone


@pytest.mark.parametrize(
    ("faults", "problem"),
    [
        (["drain=sw*"], "draining sw0, sw1 would leave xpu0 no path to xpu1"),
        (["drain=nic2"], "draining nic2 would leave xpu2 no path to xpu0"),
        (["drain=xpu1"], "xpu1 runs a rank"),
        (["drain=sw0,duration=9us", "drain=nic1->sw1,at=8us"], "xpu1 no path to xpu0 while sw0 is drained"),
    ],
)
def test_a_drain_that_would_cut_the_fabric_is_refused_before_the_run(faults, problem):
    with pytest.raises(ConfigError, match=problem):
        run(xpus=3, set=PLANES, faults=faults)


def test_the_xpus_of_another_job_are_no_way_round_a_drained_nic(tmp_path):
    jobs = "jobs: [{name: a, xpus: [0, 2], size: 4KiB}, {name: b, xpus: [1, 3], size: 4KiB}]"
    with pytest.warns(UserWarning, match="no path to xpu. but through the xPUs of another job"):
        fabriclab.run(servers(4, 2), job=write(tmp_path, "jobs.yaml", jobs), faults=["drain=nic0"])


async def chatter(xpu):
    while (await xpu.allreduce(np.array([xpu.now]), op="max", algo="ring"))[0] < 60e-6:
        await xpu.compute("4us")


def chat(*faults, **options):
    return run(chatter, 3, set={**QUICK, **PLANES}, faults=faults, **options)


def test_a_drain_is_refused_at_its_time_if_a_failure_has_taken_the_other_way():
    with pytest.warns(UserWarning, match="refused, since draining sw0 would leave xpu1 no path to xpu0"):
        result = chat("down=nic1-sw1,at=1us", "drain=sw0,at=9us,duration=5us")
    assert result.faults[1].fired_us is None
    assert [len(events(result, kind)) for kind in ("refused", "drained", "over")] == [1, 0, 0]


def test_a_drained_part_carries_traffic_while_it_is_the_only_way_and_then_empties_again():
    result = chat("drain=sw0,at=1us", "flap=nic1-sw1,at=15us,duration=20us")
    (needed,) = events(result, "needed")
    assert needed.what == "sw0 is drained, but is the only way left from xpu1 to xpu0"
    before, after = (event.time_us for event in events(result, "empty"))
    assert before < needed.time_us < 35 < after


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("drain=sw0,at=1us,duration=2us", "moved no traffic"),
        ("undrain=sw0", "never fired.*sw0 was not drained"),
    ],
)
def test_a_drain_or_an_undrain_that_does_nothing_says_so(fault, warning):
    with pytest.warns(UserWarning, match=warning):
        assert not events(chat(fault), "rerouted")


def test_a_link_that_is_up_but_drops_full_frames_is_no_way_round():
    with pytest.warns(UserWarning, match="refused, since draining sw0 would leave xpu1 no path"):
        chat("degrade=nic1-sw1,mtu=512,at=1us", "drain=sw0,at=9us")


def test_a_part_is_put_back_when_its_last_drain_ends_or_by_undrain():
    overlapping = chat("drain=sw0,at=1us,duration=20us", "drain=sw0,at=9us,duration=30us")
    assert [round(event.time_us) for event in events(overlapping, "undrained")] == [42]
    assert 23 <= time_of(chat("drain=sw0,at=1us", "undrain=sw0,at=20us"), "undrained") < 27


def test_a_black_hole_can_be_drained_though_its_frames_never_arrive():
    result = job_on("rocev2", {"transport.paths": "pinned"})("blackhole=spine0,at=1us", "drain=spine0,at=2us")
    assert result.counters["lost"] > 0
    assert time_of(result, "drained") < result.time_us


@pytest.mark.parametrize(
    ("faults", "found"),
    [
        (["drain=sw0,at=1us", "kill=sw0,at=20us"], []),
        (["drain=nic1-sw0,at=1us,duration=30us", "flap=nic1-sw0,at=20us,duration=5us"], []),
        (["drain=sw0,at=1us,duration=25us", "kill=sw0,at=20us"], ["sw0"]),
        (["restart=sw0,at=1us", "drain=sw0,at=20us"], ["sw0"]),
    ],
)
def test_only_what_fails_while_it_is_in_use_is_a_finding(tmp_path, faults, found):
    chat(*faults, out=tmp_path / "run")
    assert [finding.where for finding in fabriclab.diagnose(tmp_path / "run").findings] == found
