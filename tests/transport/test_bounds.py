"""Windows, queues and slots stay within their settings, and everything is given back."""

import asyncio

import numpy as np
import pytest

from fabriclab import PeerUnreachable
from fabriclab.switchd.egress import Egress
from fabriclab.switchd.engine.partition import Partition
from fabriclab.switchd.switch import Switch
from fabriclab.transport.sender import Sender
from tests.support import HOSTILE, returned, run


@pytest.fixture
def peak(monkeypatch):
    """Records a measure of an object after each call of one of its methods."""

    def watch(kind, method, measure):
        seen, real = [], getattr(kind, method)

        def watched(self, *arguments, **options):
            value = real(self, *arguments, **options)
            seen.append(measure(self))
            return value

        monkeypatch.setattr(kind, method, watched)
        return seen

    return watch


async def incast(xpu):
    memory = np.zeros((xpu.size, 2**17), np.uint8)
    window = await xpu.window(memory)
    await window.put(0, xpu.rank * 2**17, np.full(2**17, xpu.rank + 1, np.uint8))
    await xpu.barrier()
    return bool((memory == np.arange(1, xpu.size + 1)[:, None]).all())


def test_a_sender_never_has_more_than_its_window_unacknowledged(peak):
    unacked = peak(Sender, "next_frame", lambda sender: len(sender._scoreboard.unacknowledged()))
    run(incast, set={**HOSTILE, "transport.window": "20KiB"})
    assert max(unacked) == 5


def test_a_full_queue_drops_and_the_transport_recovers(peak):
    queued = peak(Egress, "admit", lambda egress: max(egress.queued_bytes))
    held = peak(Switch, "summary", lambda switch: sum(sum(each.queued_bytes) for each in switch.egresses))
    tight = run(incast, set={"switch.buffer": "32KiB"})
    assert returned(tight)[0]
    assert 28 * 1024 < max(queued) <= 32 * 1024
    assert tight.counters.retransmitted >= 0.9 * tight.counters.congestion_drops > 0
    assert set(held) == {0}
    roomy = run(incast).counters
    assert roomy.congestion_drops == roomy.retransmitted == 0


@pytest.mark.parametrize("slots", [1, 3])
def test_reductions_in_flight_together_share_the_slots(peak, slots):
    async def main(xpu):
        xs = [np.full(5000, xpu.rank + i, np.int32) for i in range(5)]
        return [int(y.min()) for y in await asyncio.gather(*(xpu.allreduce(x, algo="switch") for x in xs))]

    used = peak(
        Partition, "_on_message", lambda it: sum(each.slots_held() for each in it.reductions.active.values())
    )
    assert returned(run(main, 4, set={**HOSTILE, "switch.reduce_slots": slots})) == [[6, 10, 14, 18, 22]] * 4
    assert max(used) == slots
    assert used[-1] == 0


def test_a_failed_reduction_gives_its_slots_back(peak):
    free = peak(Switch, "summary", lambda switch: switch.engine.slots.free)
    with pytest.raises(PeerUnreachable):
        run(faults=["down=nic3-sw0,at=5us"])
    assert set(free) == {256}
