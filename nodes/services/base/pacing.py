"""Keeps an xPU from handing its NIC more than so much of a very long transfer at a time.

A host link is often faster than the way beyond it. Without a limit, a NIC or a relay would end up holding a
queue entry for every burst of a terabyte. The limit is far above any transport window, so it never leaves a
cable idle, and shorter transfers do not meet it.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from fabriclab.model.settings import TransportSettings

# Of the host link's bursts, which are 64 KiB each unless cables move larger ones.
LEAST_LIMIT = 1024
_WINDOWS_IN_THE_LIMIT = 4
_LOTS_IN_THE_LIMIT = 4

# Hears True once all has been delivered, or False if it never will be.
OnSettled = Callable[[bool], None]
# Sends the bursts that start at these offsets.
SendLot = Callable[[range, OnSettled | None], None]


def limit_for(transport: TransportSettings, burst_bytes: int) -> int:
    """The bursts that may be on their way to one peer."""
    in_windows = transport.window * transport.connections * transport.mtu // burst_bytes
    return max(LEAST_LIMIT, _WINDOWS_IN_THE_LIMIT * in_windows)


@dataclass(slots=True, eq=False)
class _Transfer:
    unsent: range
    send_lot: SendLot
    on_settled: OnSettled | None
    undelivered: int


@dataclass(slots=True)
class _Line:
    """The transfers of one queue of the host link, from its first long one until it is empty."""

    limit: int
    under_way: int = 0
    # Those with bursts left to send, and those with none that have yet to be delivered.
    waiting: deque[_Transfer] = field(default_factory=deque)
    sent: list[_Transfer] = field(default_factory=list)


class Pacer:
    def __init__(self) -> None:
        self._lines: dict[Hashable, _Line] = {}

    def send(
        self, queue: Hashable, offsets: range, send_lot: SendLot, on_settled: OnSettled | None, limit: int
    ) -> None:
        """The transfers of one `queue` keep their order, so a short one waits behind a long one."""
        line = self._lines.get(queue)
        if line is None:
            if len(offsets) <= limit:
                send_lot(offsets, on_settled)
                return
            line = _Line(limit)
            self._lines[queue] = line
        line.waiting.append(_Transfer(offsets, send_lot, on_settled, undelivered=len(offsets)))
        self._release(queue, line)

    def _release(self, queue: Hashable, line: _Line) -> None:
        while line.waiting and line.under_way < line.limit:
            transfer = line.waiting[0]
            lot = transfer.unsent[: line.limit // _LOTS_IN_THE_LIMIT]
            transfer.unsent = transfer.unsent[len(lot) :]
            if not transfer.unsent:
                line.sent.append(line.waiting.popleft())
            line.under_way += len(lot)
            transfer.send_lot(lot, partial(self._on_lot_settled, queue, line, transfer, len(lot)))

    def _on_lot_settled(
        self, queue: Hashable, line: _Line, transfer: _Transfer, bursts: int, is_delivered: bool
    ) -> None:
        if self._lines.get(queue) is not line:
            return
        if not is_delivered:
            self._fail(queue)
            return
        line.under_way -= bursts
        transfer.undelivered -= bursts
        self._release(queue, line)
        if not line.under_way:
            del self._lines[queue]
        if not transfer.undelivered:
            line.sent.remove(transfer)
            if transfer.on_settled:
                transfer.on_settled(True)

    def _fail(self, queue: Hashable) -> None:
        line = self._lines.pop(queue)
        for transfer in itertools.chain(line.sent, line.waiting):
            if transfer.on_settled:
                transfer.on_settled(False)
