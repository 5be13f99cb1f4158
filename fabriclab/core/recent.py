"""A set that forgets its oldest keys."""

from __future__ import annotations

_REMEMBERED = 4096


class RecentKeys:
    """Remembers things that are over, but whose last messages may still be on their way."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, key: int) -> None:
        if len(self._newer) == _REMEMBERED:
            self._older = self._newer
            self._newer = set()
        self._newer.add(key)

    def __contains__(self, key: int) -> bool:
        return key in self._newer or key in self._older
