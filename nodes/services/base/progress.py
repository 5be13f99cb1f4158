"""Tells work from polling, for the orchestrator's watchdog: work brings a rank bytes that are new to it."""

from __future__ import annotations

from zlib_ng.zlib_ng import crc32

from fabriclab.core.payload import Blank, Payload
from fabriclab.model.counters import Activity

_REMEMBERED = 4096
# Nobody polls by sending this much.
_BULK_BYTES = 1024


class Progress:
    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._seen: set[tuple[int, ...]] = set()

    def was_read(self, data: Payload, *place: int) -> None:
        """`place` is any numbers that say where the data is from. The same bytes from there are no news."""
        if isinstance(data, Blank):
            # Only built-in jobs send these, and they do not poll.
            self._activity.news += 1
            return
        fingerprint = (crc32(data), *place)
        if fingerprint not in self._seen:
            if len(self._seen) == _REMEMBERED:
                self._seen.clear()
            self._seen.add(fingerprint)
            self._activity.news += 1

    def was_sent_here(self, data: Payload, *place: int) -> None:
        """Called for a message or a write that a peer has sent."""
        self._activity.exchanges += 1
        if len(data) > _BULK_BYTES:
            self._activity.news += 1
        else:
            self.was_read(data, *place)
