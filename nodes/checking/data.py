"""Seeded inputs whose right result every rank can work out alone, in linear time.

In a reduction each element draws one of 256 rows from a table, and the ranks take the row's entries in
turn, so the result is the row's own sum, least or greatest, whatever the number of ranks. The entries of a
sum are never 0, and small enough that every partial sum is exact in the dtype, so any order of additions
gives the same bits. A row has at most 128 entries, or fewer in FP8. Further ranks hold a filler that changes
nothing, and the turns shift from one element to the next, so every rank counts in every few elements.

With `is_blank`, inputs and results have only their shapes and types.
"""

from __future__ import annotations

import math
from weakref import WeakValueDictionary

import numpy as np

from fabriclab.core.rng import generator
from fabriclab.numerics.blank_array import BlankArray, blank_array
from fabriclab.numerics.dtypes import Array, Sealed, dtype_named

_ROWS = 256
_MAX_ENTRIES = 128
_LOOK_UPS_AT_ONCE = 2**14
# This is a prime, so that chunks whose numbers are a multiple of the ranks apart do not share an offset.
_MAX_OFFSETS = 65_521
# This is a prime too, so that rows do not line up with frames.
_WORDS_PER_ROW = 1021
# Every integer up to these is exact in the type.
_EXACT_UP_TO = {
    "float8_e5m2": 8,
    "float8_e4m3fn": 16,
    "bf16": 2**8,
    "fp16": 2**11,
    "fp32": 2**24,
    "fp64": 2**53,
}


class ReductionData:
    """Every rank's input to one reduction, and its result."""

    def __init__(self, *, seed: int, step: int, ranks: int, count: int, dtype: str, op: str) -> None:
        rng = generator(seed, "reduction data", step)
        self._ranks = ranks
        self._entries = min(ranks, _MAX_ENTRIES, _EXACT_UP_TO.get(dtype, _MAX_ENTRIES))
        match op:
            case "sum":
                table, results = _sum_table(rng, self._entries, dtype)
            case "avg":
                table, results = _mean_table(rng, self._entries, dtype, ranks)
            case "prod":
                table, results = _product_table(rng, self._entries, dtype)
            case "min" | "max":
                table, results = _extreme_table(rng, self._entries, op)
            case _:
                raise ValueError(f"there is no checked data for the op '{op}'")
        self._table = table.astype(dtype_named(dtype))
        self._results = results.astype(dtype_named(dtype))
        self._result: Array | None = None
        self._rows = rng.integers(_ROWS, size=count, dtype=np.uint8)

    def input_of(self, rank: int) -> Array:
        if self._ranks == self._entries:
            return _look_up(self._table[:, rank].copy(), self._rows)
        turns = (rank + np.arange(self._ranks) * self._entries) % self._ranks
        # A turn past the last entry takes the filler, which is the table's last column.
        columns = np.minimum(turns, self._entries)
        return _look_up(self._table.T.ravel(), self._rows, columns * _ROWS)

    def result(self) -> Array:
        if self._result is None:
            self._result = _look_up(self._results, self._rows)
        return self._result


class _BlankReductionData(ReductionData):
    def __init__(self, count: int, dtype: str) -> None:
        self._result = blank_array((count,), dtype_named(dtype))

    def input_of(self, rank: int) -> Array:
        return self.result()


_in_use: WeakValueDictionary[tuple[object, ...], ReductionData] = WeakValueDictionary()


def reduction_data(
    *, seed: int, step: int, ranks: int, count: int, dtype: str, op: str, is_blank: bool = False
) -> ReductionData:
    """The data follows from these arguments alone, so the ranks of one process share it."""
    if is_blank:
        return _BlankReductionData(count, dtype)
    key = (seed, step, ranks, count, dtype, op)
    data = _in_use.get(key)
    if data is None:
        data = ReductionData(seed=seed, step=step, ranks=ranks, count=count, dtype=dtype, op=op)
        _in_use[key] = data
    return data


def _look_up(table: Array, indexes: Array, shifts: Array | None = None) -> Array:
    """`table[indexes + shifts]`, where `shifts` repeat along the indexes.

    It works in batches, since numpy first widens the indexes to eight bytes each.
    """
    found = np.empty(len(indexes), table.dtype)
    batch_length = _LOOK_UPS_AT_ONCE
    if shifts is not None:
        repeats = math.ceil(min(batch_length, len(indexes) + 1) / len(shifts))
        shifts = np.tile(shifts, repeats)
        batch_length = len(shifts)
    for start in range(0, len(indexes), batch_length):
        batch = indexes[start : start + batch_length]
        if shifts is not None:
            batch = shifts[: len(batch)] + batch
        table.take(batch, out=found[start : start + batch_length], mode="clip")
    return found


