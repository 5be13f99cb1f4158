"""A port on a cable that has link-level retry or flow control. Other ports pay nothing for these."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import assert_never

from fabriclab.core.units import wire_time
from fabriclab.link.buffer_pool import BufferPool
from fabriclab.link.credits import CreditReceiver
from fabriclab.link.flow_control import TxFlowControl
from fabriclab.link.pfc import DynamicPfcReceiver, PfcReceiver
from fabriclab.link.port import Port, Scheduler
from fabriclab.link.retry import RetryReceiver, RetrySender
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import DATA_CLASS, Frame, LinkSignal, SignalKind
from fabriclab.model.management import LinkCommand, SetFarEnd
from fabriclab.model.readings import PortReading
from fabriclab.model.settings import PortPlan

# A pause is a frame, which waits for the one on the wire: 64 bytes, with its preamble and gap.
_PAUSE_FRAME_BYTES = 84
# The other signals are control words, which slip into the frame on the wire.
_WORD_BYTES = 8


def make_port(
    context: NetworkContext,
    index: int,
    plan: PortPlan,
    deliver: Callable[[Frame, int], None],
    pool: BufferPool | None = None,
) -> Port:
    """Pass a `pool` if PFC's threshold is to follow what is free in it."""
    if plan.outgoing or plan.incoming:
        return LosslessPort(context, index, plan, deliver, pool)
    return Port(context, index, plan, deliver)


