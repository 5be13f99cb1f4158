"""Each kind of fault does what it says, when it says."""

import asyncio
import gc

import numpy as np
import pytest

from fabriclab import ConfigError, Deadlock, PeerUnreachable
from tests.support import EVERY_DEVICE, LEAF_SPINE, PLANES, errors, events, fingerprint, returned, run


async def ticking(xpu):
    times = []
    for _ in range(5):
        await xpu.compute(f"{10 + xpu.rank}us")
        times.append(round(xpu.now * 1e6, 6))
        xpu.step()
    return times


@pytest.mark.parametrize(
    ("when", "fired"),
    [
        ({"step": 0}, 0),
        ({"step": 0, "after": "3us"}, 3),
        ({"step": 2}, 21),
        ({"step": 2, "after": "2.5us"}, 22.5),
    ],
)
def test_a_step_fault_follows_the_first_rank_to_get_there(fabric, when, fired):
    result = fabric.run("plain", ticking, ranks=2, faults=[{"down": "nic0-sw0", **when}])
    assert result.faults == [{"down": "nic0-sw0", "fired_us": fired}]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("kill=sw0,step=6", "step 6"), ("miscompute=sw0", "no result"), ("fail=sw0,mtbf=1h", "shorten mtbf")],
)
def test_a_fault_that_never_fired_says_why(fault, reason):
    with pytest.warns(UserWarning, match=f"never fired: .*{reason}"):
        assert run(ticking, 2, faults=[fault]).faults[0].fired_us is None


def test_a_paused_xpu_stands_still_and_overlapping_pauses_add_up_to_their_span(fabric):
    faults = ["pause=xpu0,at=15us,duration=20us", "pause=xpu0,at=30us,duration=12us"]
    assert returned(fabric.run("plain", ticking, ranks=2, faults=faults)) == [
        [10, 42, 52, 62, 72],
        [11, 22, 33, 44, 55],
    ]


@pytest.mark.parametrize("device", ["xpu1", "nic1", "sw0"])
def test_what_waits_for_a_paused_device_keeps_its_order_and_is_not_lost(fabric, device):
    async def main(xpu):
        for number in range(20 * (xpu.rank == 0)):
            xpu.start_send(1, number)
        return [((await xpu.recv(0)).item(), xpu.now >= 50e-6) for _ in range(20 * xpu.rank)]

    result = fabric.run("plain", main, ranks=2, faults=[f"pause={device},duration=50us"])
    assert returned(result)[1] == [(number, True) for number in range(20)]
    assert result.counters.lost == result.counters.retransmitted == 0


def test_a_link_stays_down_while_it_retrains(fabric):
    async def main(xpu):
        await (xpu.recv(0) if xpu.rank else xpu.send(1, 1))

    job = {"ranks": 2, "faults": ["flap=nic0-sw0,duration=1us"]}
    assert fabric.run("plain", main, **job).time_us < 10
    result = fabric.run("plain", main, set={"links.retrain": "300us"}, **job)
    assert 301 < result.time_us < 350 and events(result, "mended")[0].time_us == 311


