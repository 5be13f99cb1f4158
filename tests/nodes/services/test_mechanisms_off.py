"""Each mechanism behind the semantics, switched off, lets a run go wrong."""

import asyncio

import numpy as np
import pytest

from fabriclab import WrongResult
from fabriclab.nodes.collectives import switch
from fabriclab.nodes.nic.multicast import NicMulticast
from fabriclab.nodes.program import algorithms
from fabriclab.nodes.services.rma import sequencer
from fabriclab.nodes.services.sendrecv import receive, send
from fabriclab.switchd.engine import multicast, slots
from fabriclab.transport import sender
from tests.nodes.services import test_load_store, test_send_recv
from tests.support import errors, returned


def test_without_sequencing_a_flag_passes_its_data(fabric, monkeypatch):
    real = sequencer.Sequencer.in_turn

    def on_arrival(self, peer, number, action):
        action()
        real(self, peer, number, lambda: None)

    def in_order():
        return returned(
            fabric.run("plain", test_load_store.stores_then_a_flag, ranks=2, set=test_load_store.SPRAYED)
        )[1]

    assert in_order()
    monkeypatch.setattr(sequencer.Sequencer, "in_turn", on_arrival)
    assert not in_order()


def test_without_packing_every_store_takes_a_frame(fabric, monkeypatch):
    assert test_load_store.frames_for_stores(fabric, 200, 0) < 50
    monkeypatch.setattr(sender.Sender, "pack", lambda *_: False)
    assert test_load_store.frames_for_stores(fabric, 200, 0) >= 200


def test_without_numbers_messages_pass_each_other(fabric, monkeypatch):
    real = receive.Inbox._open_header

    def by_arrival(self, peer, header, size):
        if header.is_eager:
            header.number = None
        return real(self, peer, header, size)

    async def main(xpu):
        for number in range(30):
            xpu.start_send(1 - xpu.rank, number)
        return [int(await xpu.recv(1 - xpu.rank)) for _ in range(30)]

    def order():
        return returned(fabric.run("plain", main, ranks=2, set=test_send_recv.SPRAYED))[0]

    assert order() == list(range(30))
    monkeypatch.setattr(receive.Inbox, "_open_header", by_arrival)
    mixed = order()
    assert mixed != sorted(mixed) == list(range(30))


def test_without_rendezvous_a_large_message_lands_unasked(fabric, monkeypatch):
    assert test_send_recv.bytes_pushed_at_a_deaf_rank(fabric, 2**20, 1) < 1000
    monkeypatch.setattr(send, "EAGER_BYTES", 2**40)
    assert test_send_recv.bytes_pushed_at_a_deaf_rank(fabric, 2**20, 1) > 2**20


def test_without_the_allowance_small_messages_fill_the_receiver(fabric, monkeypatch):
    monkeypatch.setattr(send, "ALLOWANCE", 2**40)
    assert test_send_recv.bytes_pushed_at_a_deaf_rank(fabric, 2**16, 128) > 2 * test_send_recv.ALLOWANCE


def test_without_the_copy_a_change_reaches_the_receiver(fabric, monkeypatch):
    async def main(xpu):
        x = np.ones(1000, np.uint8)
        xpu.start_send(1 - xpu.rank, x)
        x[:] = 2
        return int((await xpu.recv(1 - xpu.rank))[0])

    assert returned(fabric.run("plain", main, ranks=2, workers=0)) == [1, 1]
    monkeypatch.setattr(send, "snapshot", memoryview)
    assert returned(fabric.run("plain", main, ranks=2, workers=0)) == [2, 2]


def test_without_multicast_credit_a_slow_member_fills_the_engine(fabric, monkeypatch):
    held = []
    real_spread = multicast.EngineMulticast.spread
    real_init = NicMulticast.__init__

    def watched(self, *arguments):
        real_spread(self, *arguments)
        held.append(self.frames_held)

    def without_limit(self, *arguments):
        real_init(self, *arguments)
        self._credit = 10**9

    def most_frames_held(frames):
        held.clear()
        keys = {"overrides": [{"match": "sw0->nic1", "set": {"rate": "25Gbps"}}]}
        fabric.run("plain", collective="broadcast", size=frames * 4096, ranks=2, set=keys, workers=0)
        return max(held)

    monkeypatch.setattr(multicast.EngineMulticast, "spread", watched)
    assert most_frames_held(512) == most_frames_held(1024) < 400
    monkeypatch.setattr(NicMulticast, "__init__", without_limit)
    assert most_frames_held(1024) > 800


def test_without_slot_sharing_a_small_reduction_waits_for_a_large_one(fabric, monkeypatch):
    async def main(xpu):
        pair = await xpu.split(xpu.rank // 2)
        await xpu.compute("5us" if xpu.rank > 1 else 0)
        await pair.allreduce(np.ones(1 if xpu.rank > 1 else 2**17), algo="switch")
        return xpu.now

    def first_come_first_served(self, user, released=0):
        self.free += released
        self._note_wants(user)
        while self.free and self._waiting:
            oldest = next(iter(self._waiting))
            self.free -= 1
            oldest.take_slots(1)
            self._note_wants(oldest)

    def small_over_large():
        ends = returned(fabric.run("plain", main, ranks=4, set={"switch.reduce_slots": 4}))
        return ends[2] / ends[0]

    assert small_over_large() < 0.25
    monkeypatch.setattr(slots.Slots, "update", first_come_first_served)
    assert small_over_large() > 0.9


def test_without_the_barrier_a_root_never_hears_that_the_calls_differ(fabric, monkeypatch):
    async def main(xpu):
        await xpu.broadcast(xpu.rank, root=xpu.rank, algo="tree")

    assert errors(fabric.run("plain", main, ranks=2, check=False)) == ["CollectiveMismatch"] * 2
    monkeypatch.setattr(algorithms, "_with_barrier", lambda _, work, **__: work)
    assert fabric.run("plain", main, ranks=2).ok


def test_without_its_barriers_a_combine_fetches_from_a_rank_that_is_not_ready(fabric, monkeypatch):
    async def main(xpu):
        got = await xpu.dispatch([[1.0]], [[1 - xpu.rank]], 2)
        await asyncio.sleep(xpu.rank * 50e-6)
        return (await xpu.combine(got.tokens, got, [[3]], algo="switch")).item()

    assert returned(fabric.run("plain", main, ranks=2)) == [3, 3]
    monkeypatch.setattr(switch, "_meet_in_engines", lambda *_: asyncio.sleep(0))
    assert not fabric.run("plain", main, ranks=2, check=False).ok


@pytest.mark.parametrize("collective", ["broadcast", "allgather", "dispatch"])
def test_a_multicast_that_damages_a_frame_is_caught_by_the_built_in_job(fabric, monkeypatch, collective):
    real = multicast.EngineMulticast.spread

    def damaging(self, tree, copy, payload):
        real(self, tree, copy, memoryview(bytes(payload[:-1]) + bytes([payload[-1] ^ 1])))

    monkeypatch.setattr(multicast.EngineMulticast, "spread", damaging)
    with pytest.raises(WrongResult):
        fabric.run("plain", collective=collective, size=96, ranks=3, workers=0)
