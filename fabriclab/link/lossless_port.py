"""A port on a cable that retries or controls its flow. Other ports pay nothing for these."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.core.units import NEVER, wire_time
from fabriclab.link.flow_control import RxFlowControl, TxFlowControl
from fabriclab.link.port import Port, Scheduler
from fabriclab.link.retry import RetryReceiver, RetrySender
from fabriclab.model.device import Context
from fabriclab.model.frames import (
    CONSUMED,
    DATA_CLASS,
    LINK_ACK,
    LINK_NACK,
    PAUSE,
    STORM_OVER,
    Frame,
    LinkSignal,
)
from fabriclab.model.management import LinkCommand, SetFarEnd
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import PortPlan

# A pause is a frame, which waits for the one on the wire. The others are words that slip into it.
_PAUSE_FRAME_BYTES = 84
_WORD_BYTES = 8


def make_port(context: Context, index: int, plan: PortPlan, deliver: Callable[[Frame, int], None]) -> Port:
    return (LosslessPort if plan.outgoing or plan.incoming else Port)(context, index, plan, deliver)


class LosslessPort(Port):
    def __init__(
        self, context: Context, index: int, plan: PortPlan, deliver: Callable[[Frame, int], None]
    ) -> None:
        super().__init__(context, index, plan, deliver)
        out = plan.outgoing
        into = plan.incoming
        classes = range(1 + len(context.fabric.classes) * context.fabric.lanes)
        self._replayer = RetrySender(context, out, self.kick) if out and out.replay_buffer else None
        self._sequence = RetryReceiver(context, into, self._signal) if into and into.replay_buffer else None
        self._brakes = [
            TxFlowControl(context, out, plan.channel, each, self._signal, self.kick)
            for each in classes
            if out and (out.credits or out.pause_above)
        ]
        self.ingresses = [
            RxFlowControl(context, into, plan.settings.rate, each, self._signal)
            for each in classes
            if into and (into.credits or into.pause_above)
        ]
        # Links change even while a device is paused, but it reacts only when it runs.
        self._link_change = context.timer(self._let_go)
        self._listener: Callable[[int, int, Frame | LinkSignal], None] | None = None
        # What the far end sent before it restarted bears the counts of its former life.
        self._far_end_started = -1
        self._jam()

    def read(self) -> PortReading:
        reading = super().read()
        into = self._plan.incoming
        reading.held_back = sum(brake.time_on() for brake in self._brakes)
        reading.peak_ingress = max((each.peak for each in self.ingresses), default=0)
        reading.pause_above = into.pause_above if into else 0
        return reading

    def tap(self, listener: Callable[[int, int, Frame | LinkSignal], None]) -> None:
        super().tap(listener)
        self._listener = listener

    def _jam(self) -> None:
        for ingress in self.ingresses[DATA_CLASS:]:
            ingress.jam(self._settings.storm)

    def feed_from(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._next_frame = self._next_allowed
        self._has_more = self._has_more_or_replays

    def _next_allowed(self) -> Frame | None:
        replayer = self._replayer
        if self._disturbed_until == NEVER:
            self._release_all()
        held_back = 0
        for brake in self._brakes:
            if brake.is_tripped and brake.bit:
                self._drop_all_of(brake)
            held_back |= brake.bit
        if replayer and replayer.to_replay:
            self.reading.replays += 1
            return replayer.next_replay()
        if replayer and replayer.room < 0:
            return None
        frame = self._scheduler.pull(held_back)
        if frame and self._brakes:
            self._brakes[frame.traffic_class].charge(frame)
        return replayer.keep(frame) if frame and replayer else frame

    def _drop_all_of(self, brake: TxFlowControl) -> None:
        while frame := self._scheduler.pull(~brake.bit):
            self._counters.congestion_drops += frame.count
            self.reading.dropped += frame.count
            brake.on_dropped()

    def _has_more_or_replays(self) -> bool:
        return self._scheduler.pending() or bool(self._replayer and self._replayer.to_replay)

    def _arrive(self, item: Frame | LinkSignal) -> None:
        if item.sent <= self._far_end_started or (
            item.sent < self._disturbed_until and self._met_outage(item)
        ):
            if isinstance(item, Frame):
                self._counters.lost += item.count
            elif item.kind == STORM_OVER:
                # It stands for pauses that no longer come, so nothing can lose it.
                self._on_signal(item)
        elif isinstance(item, LinkSignal):
            self._on_signal(item)
        elif self._sequence is None or self._sequence.accepts(item):
            ingress = self.ingresses[item.traffic_class] if self.ingresses else None
            if ingress:
                ingress.saw(item.consumed)
            super()._arrive(item)
            if ingress:
                # A frame that was not queued is free at once.
                ingress.release(0)

    def _on_signal(self, signal: LinkSignal) -> None:
        if signal.kind in (LINK_ACK, LINK_NACK):
            assert self._replayer
            self._replayer.on_signal(signal.kind, signal.value)
        elif signal.kind == CONSUMED:
            self.ingresses[signal.traffic_class].saw(signal.value)
            self.ingresses[signal.traffic_class].report()
        else:
            self._brakes[signal.traffic_class].on_signal(signal)

    def _signal(self, kind: int, traffic_class: int, value: int) -> None:
        link = self._settings
        now = self._queue.now
        size, start = (_PAUSE_FRAME_BYTES, max(now, self._free_at)) if kind == PAUSE else (_WORD_BYTES, now)
        # A flit's overhead has room for the words.
        if kind == PAUSE or not link.flit:
            self._free_at = max(self._free_at, now) + wire_time(size, link.rate)
            self._counters.wire_bytes += size
            self.reading.sent_bytes += size
        if kind == PAUSE:
            self.reading.pauses_sent += value > 0
            if self._listener:
                self._listener(start, self.channel, LinkSignal(kind, traffic_class, value, now))
        spoilt = kind != STORM_OVER and self._impairments and self._impairments.spoils(size, link)
        if self._outlet is self._cable and not spoilt:
            # No sooner than the smallest frame, which is what the clock counts on.
            duration = wire_time(max(size, self._context.fabric.transport.header), link.rate)
            self._cable.post(start + duration + self._flight, LinkSignal(kind, traffic_class, value, now))

    def obey(self, command: LinkCommand) -> None:
        super().obey(command)
        self._jam()
        if isinstance(command, SetFarEnd):
            if command.present:
                self._far_end_started = self._queue.now
            if self._sequence:
                self._sequence.start_over()
            for ingress in self.ingresses:
                ingress.start_over()
        if not self.is_lit:
            self._link_change.set(self._queue.now)

    def _let_go(self) -> None:
        self._release_all()
        self.kick()

    def _release_all(self) -> None:
        """A port that is dark can hear nothing, so it waits for nothing."""
        for brake in self._brakes:
            brake.release()
        if self._replayer:
            self._replayer.flush()