def _sum_table(rng: np.random.Generator, entries: int, dtype: str) -> tuple[Array, Array]:
    """Rows of entries with the filler last, and their sums. Integers use their whole range, and wrap."""
    largest = _EXACT_UP_TO[dtype] // entries if dtype in _EXACT_UP_TO else np.iinfo(dtype).max
    table = rng.integers(1, min(largest, 2**63 - 1), size=(_ROWS, entries + 1), endpoint=True)
    table *= 2 * rng.integers(2, size=table.shape, dtype=np.int8) - 1
    table[:, -1] = 0
    return table, table.sum(axis=1)


def _mean_table(rng: np.random.Generator, entries: int, dtype: str, ranks: int) -> tuple[Array, Array]:
    if dtype in _EXACT_UP_TO:
        table, sums = _sum_table(rng, entries, dtype)
        return table, sums / ranks
    # Entries are positive, so that rounding down is rounding towards zero, and small, so that no sum wraps.
    table = rng.integers(1, min(np.iinfo(dtype).max, 2**48), size=(_ROWS, entries + 1), endpoint=True)
    table[:, -1] = 0
    return table, table.sum(axis=1) // ranks


def _product_table(rng: np.random.Generator, entries: int, dtype: str) -> tuple[Array, Array]:
    """Odd integers, which wrap but never reach 0; or signs, and so few 2s and halves that it is exact."""
    table: Array
    if dtype in _EXACT_UP_TO:
        sizes = np.ones((_ROWS, entries))
        factors = 6 if dtype.startswith("float8") else 12
        sizes[:, :factors] = rng.choice([0.5, 2], size=sizes[:, :factors].shape)
        table = rng.permuted(sizes, axis=1) * rng.choice([-1, 1], size=sizes.shape)
    else:
        table = 2 * rng.integers(1, 64, size=(_ROWS, entries)) + 1
    table = np.concatenate([table, np.ones_like(table[:, :1])], axis=1)
    return table, table.prod(axis=1)


def _extreme_table(rng: np.random.Generator, entries: int, op: str) -> tuple[Array, Array]:
    """Rows in which one entry, in a different place each time, stands out. All fit in 7 bits."""
    centres = rng.integers(32, 96, size=(_ROWS, 1))
    table = centres + rng.integers(-16, 16, size=(_ROWS, entries + 1))
    rows = np.arange(_ROWS)
    table[rows, rows % entries] = centres[:, 0] + (-32 if op == "min" else 32)
    results = table.min(axis=1) if op == "min" else table.max(axis=1)
    return table, results


class MovedData:
    """Numbered chunks for calls that only move data. Each is a different slice of one random row."""

    def __init__(
        self,
        *,
        seed: int,
        step: int,
        count: int,
        dtype: str,
        chunks: int,
        largest: int = 127,
        is_blank: bool = False,
    ) -> None:
        """A chunk has `count` elements, each from 1 to `largest`."""
        self._count = count
        self._offsets = min(chunks + 1, _MAX_OFFSETS)
        if is_blank:
            self._row = blank_array((count + self._offsets,), dtype_named(dtype))
            return
        rng = generator(seed, "moved data", step)
        row = rng.integers(1, largest, count + self._offsets, np.int8, endpoint=True)
        self._row = row.astype(dtype_named(dtype))

    def chunk(self, number: int) -> Array:
        offset = number % self._offsets
        return self._row[offset : offset + self._count]

    def chunks(self, numbers: range | Array) -> Array:
        """A new array with a row for each."""
        if isinstance(self._row, BlankArray):
            return blank_array((len(numbers), self._count), self._row.dtype)
        # numpy cannot make windows on float8_e5m2, so they are made on the bits.
        bits = self._row.view(f"u{self._row.itemsize}")
        slices = np.lib.stride_tricks.sliding_window_view(bits, self._count)
        chosen: Array = slices[np.asarray(numbers, np.int64) % self._offsets]
        return chosen.view(self._row.dtype)


def random_bytes(size: int, seed: int, *name: int | str, is_blank: bool = False) -> Array:
    """Each row is the same random words plus one of its own, which is quicker to make than random bytes."""
    if is_blank:
        return blank_array((size,), np.uint8)
    draw = generator(seed, *name).bit_generator.random_raw
    words = math.ceil(size / 8)
    row = draw(min(words, _WORDS_PER_ROW))
    rows = Sealed((math.ceil(words / _WORDS_PER_ROW), len(row)), np.uint64)
    np.add(row, draw(len(rows))[:, None], out=rows)
    return np.asarray(rows).reshape(-1).view(np.uint8)[:size]
