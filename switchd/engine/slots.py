"""The engine's slots, shared equally among those that want them.

A slot is only asked for once it is sure to fill: its operands are ready on the nodes, or wait only for
slots further down the tree. So sharing cannot deadlock, even with a single slot.
"""

from __future__ import annotations

from typing import Protocol


class SlotUser(Protocol):
    def slots_held(self) -> int: ...

    def slots_wanted(self) -> int: ...

    def take_slots(self, count: int) -> None: ...


class Slots:
    def __init__(self, total: int) -> None:
        self.total = total
        self.free = total
        # An ordered set of the users that want slots. Of those that hold the fewest, the first is served.
        self._waiting: dict[SlotUser, None] = {}

    def update(self, user: SlotUser, released: int = 0) -> None:
        """Called whenever a user's wants have changed, or it gives slots back."""
        self.free += released
        self._note_wants(user)
        while self.free and self._waiting:
            fair_share = -(-self.total // len(self._waiting))
            poorest = min(self._waiting, key=lambda waiting: waiting.slots_held())
            del self._waiting[poorest]
            count = min(self.free, poorest.slots_wanted(), max(1, fair_share - poorest.slots_held()))
            self.free -= count
            poorest.take_slots(count)
            self._note_wants(poorest)

    def _note_wants(self, user: SlotUser) -> None:
        if user.slots_wanted():
            self._waiting[user] = None
        else:
            self._waiting.pop(user, None)
