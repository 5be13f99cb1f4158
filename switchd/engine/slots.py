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
        self.total = self.free = total
        # In order of their turns.
        self._hungry: dict[SlotUser, None] = {}

    def update(self, user: SlotUser, released: int = 0) -> None:
        """Called whenever a user's wants have changed, or it gives slots back."""
        self.free += released
        self._note(user)
        while self.free and self._hungry:
            share = -(-self.total // len(self._hungry))
            poorest = min(self._hungry, key=lambda each: each.slots_held())
            del self._hungry[poorest]
            count = min(self.free, poorest.slots_wanted(), max(1, share - poorest.slots_held()))
            self.free -= count
            poorest.take_slots(count)
            self._note(poorest)

    def _note(self, user: SlotUser) -> None:
        if user.slots_wanted():
            self._hungry[user] = None
        else:
            self._hungry.pop(user, None)
