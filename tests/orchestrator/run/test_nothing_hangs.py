import asyncio
import itertools
import time
import traceback

import numpy as np
import pytest

import fabriclab
from fabriclab import CollectiveMismatch, Deadlock, PeerUnreachable, TimeLimit
from tests.support import LEAF_SPINE, errors, returned, run


@pytest.mark.slow
@pytest.mark.parametrize("link", ["nic3-sw0", "nic3->sw0", "sw0->nic3"])
@pytest.mark.parametrize("at", ["0", "3us"])
@pytest.mark.parametrize("algo", ["switch", "ring"])
def test_a_cut_link_is_named_on_every_rank(algo, at, link):
    result = run(algo=algo, faults=[{"down": link, "at": at}], check=False)
    assert errors(result) == ["PeerUnreachable"] * 8
    assert [rank.error.ranks for rank in result.ranks] == [[3]] * 3 + [[0, 1, 2, 4, 5, 6, 7]] + [[3]] * 4
    assert "rank 3" in result.ranks[0].error.message


@pytest.mark.parametrize(
    "fault", ["degrade=nic3-sw0,loss=1", "degrade=nic3-sw0,corrupt=1", "flap=nic3-sw0,duration=1s"]
)
def test_other_ways_to_be_cut_off(fault):
    with pytest.raises(PeerUnreachable) as caught:
        run(faults=[fault])
    assert caught.value.ranks == [3]


def test_a_partition_names_the_other_side():
    result = run(set=LEAF_SPINE, faults=["down=leaf2-spine*"], check=False)
    assert [rank.error.ranks for rank in result.ranks] == [[6, 7]] * 6 + [[0, 1, 2, 3, 4, 5]] * 2


def test_only_the_ranks_that_depend_on_a_lost_peer_hear_of_it_and_they_can_go_on():
    async def main(xpu):
        window = await xpu.window(np.zeros(1))
        await xpu.compute("100us")
        calls = {0: lambda: window.put(4, 0, 1), 1: lambda: xpu.recv(4), 2: lambda: xpu.send(4, 1)}
        if xpu.rank == 3:
            return [(await xpu.recv(peer)).item() for peer in calls]
        if xpu.rank in calls:
            try:
                await calls[xpu.rank]()
            except PeerUnreachable as error:
                await xpu.send(3, error.ranks)
        return None

    assert returned(run(main, 5, faults=["down=nic4-sw0,at=50us"]))[3] == [4, 4, 4]


def test_a_wait_that_leads_to_a_lost_peer_through_another_rank():
    async def main(xpu):
        if xpu.rank < 2:
            await xpu.recv(xpu.rank + 1)

    result = run(main, 3, faults=["down=nic2-sw0"], check=False)
    assert [rank.error and rank.error.ranks for rank in result.ranks] == [[2], [2], None]


@pytest.mark.parametrize("algo", ["switch", "ring"])
@pytest.mark.parametrize(
    "odd_call",
    [
        lambda xpu, _: xpu.barrier(),
        lambda xpu, _: xpu.window(np.ones(4, "f")),
        lambda xpu, algo: xpu.allreduce(np.ones(5, "f"), algo=algo),
        lambda xpu, algo: xpu.allreduce(np.ones(0, "f"), algo=algo),
        lambda xpu, algo: xpu.allreduce(np.ones(4, "i"), algo=algo),
        lambda xpu, algo: xpu.allreduce(np.ones(4, "f"), "max", algo),
        lambda xpu, algo: xpu.allreduce(np.ones(4, "f"), algo="ring" if algo == "switch" else "switch"),
    ],
)
def test_ranks_that_disagree_all_hear_of_it_and_can_go_on(odd_call, algo):
    async def main(xpu):
        with pytest.raises(
            CollectiveMismatch, match=r"ranks 0, 1, 3 called allreduce\(4 x fp32.*rank 2 called"
        ):
            await (odd_call(xpu, algo) if xpu.rank == 2 else xpu.allreduce(np.ones(4, "f"), algo=algo))
        return (await xpu.allreduce([1], algo=algo))[0]

    assert returned(run(main, 4, set={"switch.reduce_slots": 1})) == [4] * 4


def test_a_recv_that_nobody_answers_is_a_deadlock_that_shows_the_line():
    async def main(xpu):
        # A timeout that was not needed must not keep the job going until its limit.
        await asyncio.wait_for(xpu.barrier(), 1000)
        await (xpu.recv(0, tag=5) if xpu.rank else xpu.barrier())

    with pytest.raises(Deadlock, match=r"rank 0 waits in barrier\(.*\) at .*test_nothing_hangs.py:\d+"):
        run(main, 2)
    error = run(main, 2, time_limit="1s", check=False).ranks[1].error
    assert error.type == "Deadlock"
    assert "recv from rank 0 with tag 5" in error.message


