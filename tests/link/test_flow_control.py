"""Credits and PFC."""

import pytest

from fabriclab import PeerUnreachable
from fabriclab.link.credits import CreditReceiver
from fabriclab.transport.scheduler import PortScheduler
from tests.support import events
from tests.traffic import FRAME, FRAME_US, MIB, custom, incast, send

INCAST = incast(15, MIB // 4)
SMALL = {"switch.buffer": "256KiB"}


@pytest.mark.parametrize("control", ["pfc", "credits"])
def test_an_incast_of_15_loses_nothing_and_keeps_the_link_full(control):
    result = send(INCAST, {**SMALL, "links.flow_control": control})
    assert result.counters.congestion_drops == result.counters.retransmitted == 0
    assert (result.counters.pauses > 0) == (control == "pfc")
    assert result.time_us == pytest.approx(15 * 64 * FRAME_US + 4, rel=0.02)


def test_without_flow_control_it_drops():
    assert send(INCAST, SMALL).counters.congestion_drops > 100


def test_a_pause_takes_time_to_arrive_so_too_little_headroom_drops():
    pfc = {**SMALL, "links.flow_control": "pfc"}
    # A round trip of this cable holds six frames.
    assert send(INCAST, {**pfc, "links.headroom": 3 * FRAME}).counters.congestion_drops > 0
    assert send(INCAST, {**pfc, "links.headroom": 9 * FRAME}).counters.congestion_drops == 0


def test_too_few_credits_slow_a_link_and_drop_nothing():
    result = send([(0, 1, 4 * MIB)], {"links.flow_control": "credits", "links.credits": 2 * FRAME})
    assert result.counters.retransmitted == 0
    assert result.time_us == pytest.approx(1024 / 2 * (2 + FRAME_US), rel=0.03)


def test_credits_outlive_lost_frames_and_lost_reports(monkeypatch):
    settings = {**SMALL, "links.flow_control": "credits", "links.credits": 4 * FRAME, "links.loss": 0.1}
    counters = send(incast(3, MIB), settings).counters
    assert counters.lost > 100 and counters.congestion_drops == counters.watchdog_trips == 0

    def only_what_arrived(self, size, hold=CreditReceiver.hold):
        self._consumed += size
        return hold(self, size)

    monkeypatch.setattr(CreditReceiver, "on_frame", lambda *_: None)
    monkeypatch.setattr(CreditReceiver, "on_query", lambda self, consumed: self._report())
    monkeypatch.setattr(CreditReceiver, "hold", only_what_arrived)
    assert send(incast(3, MIB), settings, check=False).counters.watchdog_trips > 0


# Ranks 1 to 4 swamp rank 0. Rank 5 shares only the trunk with them, and that has room for all.
DUMBBELL = custom(7, ["nic0-b", "nic6-b", "a-b-800", *(f"nic{rank}-a" for rank in range(1, 6))])


def bystander_us(**settings):
    settings = {"switch.pause_above": "64KiB", "transport.window": "1MiB", **settings}
    return send([(5, 6, 6 * MIB), *incast(4, 3 * MIB)], settings, DUMBBELL).flows[0].end_us


@pytest.mark.slow
def test_pfc_slows_a_bystander_and_congestion_control_relieves_it():
    alone = 1536 * FRAME_US
    assert bystander_us(**{"switch.buffer": "8MiB"}) < 1.05 * alone
    pfc = {"links.flow_control": "pfc"}
    assert bystander_us(**pfc) > 2.5 * alone
    assert bystander_us(**pfc, **{"transport.congestion": "hpcc"}) < 1.3 * alone
    # DCQCN cuts the bystander too while the first pauses last, and takes its time to climb back.
    assert bystander_us(**pfc, **{"transport.congestion": "dcqcn"}) < 2 * alone


# Every rank sends two switches on, the same way round.
RING = custom(5, [cable for i in range(5) for cable in (f"nic{i}-s{i}", f"s{i}-s{(i + 1) % 5}")])
ROUND = [(rank, (rank + 2) % 5, MIB) for rank in range(5)]
TIGHT = {"switch.pause_above": "20KiB", "transport.window": "1MiB"}


@pytest.mark.parametrize("control", ["pfc", "credits"])
def test_a_cycle_of_pauses_is_broken_by_the_watchdog(control):
    result = send(ROUND, {**TIGHT, "links.flow_control": control}, RING)
    assert result.counters.watchdog_trips > 0 and events(result, "watchdog")
    assert result.counters.retransmitted > 0


@pytest.mark.parametrize("control", ["pfc", "credits"])
def test_without_the_watchdog_the_cycle_is_named_in_the_error(control):
    with pytest.raises(PeerUnreachable, match=r"flow control pauses (s\d) (-> s\d ){4}-> \1 in a cycle"):
        send(ROUND, {**TIGHT, "links.flow_control": control, "qos.watchdog": "1s"}, RING)


def test_without_flow_control_there_is_no_cycle():
    assert not send(ROUND, TIGHT, RING).timeline


def test_acknowledgements_pass_a_link_whose_data_is_paused(monkeypatch):
    # Rank 1's link is paused by the incast, and carries the acknowledgements of what rank 15 sends it.
    job = [(15, 1, 2 * MIB), *incast(14, MIB // 2)], {**SMALL, "links.flow_control": "pfc"}
    assert send(*job).flows[0].end_us < 1.25 * 512 * FRAME_US
    real = PortScheduler.pull
    monkeypatch.setattr(PortScheduler, "pull", lambda self, held_back=0: real(self, -bool(held_back)))
    assert send(*job).flows[0].end_us > 2 * 512 * FRAME_US
