"""What operators have drained. The managers move the traffic, in `manager.draining`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.drained_parts import DrainedPart, parts_of, why_not_drain
from fabriclab.orchestrator.topology.faults.running_fabric import Action


@dataclass
class _Drain:
    # The faults that keep the part drained, by their numbers.
    holders: set[int] = field(default_factory=set)
    is_empty: bool = False


class DrainStates:
    # Called whenever a part has been drained or put back.
    on_change: Callable[[], None]

    def __init__(self, wiring: Wiring, reach_without: Callable[[Collection[int]], Reach]) -> None:
        """`reach_without` says who reaches whom if these channels are out, besides all that has failed."""
        self._wiring = wiring
        self.reach_without = reach_without
        self._drains: dict[DrainedPart, _Drain] = {}
        # Each action with its fault, and the parts that must be empty first.
        self._waiting: list[tuple[int, list[DrainedPart], Action]] = []

    @property
    def parts(self) -> list[DrainedPart]:
        return list(self._drains)

    def is_empty(self, part: DrainedPart) -> bool:
        # A cluster asks from another thread, so the drain is looked up in one step.
        drain = self._drains.get(part)
        return drain is not None and drain.is_empty

    def is_awaited_by(self, fault: int) -> bool:
        """Whether this fault has a `when_empty` that may still be called."""
        return any(holder == fault for holder, _, _ in self._waiting)

    def why_not(self, channels: Iterable[int], devices: Iterable[int]) -> str | None:
        parts = parts_of(self._wiring, channels, devices)
        return why_not_drain(self._wiring, parts, self.parts, self.reach_without)

    def drain(
        self, channels: Iterable[int], devices: Iterable[int], fault: int, when_empty: Action | None
    ) -> None:
        parts = parts_of(self._wiring, channels, devices)
        for part in parts:
            self._drains.setdefault(part, _Drain()).holders.add(fault)
        if when_empty:
            self._waiting.append((fault, parts, when_empty))
        self.on_change()

    def undrain(self, channels: Iterable[int], devices: Iterable[int], fault: int | None) -> None:
        """With no fault, it puts the parts back whoever has drained them."""
        parts = set(parts_of(self._wiring, channels, devices)) & self._drains.keys()
        for part in parts:
            holders = self._drains[part].holders
            holders.difference_update(list(holders) if fault is None else [fault])
            if not holders:
                del self._drains[part]
        self._waiting = [
            (holder, awaited, action)
            for holder, awaited, action in self._waiting
            if parts.isdisjoint(awaited) or fault not in (None, holder)
        ]
        if parts:
            self.on_change()

    def note(self, part: DrainedPart, *, is_empty: bool) -> None:
        self._drains[part].is_empty = is_empty

    def take_due_actions(self) -> list[Action]:
        """Those that waited for parts which are all empty now."""
        due = [each for each in self._waiting if all(map(self.is_empty, each[1]))]
        self._waiting = [each for each in self._waiting if each not in due]
        return [action for _, _, action in due]
