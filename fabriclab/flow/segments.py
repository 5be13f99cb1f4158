"""Parts of paths, which flows share.

A sprayed flow touches every spine, so listing its channels would take a million flows a hundred million
entries. But all flows between two leaves spread alike. A *segment* is therefore a set of channels, each with
the share of a flow's bytes that crosses it, and a flow is a short row of segments.
"""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Mapping

import numpy as np

from fabriclab.flow.memo import PairMemo
from fabriclab.numerics.dtypes import Array


class Crossings:
    """Some flows and the channels that they cross, with both renumbered so that unused ones cost nothing."""

    def __init__(self, rows: Array, lengths: Array, channels: Array, shares: Array, limit: int) -> None:
        """`rows` are by flow, `lengths` by segment, and the next two hold each segment's entries in turn."""
        self.rows = rows
        self.channels, self._channel_of_entry = _renumbered(channels, limit)
        self._shares = shares
        self._starts = lengths.cumsum() - lengths
        self._segment_of_entry = np.arange(len(lengths)).repeat(lengths)

    def loads(self, rates: Array | None, rows: Array | None = None) -> Array:
        """What each channel carries if each flow has this rate, or 1 for None. `rows` selects some flows."""
        rows = self.rows if rows is None else rows
        by_entry_of_rows = None if rates is None else np.concatenate([rates] * rows.shape[1])
        by_segment = np.bincount(rows.T.ravel(), by_entry_of_rows, len(self._starts))
        by_entry = by_segment[self._segment_of_entry] * self._shares
        return np.bincount(self._channel_of_entry, by_entry, len(self.channels))

    def least_on_path(self, by_channel: Array, rows: Array | None = None) -> Array:
        """For each flow, the least of these figures on any channel that it crosses."""
        return self._least(by_channel[self._channel_of_entry], self.rows if rows is None else rows)

    def sum_on_path(self, by_channel: Array) -> Array:
        """For each flow, the sum of these figures over its channels, each by the share that crosses it."""
        by_segment = np.add.reduceat(by_channel[self._channel_of_entry] * self._shares, self._starts)
        sums: Array = by_segment[self.rows].sum(axis=1)
        return sums

    def rates_alone(self, capacities: Array) -> Array:
        """The rate that each flow would have if there were no other."""
        return self._least(capacities[self._channel_of_entry] / self._shares, self.rows)

    def least_of_flows(self, by_flow: Array, rows: Array) -> Array:
        """For each channel, the least of these figures of any flow that crosses it."""
        by_segment = np.full(len(self._starts), np.inf)
        np.minimum.at(by_segment, rows.T.ravel(), np.concatenate([by_flow] * rows.shape[1]))
        by_channel = np.full(len(self.channels), np.inf)
        np.minimum.at(by_channel, self._channel_of_entry, by_segment[self._segment_of_entry])
        return by_channel

    def _least(self, by_entry: Array, rows: Array) -> Array:
        by_segment = np.minimum.reduceat(by_entry, self._starts)
        least: Array = np.minimum.reduce(by_segment[rows.T])
        return least


class Segments:
    """All the segments that a run has needed. Equal ones have one number."""

    def __init__(self, channels: int, unlimited_channel: int) -> None:
        self._channel_count = channels
        self._numbers: dict[Hashable, int] = {}
        self._starts = array("q", [0])
        self._channels = array("q")
        self._shares = array("d")
        # The shares with which single channels have been asked for, and those segments by share and channel.
        self._single_shares: list[float] = []
        self._singles = PairMemo(lambda share, channel: self.number({channel: self._single_shares[share]}))
        # It fills up the rows of flows that have fewer segments than others.
        self.padding = self.number({unlimited_channel: 1})

    def number(self, shares: Mapping[int, float]) -> int:
        key = tuple(shares.items())
        if key not in self._numbers:
            self._channels.extend(shares)
            self._shares.extend(shares.values())
            self._add(key)
        return self._numbers[key]

    def of_channels(self, channels: Array, share: float) -> Array:
        """For each channel, the segment that has only it."""
        if share not in self._single_shares:
            self._single_shares.append(share)
        return self._singles.many(self._single_shares.index(share), channels)

    def merged(self, rows: Array, weights: Array) -> int:
        """One segment for flows that move in step. Each sends its weight for each byte of the whole."""
        crossings = self.crossings(rows)
        loads = crossings.loads(weights)
        used = loads > 0
        key = (crossings.channels[used].astype(np.int64).tobytes(), loads[used].tobytes())
        if key not in self._numbers:
            self._channels.frombytes(key[0])
            self._shares.frombytes(key[1])
            self._add(key)
        return self._numbers[key]

    def _add(self, key: Hashable) -> None:
        self._numbers[key] = len(self._numbers)
        self._starts.append(len(self._channels))

    def stacked(self, parts: list[Array]) -> Array:
        """The rows of several sets of flows as one array."""
        if len(parts) == 1:
            return parts[0]
        rows = np.full((sum(map(len, parts)), max(part.shape[1] for part in parts)), self.padding, order="F")
        first = 0
        for part in parts:
            rows[first : first + len(part), : part.shape[1]] = part
            first += len(part)
        return rows

    def overlaid(self, flows: int, parts: list[tuple[Array, Array]]) -> Array:
        """Rows for this many flows. Each part has the indices of some of them, and their rows."""
        parts = [(chosen, part) for chosen, part in parts if len(chosen)]
        rows = np.full((flows, max((part.shape[1] for _, part in parts), default=1)), self.padding, order="F")
        for chosen, part in parts:
            rows[chosen, : part.shape[1]] = part
        return rows

    def side_by_side(self, flows: int, parts: list[tuple[Array, Array]]) -> Array:
        """Like `overlaid`, but a flow may be in several parts, and then crosses what all of them have."""
        blocks = [self.overlaid(flows, [part]) for part in parts] or [self.overlaid(flows, [])]
        return blocks[0] if len(blocks) == 1 else np.asfortranarray(np.hstack(blocks))

    def crossings(self, rows: Array) -> Crossings:
        used, local_rows = _renumbered(rows, len(self._numbers))
        starts = np.frombuffer(self._starts, np.int64)
        lengths = starts[used + 1] - starts[used]
        entries = np.arange(lengths.sum()) + (starts[used] - (lengths.cumsum() - lengths)).repeat(lengths)
        channels = np.frombuffer(self._channels, np.int64)[entries]
        shares = np.frombuffer(self._shares, np.float64)[entries]
        return Crossings(np.asfortranarray(local_rows), lengths, channels, shares, self._channel_count)


def _renumbered(numbers: Array, limit: int) -> tuple[Array, Array]:
    """The different numbers in order, and the place of each given one among them. All are below `limit`."""
    if numbers.size * 256 < limit:
        used, places = np.unique(numbers, return_inverse=True)
        return used, places.reshape(numbers.shape)
    # Marking them saves a sort.
    is_used = np.zeros(limit, bool)
    is_used[numbers] = True
    (used,) = is_used.nonzero()
    place_of = np.empty(limit, np.int64)
    place_of[used] = np.arange(len(used))
    return used, place_of[numbers]
