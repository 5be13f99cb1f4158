"""Makes each peer's posted accesses act in the order they were made, however they arrive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

Action = Callable[[], None]


class Sequencer:
    def __init__(self) -> None:
        self._done: Counter[int] = Counter()
        self._held: dict[tuple[int, int], Action] = {}
        self._followers: dict[tuple[int, int], list[Action]] = {}

    def has_done(self, peer: int, count: int) -> bool:
        return self._done[peer] >= count

    def in_turn(self, peer: int, number: int, action: Action) -> None:
        self._held[peer, number] = action
        while due := self._held.pop((peer, self._done[peer]), None):
            due()
            self._done[peer] += 1
            for follower in self._followers.pop((peer, self._done[peer]), ()):
                follower()

    def after(self, peer: int, count: int, action: Action) -> None:
        """For an access that is not posted, but must not pass the first `count` that are."""
        if self.has_done(peer, count):
            action()
        else:
            self._followers.setdefault((peer, count), []).append(action)
