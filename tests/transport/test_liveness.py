"""A connection lives while its data moves or waits its turn, and is given up on otherwise."""

import numpy as np
import pytest

import fabriclab
from fabriclab import PeerUnreachable, TimeLimit
from fabriclab.orchestrator.experiments.chaos.trial import try_out
from fabriclab.orchestrator.run import standstill
from fabriclab.orchestrator.run.launch import RunOptions
from fabriclab.transport import recovery
from fabriclab.transport.liveness import Liveness
from fabriclab.transport.receiver import Receiver
from fabriclab.transport.scheduler import PortScheduler
from tests.support import events, write
from tests.traffic import FRAME, FRAME_US, MIB, PLAIN, custom, incast, send

GIVE_UP_US = 400
QUICK = {"transport.give_up": f"{GIVE_UP_US}us"}
# A frame of 4 KiB never gets through this, and one of 64 bytes does three times in four.
BAD_BITS = {"ber": 5e-4}
TWO_WAYS = custom(2, ["nic0-a", "a-up", "a-down", "up-b", "down-b", "nic1-b"])


def losing_full_frames(link):
    return {"overrides": [{"match": link, "set": BAD_BITS}]}


@pytest.mark.parametrize(
    "keys",
    [{}, {"transport.recovery": "go-back-n"}, {"links.retry": True}, {"transport.congestion": "rccc"}],
    ids=str,
)
@pytest.mark.parametrize("link", ["nic1-sw0", "sw0->nic1"])
def test_where_only_short_frames_pass_the_peer_is_given_up_and_the_link_is_named(link, keys):
    result = send([(0, 1, MIB)], QUICK | losing_full_frames(link) | keys, check=False)
    error = result.ranks[0].error
    assert error.type == "PeerUnreachable" and "nic1-sw0 loses most full frames" in error.message
    assert result.ranks[0].time_us < 1.1 * GIVE_UP_US


def test_short_messages_that_get_through_do_not_keep_a_stuck_long_one_alive():
    async def main(xpu):
        window = await xpu.window(np.zeros(4096, np.uint8))
        if xpu.rank == 0:
            long = window.push(1, [(0, np.ones(4096, np.uint8))])
            while not long.done():
                await window.store(1, 0, 1)
                await xpu.compute("20us")
            await long

    with pytest.raises(PeerUnreachable, match="nic1-sw0"):
        fabriclab.run(PLAIN, main, ranks=2, set=QUICK | losing_full_frames("nic1-sw0"), time_limit="500us")


def test_the_judge_sees_the_livelock_if_probes_alone_keep_a_connection_alive(monkeypatch):
    drill = {
        "topology": "plain",
        "set": QUICK | losing_full_frames("nic1-sw0"),
        "job": {"ranks": 2, "size": 16384, "algo": "ring"},
        "time_limit": f"{4 * GIVE_UP_US}us",
    }
    options = RunOptions(seed=None, workers=0)
    assert try_out(drill, options).violation is None
    monkeypatch.setattr(Liveness, "stalled_since", property(lambda self: self.heard_at))
    assert try_out(drill, options).violation.kind == "Livelock"


