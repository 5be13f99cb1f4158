"""RCCC, Ultra Ethernet's receiver-based control: a receiver hands its link to senders in turn, as credit.

A sender says in each frame how much credit it wants, and the receiver answers with how much it has granted.
`transport.throttle` holds the sender to that credit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fabriclab.core.units import wire_time
from fabriclab.model.device import Context
from fabriclab.transport.congestion.built_in import BuiltInController, Traits, register

_FRAMES_PER_GRANT = 4
_PERCENT_OF_THE_LINK = 99


@register
class Rccc(BuiltInController):
    """The sender only keeps to its first cwnd, since the receiver does the steering."""

    name = "rccc"
    fallback_rank = 4
    traits = Traits(needs_credit=True)


@dataclass(slots=True, eq=False)
class CreditAccount:
    """One sender's credit, in bytes. These are totals, so any message makes good those that were lost."""

    tell_sender: Callable[[], None]
    wanted: int = 0
    granted: int = 0


class CreditGranter:
    """The receiver's half: it serves the accounts round-robin, paced just below its link's rate."""

    def __init__(self, context: Context, rate: int) -> None:
        self._clock = context.queue
        self._grant_size = _FRAMES_PER_GRANT * context.fabric.transport.full_frame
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
