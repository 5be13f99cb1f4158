"""A sender's loss recovery: how it finds that a segment is lost, and what it does then.

Loss is found by time, as in TCP's RACK, and not by counting duplicate acknowledgements, since sprayed frames
overtake each other all the time. Every frame bears the time at which it was sent, and every acknowledgement
echoes the newest such stamp that has arrived. A segment that the SACK bitmap still lacks, though it was sent
more than a reordering allowance before that echo, is lost. The allowance doubles whenever a retransmission
turns out to have been needless. Two signals need no allowance: the NACK of a trimmed frame, and go-back-N's
NAK of a gap.

That leaves the last frames of a flight, which nothing follows. For those there is the retransmission timeout
(RTO), which fires in `LossRecovery._on_rto`. It resends nothing by itself. It sends an empty probe in the
data's own class, and the probe's answer has a newer echo, which shows what is missing. So a queue that is
merely long never causes a retransmission.

Under selective retransmit only the lost segments are sent again. Under go-back-N the receiver has thrown away
all that followed them, so that is sent again too. To resend at the full rate into a queue that has just
overflowed would lose the same frames again. So after any loss under go-back-N, and otherwise once the oldest
segment has been lost several times, a restart window halves the segments in flight. It grows as in slow
start, and is lifted once it reaches the sender's own window.

A segment that is lost again and again, or timeouts in a row, point at the path. The sender then tries another
one (see `paths`), tells the manager, and in the end gives its peer up (see `liveness`).
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Protocol

from fabriclab.core.units import NEVER
from fabriclab.model.counters import Activity
from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import CONTROL_CLASS, Frame, control_frame
from fabriclab.model.management import GaveUp, Silent
from fabriclab.transport.connection import Connection
from fabriclab.transport.header import PATH_CHECK, FrameKind, control_header
from fabriclab.transport.liveness import Liveness
from fabriclab.transport.paths import Paths
from fabriclab.transport.rto import RtoEstimator
from fabriclab.transport.scoreboard import Scoreboard
from fabriclab.transport.segments import Segment
from fabriclab.transport.throttle import Throttle

# The manager is told of a silent peer at this failure in a row, and again after every so many more.
_FIRST_REPORT = 5
_REPORT_EVERY = 16
# A connection with one path takes another each time that its oldest segment has been lost this often.
_LOSSES_TO_MOVE = 4
# Under selective retransmit, the restart window applies once the oldest segment has been lost this often.
_LOSSES_TO_SLOW = 3


def is_time_to_complain(failures: int) -> bool:
    """Whether the manager is told of a peer after this many failures in a row."""
    return failures % _REPORT_EVERY == _FIRST_REPORT


class Transmitter(Protocol):
    """What recovery asks of its sender."""

    def retransmit(self, segment: Segment) -> Frame | None: ...

    def reroute(self) -> None: ...

    def give_up(self) -> None: ...


class LossRecovery:
    def __init__(
        self,
        context: NetworkContext,
        connection: Connection,
        *,
        sender: Transmitter,
        scoreboard: Scoreboard,
        paths: Paths,
        throttle: Throttle | None,
    ) -> None:
        settings = connection.settings
        self.estimator = RtoEstimator(settings, 0 if connection.with_engine else settings.least_timeout)
        # The segments that may be in flight since a loss. 0 while there is no such limit.
        self.restart_window = 0
        self._context = context
        self._clock = context.queue
        self._connection = connection
        self._go_back_n = settings.go_back_n
        self._sender = sender
        self._scoreboard = scoreboard
        self._paths = paths
        self._throttle = throttle
        self._credit = throttle.credit if throttle else None
        self._liveness = Liveness(context, connection)
        self._timer = context.timer(self._on_rto)
        # What a background job's connections do must not hide a standstill of the other jobs.
        is_background = not context.fabric.background.isdisjoint((context.address, connection.peer))
        self._activity = Activity() if is_background else context.runtime.activity
        # How often the oldest unacknowledged segment has been found lost.
        self._oldest_losses = 0

    def start_timer(self) -> None:
        """Called when an idle connection starts to wait for its peer."""
        self._liveness.start(self._clock.now)
        self._restart_timer()

    def stop_timer(self) -> None:
        self._timer.clear()

    def watch_for_credit(self) -> None:
        """With nothing in flight, only a probe can ask for credit, or find that a grant was lost."""
        if self._credit and self._credit.is_short and self._timer.deadline == NEVER:
            self.start_timer()

    def on_heard(self) -> None:
        """Called when the peer has answered data or a probe."""
        self._liveness.heard_at = self._clock.now
        self.estimator.backoffs = 0

    def on_progress(self) -> None:
        """Called when the oldest unacknowledged segment has been acknowledged."""
        self._liveness.moved_at = self._clock.now
        self._activity.deliveries += 1
        self._oldest_losses = 0

    def grow_restart_window(self, window: int) -> None:
        if self.restart_window < window:
            self.restart_window += 1
        else:
            self.restart_window = 0

    def detect_losses(self, echo: int, *, is_nak: bool) -> None:
        """Called once the scoreboard has taken in an acknowledgement."""
        scoreboard = self._scoreboard
        if scoreboard.base == scoreboard.next_psn:
            self._timer.clear()
            self.watch_for_credit()
            return
        self._restart_timer()
        allowance = 0 if is_nak else self.estimator.reorder_allowance
        if lost := scoreboard.sent_before(echo - allowance):
            self._on_losses(lost)

    def on_trimmed(self, segment: Segment) -> None:
        self.on_heard()
        self._paths.congested(segment.entropy or 0)
        self._retransmit([segment], trimmed=True)

    def _on_losses(self, lost: list[Segment]) -> None:
        # After a gap, go-back-N loses the rest by itself, which says nothing of their path.
        for segment in lost[:1] if self._go_back_n else lost:
            self._count_against_path(segment)
        if any(segment.psn == self._scoreboard.base for segment in lost):
            self._on_oldest_lost()
        self._retransmit(lost, trimmed=False)

    def _on_oldest_lost(self) -> None:
        """Such losses count like timeouts, which never come on a path that passes only short frames."""
        self._oldest_losses += 1
        self._activity.retries += 1
        losses = self._oldest_losses
        self.estimator.backoffs = max(0, losses - _LOSSES_TO_MOVE)
        self._restart_timer()
        self._report_silence_if_due(losses)
        self._check_path_if_due()
        if losses % _LOSSES_TO_MOVE == 0 and self._paths.moves_on(losses):
            self._sender.reroute()

    def _count_against_path(self, segment: Segment) -> None:
        if segment.entropy is None:
            return
        self._paths.missed(segment.tx_queue, segment.entropy, segment.sent)
        segment.entropy = None
        if self._paths.review_at != NEVER:
            self._sender.reroute()

    def _retransmit(self, segments: list[Segment], *, trimmed: bool) -> None:
        """Takes these segments for lost, and queues them to be sent again."""
        scoreboard = self._scoreboard
        if self._go_back_n or self._oldest_losses >= _LOSSES_TO_SLOW:
            self.restart_window = max(1, len(scoreboard.in_flight) // 2)
        if self._go_back_n:
            first = min(segment.psn for segment in segments)
            segments = [segment for segment in scoreboard.in_flight.values() if segment.psn >= first]
        for segment in segments:
            scoreboard.mark_lost(segment)
            if self._throttle:
                self._throttle.on_loss(segment.size, segment.sent, trimmed=trimmed)
        if self._go_back_n:
            scoreboard.resends = deque(scoreboard.lost[psn] for psn in sorted(scoreboard.lost))
        elif self._throttle or self.restart_window:
            scoreboard.resends.extend(segments)
        else:
            # No window holds them back, so they go ahead of every connection's new frames.
            for segment in segments:
                segment.tx_queue = self._paths.queue_after(segment.tx_queue)
                segment.tx_queue.send_first(partial(self._sender.retransmit, segment))

    def _restart_timer(self) -> None:
        now = self._clock.now
        stalled_since = self._liveness.stalled_since
        give_up_ps = self._liveness.give_up_ps
        half_way = stalled_since + give_up_ps // 2
        due = now + self.estimator.timeout()
        if due > half_way:
            # One RTT that was measured across a pause can make the timeout as long as `give_up`. The peer
            # must still be asked several times before it is given up on.
            soon = max(half_way, now + self.estimator.last_chance_interval())
            due = max(now, min(due, soon, stalled_since + give_up_ps))
        self._timer.set(due)

    def _on_rto(self) -> None:
        """The RTO fires here. The sender backs off and probes, or gives up if it has waited long enough."""
        if self._clock.now >= self._liveness.stalled_since + self._liveness.give_up_ps:
            self._give_up()
            return
        self._context.counters.timeouts += 1
        self._activity.retries += 1
        self.estimator.backoffs += 1
        self._report_silence_if_due(self.estimator.backoffs)
        self._restart_timer()
        if in_flight := self._scoreboard.in_flight:
            self._count_against_path(next(iter(in_flight.values())))
            if self._throttle:
                self._throttle.on_timeout()
        if self._paths.moves_on(self.estimator.backoffs):
            self._sender.reroute()
        self.send_probe()
        self._check_path_if_due()

    def _give_up(self) -> None:
        context = self._context
        peer = self._connection.peer
        context.info("gave up on a silent peer", peer=peer)
        context.runtime.report(GaveUp(self._clock.now, context.address, peer))
        self._activity.deliveries += 1
        self._sender.give_up()

    def _report_silence_if_due(self, failures: int) -> None:
        if is_time_to_complain(failures):
            context = self._context
            context.runtime.report(Silent(self._clock.now, context.address, self._connection.peer))

    def send_probe(self) -> None:
        tx_queue, entropy = self._paths.for_probe()
        tx_queue.send_first(partial(self._probe_frame, entropy))

    def _probe_frame(self, entropy: int) -> Frame | None:
        """None if the sender has stopped waiting while the probe was queued."""
        if self._timer.deadline == NEVER:
            return None
        address = self._context.address
        connection = self._connection
        wanted = self._credit.ask() if self._credit else 0
        return control_frame(
            src=address,
            dst=connection.peer,
            # In the data's class it cannot overtake the frames that it asks about.
            traffic_class=connection.traffic_class,
            size=connection.settings.header,
            entropy=entropy,
            epoch=connection.epoch,
            queue_pair=connection.queue_pair,
            header=control_header(FrameKind.PROBE, address, stamp=self._clock.now, credit=wanted),
        )

    def _check_path_if_due(self) -> None:
        if not self._liveness.takes_check(self._clock.now):
            return
        address = self._context.address
        connection = self._connection
        tx_queue, entropy = self._paths.for_probe()
        # A burst's last frame may be short, but its first is full.
        full_frame = connection.settings.full_frame
        frame_sizes = [min(segment.size, full_frame) for segment in self._scoreboard.unacknowledged()]
        check = control_frame(
            src=address,
            dst=connection.peer,
            traffic_class=CONTROL_CLASS,
            size=max(frame_sizes, default=connection.settings.header),
            entropy=entropy,
            epoch=connection.epoch,
            queue_pair=connection.queue_pair,
            header=control_header(FrameKind.PROBE, address, flags=PATH_CHECK),
        )
        check.checked_class = connection.traffic_class
        tx_queue.scheduler.send_control(check)

    def on_path_check_answered(self, *, is_marked: bool) -> None:
        traffic_class = self._connection.traffic_class
        starves_here = any(tx_queue.scheduler.starves(traffic_class) for tx_queue in self._paths.usable)
        self._liveness.on_check_answered(self._clock.now, is_starved=is_marked or starves_here)
