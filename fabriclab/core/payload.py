"""What a message carries: bytes, or at `--fidelity timing` only their length."""

from __future__ import annotations

import msgspec


class Blank(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """A payload with a length and no bytes. It is measured and sliced as a `memoryview` is."""

    length: int
    # The few bytes in it that steer what follows, such as the experts that MoE tokens chose. They add nothing
    # to its length, and travel with its first byte.
    labels: bytes = b""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Blank:
        start, stop, _ = span.indices(self.length)
        if stop <= start:
            return Blank(0)
        return Blank(stop - start, b"" if start else self.labels)


Payload = memoryview | Blank


def write_parts(memory: Payload | None, at: int, parts: list[Payload]) -> int:
    """Writes the parts one after the other from `at` on, or nowhere. Returns where they end."""
    if isinstance(memory, memoryview):
        for part in parts:
            assert isinstance(part, memoryview), "a payload without bytes cannot fill real memory"
            end = at + len(part)
            if end > at:
                memory[at:end] = part
            at = end
        return at
    if memory is not None and not at and isinstance(parts[0], Blank):
        memory.labels = parts[0].labels
    return at + sum(map(len, parts))


def joined(parts: list[Payload]) -> Payload:
    """The parts as one payload. A single part is not copied."""
    if len(parts) == 1:
        return parts[0]
    if blanks := [part for part in parts if isinstance(part, Blank)]:
        return Blank(sum(map(len, parts)), b"".join(blank.labels for blank in blanks))
    return memoryview(b"".join(map(real_bytes, parts)))


def real_bytes(payload: Payload) -> memoryview:
    """For what has bytes at every fidelity, such as a SACK bitmap or an atomic's operand."""
    assert isinstance(payload, memoryview), "this payload has only a length"
    return payload
