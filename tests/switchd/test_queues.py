"""Classes, marks, trimming and telemetry."""

import asyncio

import numpy as np
import pytest

import fabriclab
from fabriclab.transport.congestion.hpcc import Hpcc
from tests.traffic import FRAME, FRAME_US, MIB, PLAIN, incast, mean_queue, send


async def pings_beside_bulk(xpu):
    memory = np.zeros(xpu.size * MIB, np.uint8)
    window, times = await xpu.window(memory), []
    if xpu.rank == 1:
        for count in range(100):
            await asyncio.sleep(1e-6)
            start = xpu.now
            await window.put(0, 0, np.uint8([count]))
            times.append(xpu.now - start)
    elif xpu.rank and xpu.params["bulk"]:
        await window.put(0, xpu.rank * MIB, np.full(MIB, xpu.rank, np.uint8))
    await xpu.barrier()
    if not xpu.rank and xpu.params["bulk"]:
        assert memory[0] == 99 and (memory[2 * MIB :] == np.arange(2, xpu.size).repeat(MIB)).all()
    return times


def p99_us(urgent, bulk=True):
    settings = {"shape.xpus": 6, "qos.classes": [{"name": "bulk"}, {"match": urgent, "priority": 1}]}
    result = fabriclab.run(PLAIN, pings_beside_bulk, set=settings, params={"bulk": bulk})
    return np.percentile(result.ranks[1].result, 99) * 1e6


def test_a_high_priority_class_keeps_its_p99_and_loses_it_when_misclassified():
    idle = p99_us("nic1", bulk=False)
    # It waits only for the frame that is on the wire.
    assert p99_us("nic1") <= idle + 1.05 * FRAME_US
    assert p99_us("nic1..5") > 5 * idle


@pytest.mark.parametrize("weight", [1, 3])
def test_classes_of_one_priority_share_a_link_by_weight(weight):
    classes = [{"weight": 1}, {"match": "nic1", "weight": weight}]
    result = send(incast(4, 2 * MIB), {"qos.classes": classes})
    assert result.flows[0].end_us == pytest.approx(512 * FRAME_US * (1 + weight) / weight, rel=0.04)


@pytest.mark.parametrize(("ecn", "share"), [(False, 0), ([0, 10], 1), (["300KiB", "400KiB"], 0)])
def test_frames_are_marked_above_the_maximum_and_never_below_the_minimum(ecn, share):
    assert send(incast(2, 2 * MIB), {"switch.ecn": ecn}).counters.marked / 1024 == pytest.approx(
        share, abs=0.01
    )


@pytest.mark.parametrize("top", [1, 0.2])
def test_between_the_thresholds_the_chance_of_a_mark_rises_with_the_queue(top):
    result = send(incast(2, 8 * MIB), {"switch.ecn": [0, "400KB"], "switch.ecn_probability": top})
    # Each data frame makes two hops, and meets one queue.
    assert result.counters.marked / 4096 == pytest.approx(top * 2 * mean_queue(result) / 400e3, rel=0.15)


def test_trimming_turns_drops_into_news_so_that_no_loss_waits_for_a_timeout():
    tight = {"switch.buffer": 4 * FRAME, "transport.least_timeout": "1ms"}
    trimmed, dropped = (send(incast(15, 16_384), {**tight, "switch.trim": trim}) for trim in (True, False))
    assert trimmed.counters.retransmitted == trimmed.counters.trimmed > 0 == trimmed.counters.congestion_drops
    assert trimmed.time_us < 4 * 60 * FRAME_US and dropped.time_us > 1000 and not dropped.counters.trimmed


def test_telemetry_gives_each_hops_queue_and_the_time_spent_in_it(monkeypatch):
    acks = []
    monkeypatch.setattr(Hpcc, "on_ack", lambda _, ack: acks.append(ack))
    three_hops = {"shape.kind": "leaf-spine", "shape.xpus_per_leaf": 1, "shape.spines": 1, "shape.xpus": 3}
    send(incast(2, MIB), {**three_hops, "transport.congestion": "hpcc"})
    steady = acks[len(acks) // 2]
    first, shared, last = steady.hops
    assert first.queue_bytes == last.queue_bytes == 0 and shared.rate == 100e9
    assert (
        shared.delay == pytest.approx(shared.queue_bytes * 8 / 100e9, abs=2e-6 * FRAME_US)
        and shared.delay > 5e-6
    )
    assert sum(hop.delay for hop in steady.hops) == pytest.approx(steady.delay, rel=0.02)

    acks.clear()
    send(incast(2, MIB), {**three_hops, "transport.congestion": "hpcc", "transport.telemetry": False})
    assert {ack.hops for ack in acks} == {()}


@pytest.mark.parametrize(
    "settings",
    [{"switch.buffer": FRAME}, {"links.flow_control": "pfc", "switch.pause_above": 1, "links.headroom": 0}],
)
def test_a_frame_that_is_larger_than_a_buffer_still_gets_through(settings):
    shape = {"shape.kind": "leaf-spine", "shape.xpus_per_leaf": 1, "shape.spines": 1, "shape.xpus": 2}
    assert send([(0, 1, 8192)], {**shape, **settings, "transport.telemetry": True}, time_limit="1ms").ok