def test_a_partition_leaves_each_side_whole(fabric):
    async def main(xpu):
        side = await xpu.split(xpu.rank // 3)
        await xpu.compute("50us")
        with pytest.raises(PeerUnreachable) as caught:
            await xpu.barrier()
        return caught.value.ranks, (await side.allreduce(1)).item()

    result = fabric.run("plain", main, ranks=6, set=LEAF_SPINE, faults=["partition=[leaf0, xpu0..2],at=40us"])
    assert returned(result) == [([3, 4, 5], 3)] * 3 + [([0, 1, 2], 3)] * 3


@pytest.mark.slow
def test_random_failures_have_their_means_and_follow_the_seed():
    async def main(xpu):
        for _ in range(2000):
            await xpu.compute("50us")

    def lengths(seed):
        result = run(main, 2, set=PLANES, seed=seed, faults=["fail=nic0-sw1,mtbf=200us,mttr=50us"])
        edges = [0] + [event.time_us for event in result.timeline if event.event in ("fault", "over")]
        return np.diff(edges)[::2], np.diff(edges)[1::2]

    up, down = lengths(0)
    # 400 draws of an exponential: its mean is within 5% by one standard deviation, and equals its spread.
    assert [up.mean(), up.std(), down.mean(), down.std()] == pytest.approx([200, 200, 50, 50], rel=0.2)
    assert up[0] != lengths(1)[0][0]


@pytest.mark.parametrize(
    "fault",
    [
        "fail=nic*-sw0,mtbf=20us,mttr=5us",
        "fail=sw0,mtbf=20us,mttr=5us",
        "flap=nic0-sw0,duration=50us,every=60us",
    ],
)
def test_endless_faults_do_not_hide_a_deadlock(fault):
    async def main(xpu):
        await xpu.compute("200us")
        await xpu.recv(0)

    with pytest.raises(Deadlock):
        run(main, 2, set=PLANES, faults=[fault])


@pytest.mark.parametrize(
    "fault", ["fail=nic0-sw0,mtbf=20us,mttr=5us", "flap=nic0-sw0,duration=5us,every=60us"]
)
def test_endless_link_faults_cost_nothing_while_idle(fault):
    assert run(lambda xpu: xpu.compute("1h"), 2, faults=[fault]).time_us == 3600e6


@pytest.mark.parametrize("victim", ["xpu1", "nic1"])
def test_a_killed_program_is_neither_resumed_nor_closed_nor_restarted(tmp_path, victim):
    async def main(xpu):
        def note(word):
            with (tmp_path / str(xpu.rank)).open("a") as diary:
                print(word, file=diary)

        note("started")
        try:
            await xpu.compute("100us")
        finally:
            note("ended")

    result = run(main, 2, faults=[{"kill": victim, "at": "5us", "duration": "5us"}], check=False)
    gc.collect()
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["started\nended\n", "started\n"]
    assert not result.ok and errors(result) == [None, "PeerUnreachable"]
    assert result.ranks[1].killed and result.ranks[1].time_us == 5 and victim in result.ranks[1].error.message


def test_every_call_that_depends_on_a_dead_rank_hears_of_it_without_waiting_to_give_up(fabric):
    async def main(xpu):
        window = await xpu.window(np.zeros(1, np.int64))
        await xpu.compute("50us")
        calls = [xpu.barrier(), xpu.recv(2), xpu.send(2, 1), window.fetch_add(2, 0, 1), window.load(2, 0)]
        failures = await asyncio.gather(*calls, return_exceptions=True)
        return (
            [failure.ranks for failure in failures],
            round(xpu.now * 1e6),
            await window.fetch_add(1 - xpu.rank, 0, 1),
        )

    result = fabric.run("plain", main, ranks=3, faults=["kill=xpu2,at=45us"], check=False)
    assert returned(result)[:2] == [([[2]] * 5, 45 + 10 + 20, 0)] * 2


@pytest.mark.parametrize(
    "faults",
    [
        ["kill=sw0,at=2.3us"],
        ["kill=sw1,step=1,duration=15us", "pause=nic2,at=3us,duration=9us"],
        ["restart=sw0,at=2us", "restart=sw0,at=2.1us", "degrade=nic0-sw0,loss=5%"],
        ["kill=xpu1,at=3us,duration=1us"],
        ["kill=nic2,at=3us", "kill=sw0,at=3us,duration=2us"],
    ],
)
@pytest.mark.slow
def test_kills_give_one_digest_with_real_processes_and_packed(faults):
    job = {
        "size": "64KiB",
        "iters": 30,
        "set": PLANES | {"links.loss": 0.01},
        "faults": faults,
        "check": False,
    }
    packed, *others = (run(xpus=3, workers=workers, **job) for workers in (0, 2, EVERY_DEVICE))
    for other in others:
        assert (fingerprint(other), other.ranks, other.timeline) == (
            fingerprint(packed),
            packed.ranks,
            packed.timeline,
        )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill=sw7", "'sw7' matches no device; did you mean 'sw0'"),
        ("kill=leaf*", r"matches no device; choose from xpu\*, nic\*, sw\*"),
        ("upgrade=sw0,rollback=true", "unknown key; choose from firmware, batch, reboot, canary"),
        ("kill=nic0-sw0", "a link takes down or flap"),
        ("pause=sw0", "duration: is missing"),
        ("miscompute=nic0", "nic0 has no engine"),
        ("partition=*", "name one side only"),
        ("kill=sw0,step=1,at=1us", "use 'after'"),
        ("kill=sw0,after=1us", "needs 'step'"),
        ("kill=sw0,step=-1", "step: expected a whole number"),
        ("fail=sw0", "mtbf: is missing"),
        ("fail=sw0,mtbf=0", "1us or more"),
        ("kill=[]", "the list is empty"),
    ],
)
def test_a_bad_fault_is_refused(fault, message):
    with pytest.raises(ConfigError, match=message):
        run(faults=[fault])


@pytest.mark.parametrize(
    "fault", ["flap=nic0-sw0,duration=5us,every=20us", "fail=nic0-sw0,mtbf=15us,mttr=5us"]
)
def test_repeats_that_were_skipped_for_a_long_sleep_come_back_when_it_is_cut_short(fault):
    async def main(xpu):
        pair = await xpu.split(xpu.rank // 2)
        with pytest.raises(PeerUnreachable):
            await (xpu.compute("1s") if xpu.rank == 2 else xpu.barrier("direct"))
        for _ in range(100):
            await pair.allreduce(1)

    result = run(main, 3, faults=[fault, "kill=xpu2,at=5ms"], check=False)
    assert sum(event.time_us > 5030 for event in events(result, "fault")) > 5


@pytest.mark.parametrize(
    "fault", ["pause=sw0,duration=10s", "degrade=nic1-sw0,loss=0.99999", "flap=nic1-sw0,duration=10.09ms"]
)
def test_a_timer_does_not_hide_that_a_connection_was_given_up(fault):
    result = run(lambda xpu: asyncio.wait_for(xpu.allreduce(np.ones(999)), 1), 3, faults=[fault], check=False)
    assert errors(result) == ["PeerUnreachable"] * 3 and result.time_us < 20_000


@pytest.mark.slow
def test_a_standing_fault_is_known_from_the_start_and_until_ends_a_fault(fabric):
    job = {"size": "64KiB", "iters": 40, "ranks": 3}
    result = fabric.run("plain", set=PLANES, faults=["kill=sw0,standing=true,until=30us"], **job)
    assert result.steps_us[0] == pytest.approx(
        fabric.run("plain", set={"host.rate": "800Gbps"}, **job).steps_us[0], rel=0.02
    )
    assert [event.time_us for event in events(result, "rerouted")] == [0, 60]
    flapping = fabric.run("plain", faults=["flap=nic0-sw0,duration=1us,every=10us,until=25us"], **job)
    assert [event.time_us for event in events(flapping, "fault")] == [0, 10, 20]
