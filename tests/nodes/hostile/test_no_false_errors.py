"""What time decides comes out under the hostile schedule as it does without."""

import asyncio

import numpy as np
import pytest

import fabriclab
from fabriclab.core.units import US
from fabriclab.nodes.xpu.hostile.delays import Delays, Lane
from fabriclab.nodes.xpu.hostile.deliveries import Deliveries
from fabriclab.nodes.xpu.hostile.loop import HostileLoop
from fabriclab.orchestrator.run import livelock
from fabriclab.orchestrator.run.second_chances import SecondChances
from tests.support import errors, returned, run

SEEDS = range(4)


def hostile(program=None, xpus=3, **options):
    return [
        run(program, xpus, schedule="hostile", seed=seed, workers=0, check=False, **options) for seed in SEEDS
    ]


async def within_a_timeout(xpu):
    for _ in range(3):
        await xpu.barrier()
        await xpu.compute("100us")
        await asyncio.wait_for(xpu.allreduce(np.ones(1), algo="tree"), 20e-6)


@pytest.mark.slow
def test_a_timeout_that_a_natural_run_meets_is_met(monkeypatch):
    assert run(within_a_timeout, 3).ok
    assert all(result.ok for result in hostile(within_a_timeout))
    monkeypatch.setattr(HostileLoop, "_give_second_chances", lambda _: None)
    assert any("TimeoutError" in errors(result) for result in hostile(within_a_timeout))


def test_a_timeout_still_ends_a_wait_that_nothing_ends_and_a_longer_sleep():
    async def main(xpu):
        for wait in (xpu.recv_any(), xpu.compute("6us")):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(wait, 5e-6)
        await asyncio.wait_for(xpu.compute("4us"), 5e-6)

    assert all(result.ok for result in hostile(main))


async def spins_on_a_flag(xpu):
    flag = np.zeros(1, np.int64)
    win = await xpu.window(flag)
    for turn in (1, 2):
        await win.put((xpu.rank + 1) % xpu.size, 0, turn)
        while flag[0] < turn:
            await xpu.compute("20ns")


@pytest.fixture
def impatient_watchdog(monkeypatch):
    monkeypatch.setattr(livelock, "POLLING_BUDGET", 600)
    monkeypatch.setattr(livelock, "_LEAST_WAKEUPS", 100)


@pytest.mark.slow
@pytest.mark.usefixtures("impatient_watchdog")
def test_a_program_that_polls_ends(monkeypatch):
    assert run(spins_on_a_flag, 3, workers=0).ok
    assert all(result.ok for result in hostile(spins_on_a_flag))
    monkeypatch.setattr(SecondChances, "excuses_polling", lambda _: False)
    assert any("TimeLimit" in errors(result) for result in hostile(spins_on_a_flag))


@pytest.mark.slow
@pytest.mark.usefixtures("impatient_watchdog")
def test_a_true_livelock_and_a_true_deadlock_are_still_named():
    async def polls(xpu):
        win = await xpu.window(np.zeros(1))
        while not await win.load(0, 0):
            pass

    async def waits(xpu):
        await xpu.barrier()
        await xpu.recv_any()

    assert {error for result in hostile(polls) for error in errors(result)} == {"TimeLimit"}
    assert {error for result in hostile(waits) for error in errors(result)} == {"Deadlock"}


@pytest.mark.slow
def test_a_time_limit_that_a_natural_run_meets_is_met_and_another_is_not(monkeypatch):
    job = {"algo": "ring", "size": 96, "iters": 2}
    natural_us = run(None, 3, **job).time_us
    enough = f"{natural_us * 1.2:.3f}us"
    assert all(result.ok for result in hostile(time_limit=enough, **job))
    too_little = f"{natural_us / 3:.3f}us"
    assert all("TimeLimit" in errors(result) for result in hostile(time_limit=too_little, **job))
    monkeypatch.setattr(SecondChances, "excuses_time_limit", lambda _: False)
    assert not all(result.ok for result in hostile(time_limit=enough, **job))


def test_no_connection_notices_a_delay():
    results = hostile(algo="ring", size=96, set={"transport.give_up": "50us"})
    assert max(result.time_us for result in results) > 200
    for result in results:
        assert result.ok
        assert not result.counters.timeouts and not result.counters.retransmitted and not result.timeline


@pytest.mark.slow
def test_what_had_arrived_is_not_lost_with_its_sender(monkeypatch):
    async def main(xpu):
        if xpu.rank:
            await xpu.send(0, np.array(xpu.rank))
            return await xpu.compute("10us")
        return int(await xpu.recv(1))

    def received():
        results = [
            run(main, 2, schedule="hostile", seed=seed, faults="kill=xpu1,at=3us", workers=0, check=False)
            for seed in range(12)
        ]
        return [returned(result)[0] for result in results]

    monkeypatch.setattr(HostileLoop, "_draw_stall", lambda *_: False)
    assert set(received()) == {1}
    monkeypatch.setattr(Deliveries, "release_all", lambda _: None)
    assert None in received()


@pytest.mark.slow
def test_no_rank_is_diagnosed_as_a_straggler(tmp_path):
    async def main(xpu):
        await xpu.compute("1ms" if xpu.rank == 1 else "1us")
        await xpu.allreduce(np.ones(1))

    for schedule, causes in (("natural", ["straggler"]), ("hostile", [])):
        run(main, 3, schedule=schedule, out=tmp_path / schedule)
        assert [finding.cause for finding in fabriclab.diagnose(tmp_path / schedule).findings] == causes


def test_a_peer_may_die_while_a_rank_is_stalled_between_a_reply_and_its_waking(monkeypatch):
    async def main(xpu):
        win = await xpu.window(np.zeros(1))
        await asyncio.sleep(20e-6 - xpu.now)
        await (xpu.compute("1ms") if xpu.rank else win.put(1, 0, 1))

    def draw(self, lane, peer=0):
        return 100 * US if lane is Lane.WAKE and 20.1 * US < self._clock.now < 30 * US else 0

    monkeypatch.setattr(Delays, "draw", draw)
    result = run(main, 2, schedule="hostile", faults="kill=xpu1,at=30us", workers=0, check=False)
    assert errors(result) == ["PeerUnreachable"] * 2