@pytest.mark.parametrize("paths", ["ecmp", "pinned", "spray"])
@pytest.mark.parametrize("link", ["a-up", "a-down"])
def test_a_connection_takes_another_path_by_itself(link, paths):
    keys = {"transport.paths": paths, "manager.detect": "1s"} | losing_full_frames(link)
    assert not events(send([(0, 1, MIB // 8)], keys, TWO_WAYS), "rerouted")


def test_without_moving_on_it_is_stuck_on_one_of_two_paths_until_the_manager_routes_round(monkeypatch):
    monkeypatch.setattr(recovery, "_LOSSES_TO_MOVE", 10**9)
    monkeypatch.setattr("fabriclab.transport.paths._TIMEOUTS_TO_MOVE", 10**9)

    def results(**keys):
        keys |= {"transport.paths": "ecmp", "transport.give_up": "1ms"}
        links = ("a-up", "a-down")
        return {
            send([(0, 1, 8192)], keys | losing_full_frames(each), TWO_WAYS, check=False).ok for each in links
        }

    assert results(**{"manager.detect": "1s"}) == {True, False}
    assert results() == {True}


URGENT = {"qos.classes": [{"name": "bulk"}, {"name": "urgent", "match": "nic1", "priority": 1}]}
URGENT_FRAMES = 768
STARVING = {"transport.give_up": "100us", "transport.window": "256KiB", "shape.xpus": 3} | URGENT


def starved(tmp_path, keys=(), victim="2,0,64KiB,20us", **options):
    rows = f"src,dst,size,start\n1,0,{URGENT_FRAMES * 4096},0\n{victim}\n"
    return fabriclab.run(PLAIN, flows=write(tmp_path, "f.csv", rows), set=STARVING | dict(keys), **options)


@pytest.mark.parametrize("control", ["none", "pfc", "credits"])
def test_a_starved_class_waits_for_its_turn(tmp_path, control):
    urgent, bulk = starved(tmp_path, {"links.flow_control": control, "switch.buffer": "64KiB"}).flows
    assert urgent.end_us == pytest.approx(URGENT_FRAMES * FRAME_US, rel=0.03)
    assert urgent.end_us < bulk.end_us < urgent.end_us + 100


def test_without_the_switchs_word_it_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(PortScheduler, "starves", lambda *_: False)
    with pytest.raises(PeerUnreachable):
        starved(tmp_path)


def test_a_class_that_starves_in_its_own_nic_waits_too(tmp_path):
    # Its first frames are lost, and what it sends again is behind the urgent flow from the same NIC.
    rows = f"src,dst,size,start\n0,2,4KiB,0\n0,1,{URGENT_FRAMES * 4096},1us\n"
    flows = write(tmp_path, "f.csv", rows)
    bulk, urgent = fabriclab.run(PLAIN, flows=flows, set=STARVING, faults=["drop=nic0->sw0"]).flows
    assert bulk.end_us > urgent.end_us - 10 > 200


def test_a_low_class_that_is_cut_off_or_paused_for_ever_is_still_given_up(tmp_path):
    cut = starved(tmp_path, faults=["blackhole=nic2-sw0"], check=False)
    keys = {"links.flow_control": "pfc", "qos.watchdog": "1s"}
    storm = starved(tmp_path, keys, "0,2,64KiB,20us", faults=["degrade=nic2->sw0,storm=true"], check=False)
    for result in (cut, storm):
        assert events(result, "gave up")[0].time_us < 20 + 1.2 * 100


def test_a_job_that_a_background_job_starves_for_ever_ends_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(standstill, "_LEAST_TIME_TO_FAIL", 0)
    hog = """
        import asyncio
        import numpy as np
        async def main(xpu):
            window = await xpu.window(np.zeros(2**16, np.uint8))
            async def pump():
                while xpu.rank == 0:
                    await window.put(1, 0, np.ones(2**16, np.uint8))
            await asyncio.gather(*(pump() for _ in range(4)))
    """
    late = write(tmp_path, "f.csv", "src,dst,size,start\n0,1,4KiB,50us\n")
    jobs = [
        {"name": "hog", "program": write(tmp_path, "hog.py", hog), "xpus": [0, 2], "background": True},
        {"name": "victim", "flows": late, "xpus": [1, 3]},
    ]
    jobs[0]["reserve"] = {"priority": 7}
    trunk = custom(4, ["nic0-a", "nic1-a", "a-b-25", "nic2-b", "nic3-b"])
    with pytest.raises(TimeLimit, match="none of the job's data has got through"):
        fabriclab.run(trunk, job={"jobs": jobs}, set={"transport.give_up": "100us"})


LOSSY_ROCE = {"transport.recovery": "go-back-n", "switch.buffer": 12 * FRAME}
CROWD = incast(15, MIB // 8)
WIRE_US = 15 * 32 * FRAME_US


@pytest.mark.parametrize("controller", ["none", "dcqcn"])
def test_go_back_n_without_flow_control_backs_off_and_ends(controller):
    assert send(CROWD, LOSSY_ROCE | {"transport.congestion": controller}).time_us < 4 * WIRE_US


def test_without_its_slow_restart_it_resends_twice_as_much(monkeypatch):
    slow = send(CROWD, LOSSY_ROCE).counters.retransmitted
    monkeypatch.setattr(
        recovery.LossRecovery, "restart_window", property(lambda _: 0, lambda *_: None), raising=False
    )
    assert send(CROWD, LOSSY_ROCE, time_limit="500us", check=False).counters.retransmitted > 2 * slow


def test_a_frame_that_is_refused_after_a_gap_still_brings_its_mark_back(tmp_path, monkeypatch):
    source = """
        import fabriclab
        class Mine(fabriclab.CongestionController):
            def on_ack(self, ack):
                if ack.marked and not ack.size:
                    raise ValueError("a mark came back for a frame that was not taken")
    """
    keys = LOSSY_ROCE | {"switch.ecn": [0, 0], "transport.congestion": str(write(tmp_path, "c.py", source))}
    with pytest.raises(fabriclab.FabricError, match="a mark came back"):
        send(incast(2, MIB // 8), keys)

    def refuses_blindly(self, frame, psn, stamp, refuses=Receiver.refuses):
        frame.marked &= psn == self._first_missing
        return refuses(self, frame, psn, stamp)

    monkeypatch.setattr(Receiver, "refuses", refuses_blindly)
    assert send(incast(2, MIB // 8), keys).ok
