"""How many frames move as one event, for each kind of traffic on one network."""

from __future__ import annotations

import msgspec

# Under `transport.burst=auto`, a switch reduction is cut into at least this many chunks on each tree, and a
# multicast into this many bursts.
_LEAST_CHUNKS = 128
_LEAST_COPIES = 32
# One of many segments in a pipeline may be cut this much more coarsely, since the others overlap with it.
SEGMENT_COARSENESS = 32


class BurstSizes(msgspec.Struct, frozen=True, kw_only=True):
    """The sizes are in frames. As it stands, every frame is an event of its own."""

    # From one NIC to another, and to or from an engine.
    largest: int = 1
    largest_chunk: int = 1
    # The slots that a chunk stands for at most. A larger chunk stands for slots that are used again.
    slots_per_chunk: int = 1
    # 0 if bursts always have the largest size. Otherwise a message is cut into at least this many.
    least_per_message: int = 0
    # Whether a connection goes frame by frame while it meets a queue.
    is_governed: bool = False
    # Whether they have grown beyond what a full run takes, with the buffers that must hold them.
    are_large: bool = False

    @property
    def largest_of_all(self) -> int:
        return max(self.largest, self.largest_chunk)

    def of_message(self, frames: int) -> int:
        if not self.least_per_message:
            return self.largest
        return _part_of(frames, self.least_per_message, self.largest)

    def of_reduction(self, frames: int) -> int:
        """Engines wait for whole chunks, so these are finer than a message's bursts."""
        if not self.least_per_message:
            return self.largest_chunk
        return _part_of(frames, _LEAST_CHUNKS, self.largest_chunk)

    def of_multicast(self, frames: int) -> int:
        return _part_of(frames, _LEAST_COPIES, self.largest_chunk) if self.are_large else 1


def _part_of(frames: int, parts: int, most: int) -> int:
    """It is rounded down to a power of two, so that the host link's bursts hold whole parts."""
    part = max(1, min(most, frames // parts))
    return 1 << (part.bit_length() - 1)
