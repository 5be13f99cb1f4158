"""Collectives survive the loss of the switch that computes them, with the same bits."""

import asyncio

import numpy as np
import pytest

from fabriclab import Deadlock, WrongResult
from fabriclab.nodes.services.offload import host_fallback
from fabriclab.nodes.services.rma import target
from fabriclab.nodes.xpu.device import XpuDevice
from tests.nodes.collectives.reference import job_of
from tests.support import LEAF_SPINE, PLANES, cli, counted, events, returned, run

QUICK = {"manager.detect": "300ns", "manager.converge": "300ns"}
VICTIMS = [(PLANES, "sw0"), (PLANES, "sw1"), (LEAF_SPINE, "spine0"), (LEAF_SPINE, "spine1")]


def operand(rank, turn):
    return np.random.default_rng([rank, turn]).standard_normal(6000).astype(np.float32)


async def three_allreduces(xpu):
    return [await xpu.allreduce(operand(xpu.rank, turn), algo="switch") for turn in range(3)]


def in_tree_order(turn, ranks, per_leaf):
    operands = [operand(rank, turn) for rank in range(ranks)]
    leaves = [sum(operands[at + 1 : at + per_leaf], operands[at]) for at in range(0, ranks, per_leaf)]
    return sum(leaves[1:], leaves[0])


def instants(result, count):
    return [f"{round(result.time_us * 1e6 * index / count)}ps" for index in range(count)]


@counted(6, 200)
@pytest.mark.parametrize("manager", [{}, QUICK], ids=["usual", "quick"])
@pytest.mark.parametrize(("shape", "victim"), VICTIMS)
def test_a_switch_killed_at_any_instant_changes_no_bit(shape, victim, manager, count):
    expected = [in_tree_order(turn, 8, 3 if shape is LEAF_SPINE else 8).tobytes() for turn in range(3)]
    clean, fallbacks = run(three_allreduces, set=shape), 0
    for at in instants(clean, count):
        result = run(three_allreduces, set=shape | manager, faults=[{"kill": victim, "at": at}])
        assert [[y.tobytes() for y in ys] for ys in returned(result)] == [expected] * 8, at
        fallbacks += result.counters.host_fallbacks > 0
    assert fallbacks > count / 2


@counted(6, 200)
@pytest.mark.parametrize("fault", [{"restart": "sw0"}, {"kill": "sw0", "duration": "700ns"}])
def test_a_restarted_switch_never_mixes_old_rounds_into_new(fault, count):
    expected = [in_tree_order(turn, 4, 4).tobytes() for turn in range(3)]
    keys = PLANES | QUICK | {"links.duplicate": 0.3, "links.reorder": 0.3, "switch.reduce_slots": 2}
    refused = 0
    for at in instants(run(three_allreduces, 4, set=keys), count):
        result = run(three_allreduces, 4, set=keys, faults=[fault | {"at": at}])
        assert [[y.tobytes() for y in ys] for ys in returned(result)] == [expected] * 4, at
        refused += result.counters.stale_drops
    assert refused


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["kill=sw0,duration=1s", "flap=nic*-sw0,duration=1s", "blackhole=sw0,duration=1s"]
)
@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_a_plane_that_was_down_for_long_is_back_in_full_use(fabric, fault, algo):
    async def main(xpu):
        for start in (0, 0.5, 1.1, 1.2):
            await asyncio.sleep(start - xpu.now)
            began = xpu.now
            await xpu.allreduce(np.ones(2**18, np.float32), algo=algo)
            yield xpu.now - began

    async def times(xpu):
        return [time async for time in main(xpu)]

    healthy = returned(fabric.run("plain", times, ranks=3, set=PLANES))[0][0]
    _, during, _, after = returned(fabric.run("plain", times, ranks=3, set=PLANES, faults=[fault]))[0]
    assert during > 1.5 * healthy and after == pytest.approx(healthy, rel=0.02)


async def rank_1_misses_the_result(xpu):
    return await xpu.allreduce(operand(xpu.rank, 0)[:100], algo="switch"), xpu.now


MISSED = {
    "xpus": 3,
    "set": PLANES,
    "faults": ["down=sw*->nic1,at=1us", "kill=sw*,at=3us,duration=1us", "up=*,at=5us"],
}


def test_ranks_that_have_returned_serve_one_that_missed_the_result(monkeypatch):
    results = returned(run(rank_1_misses_the_result, **MISSED))
    assert {y.tobytes() for y, _ in results} == {in_tree_order(0, 3, 3)[:100].tobytes()}
    assert [now < 2e-6 for _, now in results] == [True, False, True]

    monkeypatch.setattr(host_fallback.HostFallback, "finish", lambda self, retained: self.drop(retained.key))
    with pytest.raises(Deadlock):
        run(rank_1_misses_the_result, **MISSED)


