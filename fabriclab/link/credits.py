"""The receiving end of credit-based flow control (CBFC): it tells the sender how much room it has freed.

The sender counts the credits that it has consumed (CC), the receiver those that it has freed (CF), and the
sender stops while the difference would not fit the receiver's buffer. So credits need no headroom, and too
few of them only slow the link.

Both counts are running totals of bytes, so a lost report is made good by the next. Each frame carries the
sender's CC, and the receiver takes all of that for free which it does not hold. That returns the credit of
frames that were lost on the wire. If it was the last frame or the last report that was lost, the waiting
sender sends its CC in a signal of its own, and the receiver answers.
"""

from __future__ import annotations

from fabriclab.model.frames import Frame, SendSignal, SignalKind
from fabriclab.model.settings import LinkLayer

_REPORTS_PER_BUFFER = 8


class CreditReceiver:
    """For one class."""

    def __init__(self, layer: LinkLayer, *, traffic_class: int, send_signal: SendSignal) -> None:
        self.peak = 0
        self._class = traffic_class
        self._send_signal = send_signal
        self._report_bytes = layer.credits // _REPORTS_PER_BUFFER
        self._held = 0
        # The highest CC that it has heard, and the CF that it last reported.
        self._consumed = 0
        self._reported = 0

    def on_frame(self, frame: Frame) -> None:
        self._consumed = max(self._consumed, frame.consumed)

    def on_query(self, consumed: int) -> None:
        self._consumed = max(self._consumed, consumed)
        self._report()

    def hold(self, size: int) -> bool:
        """A frame always fits, since it was sent on credit."""
        self._held += size
        if self._held > self.peak:
            self.peak = self._held
        return True

    def release(self, size: int) -> None:
        self._held -= size
        self.report_if_due()

    def report_if_due(self) -> None:
        freed = self._consumed - self._held
        if freed - self._reported >= self._report_bytes:
            self._report()

    def start_over(self) -> None:
        """Called when the sender has died or restarted, and so counts from 0 again."""
        self._consumed = 0
        self._reported = 0

    def _report(self) -> None:
        self._reported = max(0, self._consumed - self._held)
        self._send_signal(SignalKind.CREDIT, self._class, self._reported)
