"""Each safeguard, switched off, lets a run go wrong. That shows that it acts on real frames."""

import numpy as np
import pytest

from fabriclab import PeerUnreachable, WrongResult
from fabriclab.link import impairments
from fabriclab.switchd.engine import reductions
from fabriclab.transport import endpoint, receiver, recovery, rto
from tests.support import returned, run


async def count_up(xpu):
    counter = np.zeros(1, np.int64)
    window = await xpu.window(counter)
    if xpu.rank:
        for _ in range(50):
            await window.fetch_add(0, 0, 1)
    await xpu.barrier()
    return int(counter[0])


def test_without_the_crc_flipped_bits_reach_the_result(monkeypatch):
    job = {"size": "64KiB", "dtype": "int32", "set": {"links.corrupt": 0.02}}
    flip = impairments._flip_one_bit
    # Away from the header, where a flip would derail the receiver instead.
    monkeypatch.setattr(impairments, "_flip_one_bit", lambda frame, place: flip(frame, max(place, 0.1)))
    counters = run(**job).counters
    assert counters.corrupted == counters.crc_drops > 0

    real = endpoint.Endpoint.receive

    def trusting(self, frame, port):
        if len(frame.payload) == 4096:
            frame.crc = endpoint.checksum(frame.header, frame.payload)
        real(self, frame, port)

    monkeypatch.setattr(endpoint.Endpoint, "receive", trusting)
    with pytest.raises(WrongResult):
        run(**job)


def test_without_duplicate_suppression_an_atomic_is_applied_twice(monkeypatch):
    doubling = {"links.duplicate": 0.2}
    assert returned(run(count_up, 2, set=doubling))[0] == 50
    real = receiver.Receiver.is_new
    monkeypatch.setattr(receiver.Receiver, "is_new", lambda self, psn: real(self, psn) or True)
    assert returned(run(count_up, 2, set=doubling))[0] > 50


def test_without_retransmission_one_lost_frame_stops_the_job(monkeypatch):
    job = {"size": "64KiB", "faults": ["drop=nic0->sw0,nth=5"], "time_limit": "1ms"}
    assert run(**job).counters.retransmitted == 1
    monkeypatch.setattr(recovery.LossRecovery, "_on_losses", lambda *_, **__: None)
    assert not run(**job, check=False).ok


def test_without_timeouts_a_lost_last_frame_is_never_noticed(monkeypatch):
    job = {"size": 4, "faults": ["drop=nic0->sw0,nth=1"]}
    assert run(**job).counters.timeouts > 0
    monkeypatch.setattr(recovery.LossRecovery, "_on_rto", lambda _: None)
    assert not run(**job, check=False).ok


def test_without_back_off_an_outage_is_flooded_with_probes(monkeypatch):
    job = {"xpus": 2, "size": 4, "faults": ["flap=nic0-sw0,duration=2ms"]}
    calm = run(**job).counters.timeouts
    monkeypatch.setattr(rto, "_PROBES_BEFORE_GIVING_UP", 10**9)
    assert run(**job).counters.timeouts > 5 * calm > 0


def test_a_frame_of_another_epoch_is_refused(monkeypatch):
    real = endpoint.Endpoint.receive

    def from_before_a_restart(self, frame, port):
        frame.epoch -= 1
        real(self, frame, port)

    monkeypatch.setattr(endpoint.Endpoint, "receive", from_before_a_restart)
    with pytest.raises(PeerUnreachable):
        run(count_up, 2)


def test_adding_in_order_of_arrival_would_change_the_bits(monkeypatch):
    async def main(xpu):
        return await xpu.allreduce(xpu.rng.standard_normal(8192, np.float32), algo="switch")

    def bits(**options):
        return returned(run(main, **options))[0].tobytes()

    assert bits(set={"links.loss": 0.1}) == bits()
    real = reductions._Reduction._reduce

    def by_arrival(self, chunk):
        self._slots[chunk] = dict(enumerate(self._slots[chunk].values()))
        real(self, chunk)

    monkeypatch.setattr(reductions._Reduction, "_reduce", by_arrival)
    assert bits(set={"links.loss": 0.1}) != bits()