def test_a_straggler_that_starts_after_the_trees_have_moved_is_told(fabric):
    async def main(xpu):
        await xpu.compute("200us" if xpu.rank == 2 else 0)
        return [(await xpu.allreduce([xpu.rank + turn], algo="switch")).item() for turn in range(2)]

    result = fabric.run("plain", main, ranks=3, set=PLANES, faults=["kill=sw0,at=5us"])
    assert returned(result) == [[3, 6]] * 3
    # The second is in the other plane's engine.
    assert (result.counters.host_fallbacks, result.counters.switch_reductions) == (3, 1)


@counted(4, 60)
@pytest.mark.parametrize(
    "name", ["reduce", "reduce_scatter", "broadcast", "allgather", "barrier", "dispatch", "combine"]
)
@pytest.mark.parametrize(("shape", "victim"), VICTIMS[::2])
def test_every_switch_collective_survives(shape, victim, name, count):
    job = job_of(name, algo="switch", size="70KiB", dtype="bf16", iters=2, set=shape | QUICK)
    fallbacks = 0
    for at in instants(run(xpus=5, **job), count):
        fallbacks += run(xpus=5, **job, faults=[{"kill": victim, "at": at}]).counters.host_fallbacks
    assert fallbacks


def test_with_every_engine_gone_the_hosts_carry_on(fabric):
    keys = PLANES | {"overrides": [{"match": "sw1", "set": {"reduce_slots": 0}}]}
    result = fabric.run("plain", size="16KiB", iters=5, set=keys, faults=["kill=sw0"])
    assert (result.counters.host_fallbacks, result.counters.switch_reductions) == (5 * 8, 0)


def test_a_push_to_all_acts_once_though_it_is_sent_twice(monkeypatch):
    async def main(xpu):
        flags = np.zeros(1, np.int64)
        window, signals = await xpu.group_window(np.zeros(4)), await xpu.window(flags)
        await asyncio.sleep(20e-6 - xpu.now)
        if xpu.rank == 0:
            await window.push_all(0, [1, 2, 3, 4], signal=(signals, 0, 1))
        await asyncio.sleep(1e-3)
        return int(flags[0])

    # Rank 1 has the push, but its answer is held up until the engines have started afresh.
    job = {"xpus": 2, "faults": ["flap=nic1->sw0,at=20us,duration=50us"]}
    assert returned(run(main, **job)) == [1, 1]
    monkeypatch.setattr(target.RmaTarget, "_has_acted", lambda *_: False)
    assert returned(run(main, **job)) == [1, 2]


@pytest.mark.parametrize("size", [8, 2**18])
def test_inputs_are_let_go_once_all_have_the_result(monkeypatch, size):
    kept, real = [], XpuDevice.summary
    monkeypatch.setattr(
        XpuDevice,
        "summary",
        lambda self: kept.append(len(self._services.host_fallback.retained)) or real(self),
    )
    run(xpus=3, size=size, iters=200 if size == 8 else 5)
    assert max(kept) <= (32 if size == 8 else 0)


@pytest.mark.parametrize(("shape", "victim"), [*VICTIMS[::2], (LEAF_SPINE, "leaf1")])
@pytest.mark.parametrize("dtype", ["int8", "bf16", "fp64"])
def test_a_miscomputed_result_is_caught(fabric, shape, victim, dtype):
    with pytest.raises(
        WrongResult, match=r"rank \d's result in step 1 is wrong in 1 of \d+ elements: element \d+"
    ):
        fabric.run(
            "plain",
            size="32KiB",
            dtype=dtype,
            op="max",
            iters=3,
            set=shape,
            faults=[{"miscompute": victim, "step": 1}],
        )


def test_a_miscomputed_result_ends_the_command_with_status_1():
    done = cli("run", "plain", "--size=16KiB", "--fault=miscompute=sw0", "--workers=0")
    assert (
        done.returncode == 1 and "WrongResult: rank 0's result" in done.stderr and "element 0" in done.stderr
    )


def test_an_engine_that_stays_silent_is_left(fabric):
    keys = PLANES | {"transport.give_up": "200us"}
    result = fabric.run("plain", size="16KiB", ranks=3, set=keys, faults=["pause=sw0,duration=1s"])
    assert 100 < result.time_us < 200 and events(result, "rerouted")