@pytest.mark.parametrize(
    "wait", [lambda xpu: xpu.barrier(), lambda _: asyncio.Event().wait(), lambda _: asyncio.sleep(np.inf)]
)
def test_other_endless_waits_are_deadlocks(wait):
    async def main(xpu):
        if xpu.rank:
            await wait(xpu)

    assert errors(run(main, 3, check=False)) == [None, "Deadlock", "Deadlock"]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_programs_exception_keeps_its_class_traceback_and_rank_and_ends_the_others(workers):
    async def main(xpu):
        await xpu.compute("10us")
        if xpu.rank == 2:
            return {}["oops"]
        while True:
            await xpu.compute("1us")

    with pytest.raises(KeyError, match="oops") as caught:
        run(main, 4, workers=workers)
    assert isinstance(caught.value, fabriclab.ProgramError)
    assert "on rank 2" in caught.value.__notes__[0]
    assert 'return {}["oops"]' in "".join(traceback.format_exception(caught.value))
    result = run(main, 4, workers=workers, check=False)
    assert errors(result) == ["Aborted", "Aborted", "KeyError", "Aborted"]
    assert result.time_us == 11


@pytest.mark.parametrize("then_wait", [False, True])
def test_an_exception_in_a_forgotten_task_is_not_lost(then_wait):
    async def fail():
        raise ZeroDivisionError

    async def main(xpu):
        asyncio.create_task(fail())  # noqa: RUF006
        await (xpu.recv(0) if then_wait else xpu.compute("1us"))

    assert errors(run(main, 1, check=False)) == ["ZeroDivisionError"]


POLLS = {
    "sleep": lambda xpu, _: asyncio.sleep(1e-6),
    "get": lambda xpu, window: window.get(0, 0, 1),
    "compare_swap": lambda xpu, window: window.compare_swap(0, 0, 1, 2),
    "sleep(0)": lambda xpu, _: asyncio.sleep(0),
}


def poller(poll):
    async def main(xpu):
        window = await xpu.window(np.zeros(1))
        while xpu.rank:
            await poll(xpu, window)

    return main


@pytest.mark.slow
@pytest.mark.parametrize("poll", POLLS)
@pytest.mark.parametrize("limit", ["1ms", None])
def test_polling_for_ever_is_a_time_limit(poll, limit, monkeypatch):
    monkeypatch.setattr("fabriclab.orchestrator.run.livelock.POLLING_BUDGET", 10_000)
    monkeypatch.setattr("fabriclab.orchestrator.run.livelock.REPEATING_BUDGET", 40_000)
    result = run(poller(POLLS[poll]), 2, time_limit=limit, check=False)
    assert errors(result) == [None, "TimeLimit"]
    if limit and poll != "sleep(0)":
        assert result.time_us == 1000


@pytest.mark.soak
@pytest.mark.parametrize("poll", POLLS)
def test_polling_for_ever_ends_alike_with_a_process_per_device(poll):
    apart, packed = (run(poller(POLLS[poll]), 2, workers=workers, check=False) for workers in (5, 0))
    assert errors(apart) == [None, "TimeLimit"]
    assert apart.ranks == packed.ranks


@pytest.mark.soak
def test_repeating_one_collective_for_ever_is_a_time_limit():
    async def main(xpu):
        while not (await xpu.allreduce([0]))[0]:
            pass

    with pytest.raises(TimeLimit, match="400,000 events"):
        run(main)


def test_many_ranks_that_start_together_are_not_taken_for_pollers(monkeypatch):
    # With these budgets, 16 ranks stand for the thousands that outrun the real ones.
    monkeypatch.setattr("fabriclab.orchestrator.run.livelock.POLLING_BUDGET", 10)
    monkeypatch.setattr("fabriclab.orchestrator.run.livelock._LEAST_WAKEUPS", 10)
    job = {"size": "64KiB", "set": ["shape.xpus=16"], "workers": 0}
    assert fabriclab.run("rocev2", **job).ok

    monkeypatch.setattr("fabriclab.orchestrator.run.livelock._LEAST_WAKEUPS_PER_XPU", 0)
    with pytest.raises(TimeLimit, match="no progress"):
        fabriclab.run("rocev2", **job)


@pytest.mark.slow
def test_a_poller_is_left_alone_while_another_rank_makes_progress(monkeypatch):
    monkeypatch.setattr("fabriclab.orchestrator.run.livelock.POLLING_BUDGET", 5000)

    async def main(xpu):
        count = np.zeros(1, np.int64)
        window = await xpu.window(count)
        while xpu.rank == 0 and count[0] < 5:
            await xpu.compute("1us")
        for _ in range(5 * xpu.rank):
            await xpu.compute("3ms")
            await window.fetch_add(0, 0, 1)

    assert run(main, 2).time_us > 15_000


@pytest.mark.parametrize(
    "spin",
    [
        lambda: [0 for _ in itertools.count() if False],
        lambda: sum(itertools.repeat(0)),
        lambda: time.sleep(1e6),
    ],
)
@pytest.mark.slow
def test_a_rank_that_never_awaits_is_named(spin):
    async def main(xpu):
        await xpu.barrier()
        if xpu.rank == 2:
            spin()
        await xpu.barrier()

    with pytest.raises(TimeLimit, match="rank 2 has run for 2 s"):
        run(main, 4, workers=1, stall_limit="2s")


def test_a_bug_in_a_device_stops_the_run_with_its_traceback():
    async def main(xpu):
        xpu._services.inbox._early = None
        await xpu.barrier()

    with pytest.raises(fabriclab.FabricError, match=r"(?s)a bug in fabriclab stopped .*receive\.py"):
        run(main, 2, workers=2)
