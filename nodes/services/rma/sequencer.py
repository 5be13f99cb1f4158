"""Makes each peer's posted accesses act in the order they were made, however they arrive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

Action = Callable[[], None]


class Sequencer:
    def __init__(self) -> None:
        # By peer: how many of its posted accesses have acted.
        self._done: Counter[int] = Counter()
        # By peer and turn: the posted accesses that came early.
        self._held: dict[tuple[int, int], Action] = {}
        # By peer and count: the other accesses, which wait until that many have acted.
        self._followers: dict[tuple[int, int], list[Action]] = {}

    def has_done(self, peer: int, count: int) -> bool:
        return self._done[peer] >= count

    def in_turn(self, peer: int, turn: int, action: Action) -> None:
        """Runs a posted access, once all those before it have acted."""
        self._held[peer, turn] = action
        while due := self._held.pop((peer, self._done[peer]), None):
            due()
            self._done[peer] += 1
            for follower in self._followers.pop((peer, self._done[peer]), ()):
                follower()

    def after(self, peer: int, count: int, action: Action) -> None:
        """Runs an access that is not posted, once the peer's first `count` posted ones have acted."""
        if self.has_done(peer, count):
            action()
        else:
            self._followers.setdefault((peer, count), []).append(action)
