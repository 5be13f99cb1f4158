"""Puts messages together from parts that come in any order, each once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from fabriclab.core.payload import Payload


class Reassembly:
    __slots__ = ("_descriptors", "_parts")

    def __init__(self) -> None:
        self._descriptors: dict[Hashable, bytes] = {}
        self._parts: defaultdict[Hashable, dict[int, Payload]] = defaultdict(dict)

    def add(
        self, message: Hashable, index: int, count: int, descriptor: bytes, part: Payload
    ) -> tuple[bytes, list[Payload]] | None:
        """The first part's descriptor and all `count` parts, once this one makes the message whole."""
        if count == 1:
            return descriptor, [part]
        parts = self._parts[message]
        parts[index] = part
        if index == 0:
            self._descriptors[message] = descriptor
        if len(parts) < count:
            return None
        del self._parts[message]
        return self._descriptors.pop(message), [parts[place] for place in range(count)]

    def __len__(self) -> int:
        """How many messages are incomplete."""
        return len(self._parts)