class LosslessPort(Port):
    def __init__(
        self,
        context: NetworkContext,
        index: int,
        plan: PortPlan,
        deliver: Callable[[Frame, int], None],
        pool: BufferPool | None,
    ) -> None:
        super().__init__(context, index, plan, deliver)
        outgoing = plan.outgoing
        incoming = plan.incoming
        classes = range(DATA_CLASS + len(context.fabric.classes) * context.network.lanes)
        self._retry_sender: RetrySender | None = None
        self._retry_receiver: RetryReceiver | None = None
        # These are by class, and empty if their mechanism is off.
        self._tx_flow_controls: list[TxFlowControl] = []
        self._pfc_receivers: list[PfcReceiver] = []
        self._credit_receivers: list[CreditReceiver] = []
        if outgoing and outgoing.replay_buffer:
            self._retry_sender = RetrySender(context, outgoing, self.kick)
        if incoming and incoming.replay_buffer:
            self._retry_receiver = RetryReceiver(context, incoming, self._send_signal)
        if outgoing and (outgoing.credits or outgoing.pause_above):
            self._tx_flow_controls = [
                TxFlowControl(
                    context,
                    outgoing,
                    channel=plan.channel,
                    traffic_class=number,
                    send_signal=self._send_signal,
                    kick=self.kick,
                )
                for number in classes
            ]
        if incoming and incoming.pause_above:
            make_receiver = partial(DynamicPfcReceiver, pool=pool) if pool else PfcReceiver
            self._pfc_receivers = [
                make_receiver(
                    context,
                    incoming,
                    rate=plan.settings.rate,
                    traffic_class=number,
                    send_signal=self._send_signal,
                )
                for number in classes
            ]
        if incoming and incoming.credits:
            self._credit_receivers = [
                CreditReceiver(incoming, traffic_class=number, send_signal=self._send_signal)
                for number in classes
            ]
        self.rx_flow_controls = self._pfc_receivers or self._credit_receivers
        self._spends_credit = bool(outgoing and outgoing.credits)
        # Links change even while a device is paused, but the device reacts only when it runs.
        self._link_down_timer = context.timer(self._on_link_down)
        # What the far end sent before it restarted is refused, since its counts have started again.
        self._far_end_started = -1
        self._apply_storm()

    def set_pause_threshold(self, pause_above: int, *, is_fixed: bool) -> None:
        for receiver in self._pfc_receivers:
            receiver.set_threshold(pause_above, is_fixed=is_fixed)

    def read(self) -> PortReading:
        reading = super().read()
        reading.held_back = sum(control.time_held() for control in self._tx_flow_controls)
        reading.peak_ingress = max((control.peak for control in self.rx_flow_controls), default=0)
        reading.pause_above = min((each.least_threshold for each in self._pfc_receivers), default=0)
        reading.overruns = sum(each.overruns for each in self._pfc_receivers)
        if reading.overruns and self._plan.incoming:
            reading.headroom = self._plan.incoming.headroom
            reading.headroom_needed = self._plan.incoming.headroom_needed
        return reading

    def is_busy_at(self, now: int) -> bool:
        return super().is_busy_at(now) or bool(self._retry_sender and self._retry_sender.keeps_frames)

    def _draw_from(self, source: Scheduler) -> None:
        self._source = source
        self._next_frame = self._next_allowed_frame
        self._has_more = self._has_more_or_replays if self._retry_sender else source.pending

    def _next_allowed_frame(self) -> Frame | None:
        if not self.is_up:
            self._stop_waiting()
        held_back = 0
        for control in self._tx_flow_controls:
            if control.is_tripped and control.held_bit:
                self._drop_all_of(control)
            held_back |= control.held_bit
        retry = self._retry_sender
        if retry and retry.to_replay:
            # A replay has been paid for in credit already, and goes out even during a pause.
            self.reading.replays += 1
            return retry.next_replay()
        if retry and retry.room < 0:
            return None
        frame = self._source.pull(held_back)
        if frame is None:
            return None
        if self._spends_credit:
            self._tx_flow_controls[frame.traffic_class].charge(frame)
        if retry is None:
            return frame
        if self._settings.retry:
            return retry.keep(frame)
        # New firmware has turned retry off. The far end takes a frame with no number as it comes.
        frame.llr_sequence = 0
        return frame

    def _drop_all_of(self, control: TxFlowControl) -> None:
        """What a port does with a class whose watchdog has tripped."""
        while frame := self._scheduler.pull(held_back=~control.held_bit):
            self._counters.congestion_drops += frame.count
            self.reading.dropped += frame.count
            control.on_dropped()

    def _has_more_or_replays(self) -> bool:
        return self._scheduler.pending() or bool(self._retry_sender and self._retry_sender.to_replay)

    def _arrive(self, item: Frame | LinkSignal) -> None:
        is_lost = item.sent <= self._far_end_started or (
            item.sent < self._last_outage_end and self._met_outage(item)
        )
        if isinstance(item, LinkSignal):
            if not is_lost or item.kind == SignalKind.STORM_OVER:
                self._on_signal(item)
            return
        if is_lost:
            self._counters.lost += item.count
            return
        if self._retry_receiver and item.llr_sequence and not self._retry_receiver.accepts(item):
            return
        # A switch may change the frame's class as it forwards it.
        traffic_class = item.traffic_class
        if self.rx_flow_controls:
            self.rx_flow_controls[traffic_class].on_frame(item)
        super()._arrive(item)
        if self._credit_receivers:
            # The credit of a frame that was not queued is free at once.
            self._credit_receivers[traffic_class].report_if_due()

    def _on_signal(self, signal: LinkSignal) -> None:
        match signal.kind:
            case SignalKind.CREDIT:
                self._tx_flow_controls[signal.traffic_class].on_credit(signal.value)
            case SignalKind.LLR_ACK:
                assert self._retry_sender
                self._retry_sender.on_ack(signal.value)
            case SignalKind.LLR_NACK:
                assert self._retry_sender
                self._retry_sender.on_nack(signal.value)
            case SignalKind.PAUSE | SignalKind.STORM_OVER:
                self._tx_flow_controls[signal.traffic_class].on_pause(signal.value, signal.sent)
            case SignalKind.CONSUMED:
                self._credit_receivers[signal.traffic_class].on_query(signal.value)
            case _:
                assert_never(signal.kind)

    def _send_signal(self, kind: SignalKind, traffic_class: int, value: int) -> None:
        link = self._settings
        now = self._queue.now
        signal = LinkSignal(kind, traffic_class, value, now)
        if kind == SignalKind.PAUSE:
            size = _PAUSE_FRAME_BYTES
            start = max(now, self._free_at)
            self._occupy_wire(size)
            if value:
                self.reading.pauses_sent += 1
            if self._listener:
                self._listener(start, self.channel, signal)
        else:
            size = _WORD_BYTES
            start = now
            # A flit's overhead has room for the control words.
            if not link.flit:
                self._occupy_wire(size)
        if self._impairments and kind != SignalKind.STORM_OVER and self._impairments.loses_signal(size, link):
            return
        if self._outlet is self._cable:
            # The clock's lookahead counts on nothing arriving sooner than the smallest frame would.
            duration = wire_time(max(size, self._context.network.transport.header), link.rate)
            self._cable.post(start + duration + self._flight, signal)

    def _occupy_wire(self, size: int) -> None:
        self._free_at = max(self._free_at, self._queue.now) + wire_time(size, self._settings.rate)
        self._counters.wire_bytes += size
        self.reading.sent_bytes += size

    def obey(self, command: LinkCommand) -> None:
        super().obey(command)
        self._apply_storm()
        if isinstance(command, SetFarEnd):
            if command.present:
                self._far_end_started = self._queue.now
            if self._retry_receiver:
                self._retry_receiver.start_over()
            for receiver in self._credit_receivers:
                receiver.start_over()
        if not self.is_up:
            self._link_down_timer.set(self._queue.now)

    def _apply_storm(self) -> None:
        """A storm pauses the classes of data, and lets acknowledgements pass."""
        for receiver in self._pfc_receivers[DATA_CLASS:]:
            receiver.set_storm(self._settings.storm)

    def _on_link_down(self) -> None:
        self._stop_waiting()
        self.kick()

    def _stop_waiting(self) -> None:
        """A port whose link is down can hear no credit, XON or ACK, so it waits for none."""
        for control in self._tx_flow_controls:
            control.reset()
        if self._retry_sender:
            self._retry_sender.flush()
