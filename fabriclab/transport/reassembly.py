"""Puts messages together from frames that come in any order, each once."""

from __future__ import annotations

from collections.abc import Hashable


class Reassembly:
    __slots__ = ("_descriptors", "_parts")

    def __init__(self) -> None:
        self._descriptors: dict[Hashable, bytes] = {}
        self._parts: dict[Hashable, dict[int, memoryview]] = {}

    def add(
        self, message: Hashable, index: int, frames: int, descriptor: bytes, part: memoryview
    ) -> tuple[bytes, list[memoryview]] | None:
        """The first frame's descriptor and all the parts, once this frame makes the message whole."""
        if frames == 1:
            return descriptor, [part]
        parts = self._parts.setdefault(message, {})
        parts[index] = part
        if not index:
            self._descriptors[message] = descriptor
        if len(parts) < frames:
            return None
        del self._parts[message]
        return self._descriptors.pop(message), [parts[i] for i in range(frames)]

    def __len__(self) -> int:
        return len(self._parts)
