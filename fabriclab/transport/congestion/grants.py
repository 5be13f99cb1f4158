"""The receiver's half of Ultra Ethernet's RCCC: it hands its own link out to senders, in turn, as credit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fabriclab.core.units import wire_time
from fabriclab.model.device import Context

_FRAMES_PER_GRANT = 4
_PERCENT_OF_THE_LINK = 99


@dataclass(slots=True, eq=False)
class Account:
    """Totals, so that any message makes good those that were lost."""

    tell: Callable[[], None]
    wanted: int = 0
    granted: int = 0


class Grants:
    def __init__(self, context: Context, rate: int) -> None:
        settings = context.fabric.transport
        self._clock = context.queue
        self._lot = _FRAMES_PER_GRANT * settings.full_frame
        self._rate = rate * _PERCENT_OF_THE_LINK // 100
        self._waiting: dict[Account, None] = {}
        self._free_at = 0
        self._timer = context.timer(self._grant)

    def ask(self, account: Account, wanted: int) -> None:
        if wanted > account.wanted:
            account.wanted = wanted
            self._waiting.setdefault(account)
            self._timer.set(max(self._free_at, self._clock.now))

    def _grant(self) -> None:
        account = next(iter(self._waiting))
        del self._waiting[account]
        size = min(self._lot, account.wanted - account.granted)
        account.granted += size
        account.tell()
        self._free_at = self._clock.now + wire_time(size, self._rate)
        if account.granted < account.wanted:
            self._waiting[account] = None
        if self._waiting:
            self._timer.set(self._free_at)
