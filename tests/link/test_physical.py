"""Optics, lengths, FEC and link-level retry."""

import math

import pytest

import fabriclab
from fabriclab.link.fec import frame_loss
from tests.support import HOSTILE, counted
from tests.traffic import FRAME, FRAME_US, MIB, PLAIN, send

PAIR = {"shape.xpus": 2}


def towards_the_switch(**keys):
    return {**PAIR, "overrides": [{"match": "nic0->sw0", "set": keys}]}


@pytest.mark.parametrize(
    ("fec", "ber", "published"),
    [
        ("rs544", 1e-5, 1.8e-33),
        ("rs544", 2.4e-4, 7.0e-12),
        ("rs544", 1e-3, 1.3e-3),
        ("rs544", 2e-3, 0.51),
        ("rs272", 1e-4, 7.4e-9),
        ("rs272", 1e-3, 8.7e-2),
        ("none", 1e-6, 1 - (1 - 1e-6) ** 33_600),
    ],
)
def test_the_chance_of_losing_a_frame_is_the_binomial_tail(fec, ber, published):
    assert frame_loss(fec, ber, 4200) == pytest.approx(published, rel=0.04, abs=0)


def lost_and_sent(fec, ber, frames, seed=0):
    counters = send([(0, 1, 4096 * frames)], towards_the_switch(fec=fec, ber=ber), seed=seed).counters
    return counters.lost, frames + counters.retransmitted


@counted(1, 20)
@pytest.mark.parametrize(
    ("fec", "ber", "n", "k", "t", "depth"),
    [("rs544", 1.5e-3, 544, 514, 15, 2), ("rs272", 1e-3, 272, 257, 7, 1)],
)
def test_frames_are_lost_as_the_closed_form_says(count, fec, ber, n, k, t, depth):
    symbol = 1 - (1 - ber) ** 10
    survives = sum(math.comb(n, i) * symbol**i * (1 - symbol) ** (n - i) for i in range(t + 1))
    chance = 1 - survives ** (8 * FRAME / (10 * k) + depth)
    lost, sent = map(sum, zip(*(lost_and_sent(fec, ber, 3000, seed) for seed in range(count)), strict=True))
    assert abs(lost - chance * sent) < 4 * math.sqrt(chance * (1 - chance) * sent) < lost / 3


def test_fec_corrects_errors_that_would_lose_a_quarter_of_the_frames():
    assert lost_and_sent("rs544", 1e-5, 500)[0] == 0
    lost, sent = lost_and_sent("none", 1e-5, 500)
    assert lost / sent == pytest.approx(1 - (1 - 1e-5) ** (8 * FRAME), rel=0.25)


def one_way_ns(**links):
    def rtt_us(keys):
        return send([(0, 1, 8)], PAIR, {**PLAIN, "links": {"rate": "100Gbps", **keys}}).flows[0].end_us

    bare = {"optics": "copper", "fec": "none", "ber": 0}
    return (rtt_us({**bare, **links}) - rtt_us({**bare, "length": "0m"})) * 1000 / 4


@pytest.mark.parametrize(
    ("links", "nanoseconds"),
    [
        ({"length": "3m"}, 3 * 4.6),
        ({"length": "30 m", "optics": "lpo"}, 30 * 4.96),
        ({"length": "30m", "optics": "fro"}, 30 * 4.96 + 110),
        # Two codewords of 514 symbols have to arrive, and are then decoded.
        ({"length": "0m", "fec": "rs544"}, 2 * 5140 / 100 + 50),
        ({"length": "0m", "fec": "rs272"}, 2570 / 100 + 30),
    ],
)
def test_length_optics_and_fec_add_their_time(links, nanoseconds):
    assert one_way_ns(**links) == pytest.approx(nanoseconds, abs=0.3)


@pytest.mark.slow
def test_retry_hides_loss_from_the_transport_at_a_link_round_trip_per_error():
    flow = [(0, 1, 16 * MIB)]
    clean = send(flow, towards_the_switch(retry=True))
    hidden = send(flow, towards_the_switch(retry=True, loss=0.01))
    bare = send(flow, towards_the_switch(loss=0.01)).counters
    assert bare.retransmitted >= bare.lost > 20 and bare.link_replays == 0
    assert hidden.counters.retransmitted == 0 and hidden.counters.link_replays > hidden.counters.lost > 20
    # The cable there and back, the lost frame, and the next one, which shows the gap.
    assert (hidden.time_us - clean.time_us) / hidden.counters.lost == pytest.approx(
        2 + 2 * FRAME_US, rel=0.15
    )


@pytest.mark.parametrize("harm", ["loss", "corrupt", "duplicate", "reorder"])
def test_retry_hides_every_kind_of_harm_in_both_directions(harm):
    result = fabriclab.run(PLAIN, size="256KiB", ranks=4, set={"links.retry": True, f"links.{harm}": 0.01})
    counters = result.counters
    assert counters.lost + counters.corrupted + counters.duplicated + counters.reordered > 0
    assert counters.retransmitted == counters.duplicate_drops == 0


@pytest.mark.parametrize("change", ["rate=10Gbps", "delay=9us"])
def test_retry_soon_stops_replaying_on_a_link_that_a_fault_has_slowed(change):
    settings, faults = {**PAIR, "links.retry": True, "links.delay": "100ns"}, [f"degrade=nic0-sw0,{change}"]
    assert send([(0, 1, 4 * MIB)], settings, faults=faults).counters.link_replays < 50


def test_a_small_replay_buffer_slows_the_link_to_its_size_per_round_trip():
    result = send([(0, 1, 4 * MIB)], towards_the_switch(retry=True, replay_buffer=2 * FRAME))
    assert result.time_us == pytest.approx(1024 / 2 * (2 + FRAME_US), rel=0.03)


@pytest.mark.parametrize(
    "fault", ["flap=nic0-sw0,at=9us,duration=30us", "blackhole=nic0-sw0,at=9us,duration=1ms"]
)
def test_what_a_link_gives_up_on_is_left_to_the_transport(fault):
    assert send([(0, 1, MIB)], {**PAIR, "links.retry": True}, faults=[fault]).counters.retransmitted > 0


def test_retry_and_credits_work_together_on_a_hostile_wire():
    settings = {**HOSTILE, "links.retry": True, "links.flow_control": "credits", "links.credits": 3 * FRAME}
    counters = fabriclab.run(PLAIN, size="128KiB", ranks=5, algo="direct", set=settings).counters
    assert counters.link_replays > 0 == counters.congestion_drops
