"""RCCC, Ultra Ethernet's receiver-based control: a receiver hands its link to senders in turn, as credit.

A sender says in each frame how much credit it wants, and the receiver answers with how much it has granted.
So that a short message need not wait for a grant, a sender that was idle has one cwnd of speculative credit.
All counts are running totals of bytes on the wire, so any message makes good those that were lost.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fabriclab.core.units import wire_time
from fabriclab.model.device import NetworkContext
from fabriclab.transport.congestion.built_in import BuiltInController, Traits, register

_FRAMES_PER_GRANT = 4
_PERCENT_OF_THE_LINK = 99
# Stands in for a cwnd without limit.
_MOST_SPECULATIVE_BYTES = 2**40


@register
class Rccc(BuiltInController):
    """The sender only keeps to its first cwnd, since the receiver does the steering."""

    name = "rccc"
    fallback_rank = 4
    traits = Traits(needs_credit=True)


class SenderCredit:
    """The sender's half."""

    __slots__ = ("_asked", "_backlog", "_granted", "_is_speculating", "_speculative", "_spent")

    def __init__(self) -> None:
        # What waits to be sent, or sent again. It is the only count here that is not a total.
        self._backlog = 0
        self._spent = 0
        self._asked = 0
        self._granted = 0
        self._speculative = 0
        self._is_speculating = False

    @property
    def _wanted(self) -> int:
        return max(0, self._spent + self._backlog - self._speculative)

    @property
    def is_short(self) -> bool:
        """Whether the backlog needs more credit than has been granted."""
        return self._wanted > self._granted

    @property
    def is_spent(self) -> bool:
        return self._spent >= self._granted + self._speculative

    def must_ask(self) -> bool:
        """Whether the sender is out of credit, with none on its way."""
        return self.is_short and self._asked <= self._granted and self.is_spent

    def ask(self) -> int:
        """The credit to ask for in a frame that is about to leave."""
        self._asked = self._wanted
        return self._asked

    def on_queued(self, size: int, *, in_flight: int, cwnd: float) -> None:
        if not (self._backlog or in_flight):
            self._speculative = self._spent - self._granted + int(min(cwnd, _MOST_SPECULATIVE_BYTES))
            self._is_speculating = True
        self._backlog += size

    def on_sent(self, size: int) -> None:
        self._backlog -= size
        self._spent += size

    def on_granted(self, granted: int) -> None:
        if granted > self._granted:
            self._stop_speculating()
            self._granted = granted

    def on_loss(self, size: int) -> None:
        self._stop_speculating()
        self._backlog += size

    def on_resend_cancelled(self, size: int) -> None:
        self._backlog -= size

    def _stop_speculating(self) -> None:
        """After a grant or a loss, the speculative credit that has not been spent is forfeit."""
        if self._is_speculating:
            self._is_speculating = False
            self._speculative = min(self._speculative, self._spent - self._granted)


@dataclass(slots=True, eq=False)
class CreditAccount:
    """What a receiver knows of one sender's credit."""

    tell_sender: Callable[[], None]
    wanted: int = 0
    granted: int = 0


class CreditGranter:
    """The receiver's half: it serves the accounts round-robin, paced just below its link's rate."""

    def __init__(self, context: NetworkContext, rate: int) -> None:
        self._clock = context.queue
        self._grant_size = _FRAMES_PER_GRANT * context.network.transport.full_frame
        self._rate = rate * _PERCENT_OF_THE_LINK // 100
        # An ordered set of the accounts that want more.
        self._waiting: dict[CreditAccount, None] = {}
        self._next_grant_at = 0
        self._timer = context.timer(self._grant)

    def ask(self, account: CreditAccount, wanted: int) -> None:
        if wanted > account.wanted:
            account.wanted = wanted
            self._waiting.setdefault(account)
            self._timer.set(max(self._next_grant_at, self._clock.now))

    def _grant(self) -> None:
        account = next(iter(self._waiting))
        del self._waiting[account]
        size = min(self._grant_size, account.wanted - account.granted)
        account.granted += size
        account.tell_sender()
        self._next_grant_at = self._clock.now + wire_time(size, self._rate)
        if account.granted < account.wanted:
            self._waiting[account] = None
        if self._waiting:
            self._timer.set(self._next_grant_at)
