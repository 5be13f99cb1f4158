"""Several queue pairs to a peer, and queue pairs for each row of a flow file."""

import itertools
import statistics

import numpy as np
import pytest

import fabriclab
from fabriclab.transport.endpoint import Endpoint
from tests.support import EVERY_DEVICE, HOSTILE, errors, run, servers, write
from tests.traffic import FRAME_US, MIB, PLAIN, send
from tests.transport.test_paths import ACROSS, ALONE, LEAVES

BONDED = {"shape.xpus": 2, "shape.parallel": 2}
TWO_PLANES = {"shape.xpus": 2, "shape.planes": 2}


def ends_us(result):
    return [flow.end_us for flow in result.flows]


def mean_fullest_bin(balls, bins):
    """Over every way to throw the balls."""
    throws = itertools.product(range(bins), repeat=balls)
    return statistics.fmean(max(map(throw.count, range(bins))) for throw in throws)


@pytest.mark.slow
def test_more_queue_pairs_relieve_ecmp_collisions_as_smaller_balls_do_in_bins():
    # The host link is so fast that a flow is shared out before any of it arrives, and so in equal parts.
    settings = {**LEAVES, "shape.spines": 2, "transport.paths": "ecmp", "switch.buffer": "8MiB"}
    flows = [(src, dst, MIB // 2) for src, dst, _ in ACROSS[:2]]

    def fullest_spine_in_flows(connections, seed):
        time_us = send(flows, {**settings, "transport.connections": connections}, seed=seed).time_us
        return (time_us - 9) / (ALONE / 2)

    one, eight = (statistics.fmean(fullest_spine_in_flows(n, seed) for seed in range(16)) for n in (1, 8))
    assert one == pytest.approx(mean_fullest_bin(2, 2), abs=0.25)
    assert eight == pytest.approx(mean_fullest_bin(16, 2) / 8, abs=0.12)
    assert eight < one


@pytest.mark.slow
def test_sixteen_queue_pairs_bring_a_permutation_near_its_full_rate():
    def mean_in_flows(connections):
        settings = {**LEAVES, "transport.paths": "ecmp", "transport.connections": connections}
        settings["switch.buffer"] = "8MiB"
        return statistics.fmean(send(ACROSS, settings, seed=seed).time_us - 9 for seed in range(3)) / ALONE

    # The fullest of four bins has 2.125 of four balls on average, and 1.27 times its share of 64.
    assert mean_in_flows(16) < 1.45 < mean_in_flows(1)


@pytest.mark.parametrize(
    ("shape", "paths"), [(TWO_PLANES, "ecmp"), (TWO_PLANES, "pinned"), (BONDED, "pinned")]
)
def test_one_queue_pair_gets_one_port_and_two_get_both(shape, paths):
    settings = {**shape, "transport.paths": paths, "transport.recovery": "go-back-n"}
    for connections in (1, 2):
        result = send([(0, 1, MIB)], {**settings, "transport.connections": connections})
        assert result.time_us == pytest.approx(ALONE / connections + 4.4, rel=0.02)


def test_hashed_queue_pairs_fill_a_bond_as_far_as_the_switchs_hash_lets_them():
    settings = {**BONDED, "transport.paths": "ecmp", "transport.connections": 8, "host.rate": "200Gbps"}
    ports = [2 * ALONE / (send([(0, 1, 2 * MIB)], settings, seed=seed).time_us - 4.4) for seed in range(6)]
    assert 1.8 < max(ports) <= 2 and statistics.fmean(ports) > 1.5


def test_rccc_grants_no_more_than_the_link_to_all_queue_pairs_together():
    settings = {"transport.congestion": "rccc", "transport.connections": 2, "shape.xpus": 3}
    result = send([(1, 0, MIB), (2, 0, MIB)], {**settings, "switch.buffer": "400KiB"})
    assert result.time_us == pytest.approx(2 * ALONE + 4.4, rel=0.03)
    assert result.counters.congestion_drops == 0


async def put_twice_to_rank_1(xpu):
    window = await xpu.window(np.zeros(MIB, np.uint8))
    if xpu.rank == 0:
        with pytest.raises(fabriclab.PeerUnreachable):
            await window.put(1, 0, np.ones(MIB, np.uint8))
        first_error = xpu.now
        with pytest.raises(fabriclab.PeerUnreachable):
            await window.put(1, 0, np.ones(MIB, np.uint8))
        return xpu.now - first_error
    return None


def test_when_one_queue_pair_gives_up_all_are_closed():
    settings = {"transport.connections": 4, "transport.give_up": "200us"}
    result = run(put_twice_to_rank_1, 2, set=settings, faults=["blackhole=nic1-sw0,at=8us"])
    assert errors(result) == [None, None]
    assert result.ranks[0].result < 10e-6


@pytest.mark.parametrize("algo", ["ring", "switch"])
def test_collectives_are_right_over_queue_pairs_on_hostile_wires(algo):
    assert run(xpus=3, size="384KiB", algo=algo, set={**HOSTILE, "transport.connections": 3}).ok


def test_rows_of_one_pair_share_the_link():
    # In line, they would end after one, two and three times as long as one alone.
    assert ends_us(send([(0, 1, MIB)] * 3)) == pytest.approx([3 * ALONE + 4.4] * 3, rel=0.02)


@pytest.mark.parametrize(
    ("topology", "dst"),
    [("rocev2", 1), (servers(4, 2), 1), (servers(4, 2, spines=0), 3)],
    ids=["one network", "scale-up", "relayed"],
)
def test_a_short_row_does_not_wait_for_a_long_one(tmp_path, topology, dst):
    rows = write(tmp_path, "rows.csv", f"src,dst,size,start\n0,{dst},4MB,0us\n0,{dst},1KB,5us\n")
    long_us, short_us = ends_us(fabriclab.run(topology, flows=rows))
    assert short_us - 5 < 12 < long_us / 3


@pytest.mark.parametrize("settings", [{}, HOSTILE, {"transport.congestion": "rccc", "links.loss": 0.05}])
def test_the_queue_pairs_of_finished_rows_do_not_pile_up(tmp_path, monkeypatch, settings):
    open_halves = []
    real = Endpoint.receive

    def counting(self, frame, port):
        real(self, frame, port)
        open_halves.append(len(self._senders) + len(self._receivers) + len(self._flows))

    monkeypatch.setattr(Endpoint, "receive", counting)
    lines = [f"0,1,{(70_000, 9000, 100, 0)[row % 4]},{row * 40}us\n" for row in range(100)]
    rows = write(tmp_path, "rows.csv", "src,dst,size,start\n" + "".join(lines))
    assert fabriclab.run(PLAIN, flows=rows, set={**settings, "transport.connections": 2}, workers=0).ok
    assert max(open_halves) < 25


def test_rows_outlive_the_death_of_their_nic(tmp_path):
    rows = write(tmp_path, "rows.csv", "src,dst,size\n" + "0,2,300KB\n" * 3)
    settings = {"transport.connections": 2}
    result = fabriclab.run(servers(4, 2), flows=rows, set=settings, faults=["kill=nic0,at=8us"])
    assert result.ok and result.counters.relayed_bytes > 0


@pytest.mark.slow
def test_queue_pairs_give_one_digest_in_any_placement():
    settings = {**TWO_PLANES, **HOSTILE, "transport.paths": "ecmp", "transport.connections": 3}
    flows = [(0, 1, 64 * 4096)] * 3
    one_process, apart = (send(flows, settings, workers=workers) for workers in (0, EVERY_DEVICE))
    assert one_process.digest == apart.digest and one_process.time_us > 3 * 64 * FRAME_US / 2
