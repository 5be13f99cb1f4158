"""Seeded inputs whose right result every rank can work out alone, in linear time.

In a reduction each element draws one of 256 rows from a table, and the ranks take the row's entries in
turn, so the result is the row's own sum, least or greatest, whatever the number of ranks. The entries of a
sum are never 0, and small enough that every partial sum is exact in the dtype, so any order of additions
gives the same bits. A row has at most 128 entries, or fewer in FP8. Further ranks hold a filler that changes
nothing, and the turns shift from one element to the next, so every rank counts in every few elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fabriclab.core.errors import WrongResult
from fabriclab.core.rng import generator
from fabriclab.numerics.dtypes import Array, dtype_named

_ROWS = 256
_MAX_ENTRIES = 128
_PART = 2**14
# A prime, so that pieces a whole number of ranks apart do not share one.
_MAX_STRETCHES = 65_521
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
    def __init__(self, seed: int, step: int, ranks: int, count: int, dtype: str, op: str) -> None:
        rng = generator(seed, "reduction data", step)
        self._ranks = ranks
        self._entries = entries = min(ranks, _MAX_ENTRIES, _EXACT_UP_TO.get(dtype, _MAX_ENTRIES))
        if op == "sum":
            table, results = _sum_table(rng, entries, dtype)
        elif op == "avg":
            table, results = _mean_table(rng, entries, dtype, ranks)
        elif op == "prod":
            table, results = _product_table(rng, entries, dtype)
        else:
            table, results = _extreme_table(rng, entries, op)
        self._table = table.astype(dtype_named(dtype))
        self._results = results.astype(dtype_named(dtype))
        self._result: Array | None = None
        self._rows = rng.integers(_ROWS, size=count, dtype=np.uint8)

    def input_of(self, rank: int) -> Array:
        if self._ranks == self._entries:
            return _look_up(self._table[:, rank].copy(), self._rows)
        turns = (rank + np.arange(self._ranks) * self._entries) % self._ranks
        return _look_up(self._table.T.ravel(), self._rows, np.minimum(turns, self._entries) * _ROWS)

    def result(self) -> Array:
        if self._result is None:
            self._result = _look_up(self._results, self._rows)
        return self._result


_in_use: WeakValueDictionary[tuple[object, ...], ReductionData] = WeakValueDictionary()


def reduction_data(*terms: Any) -> ReductionData:
    """It follows from its terms alone, so the ranks of one process can share it."""
    return _in_use.get(terms) or _in_use.setdefault(terms, ReductionData(*terms))


def _look_up(table: Array, places: Array, shifts: Array | None = None) -> Array:
    """`shifts` repeat along the places. In parts, since numpy first widens those to eight bytes each."""
    found = np.empty(len(places), table.dtype)
    step = _PART
    if shifts is not None:
        shifts = np.tile(shifts, -(-min(_PART, len(places) + 1) // len(shifts)))
        step = len(shifts)
    for at in range(0, len(places), step):
        part = places[at : at + step]
        table.take(
            part if shifts is None else shifts[: len(part)] + part, out=found[at : at + step], mode="clip"
        )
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
    # Positive, so that rounding down is rounding towards zero; small, so that no sum wraps.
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
    return table, table.min(axis=1) if op == "min" else table.max(axis=1)


class MovedData:
    """Numbered pieces for the collectives that only move data: each a different stretch of one random row."""

    def __init__(self, seed: int, step: int, count: int, dtype: str, pieces: int, largest: int = 127) -> None:
        self._count = count
        self._starts = min(pieces + 1, _MAX_STRETCHES)
        row = generator(seed, "moved data", step).integers(
            1, largest, count + self._starts, np.int8, endpoint=True
        )
        self._row = row.astype(dtype_named(dtype))

    def piece(self, number: int) -> Array:
        return self._row[number % self._starts :][: self._count]

    def pieces(self, numbers: range | Array) -> Array:
        # numpy cannot make windows on float8_e5m2, so they are made on the bits.
        bits = self._row.view(f"u{self._row.itemsize}")
        stretches = np.lib.stride_tricks.sliding_window_view(bits, self._count)
        chosen: Array = stretches[np.asarray(numbers, np.int64) % self._starts]
        return chosen.view(self._row.dtype)


def differences(got: object, expected: Array | None) -> tuple[int, str]:
    """How many elements are wrong, and how. Compares bits, so -0.0 does not pass for 0."""
    if expected is None:
        return (0, "") if got is None else (1, "is not None, though this rank gets nothing")
    if not isinstance(got, np.ndarray) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        kind = f"{got.dtype}{got.shape}" if isinstance(got, np.ndarray) else type(got).__name__
        return expected.size or 1, f"is {kind}, but should be {expected.dtype}{expected.shape}"
    got = got.reshape(-1)
    expected = expected.reshape(-1)
    bits = f"u{got.itemsize}"
    wrong = np.flatnonzero(got.view(bits) != expected.view(bits))
    if not wrong.size:
        return 0, ""
    first = f"element {wrong[0]} is {got[wrong[0]]}, but should be {expected[wrong[0]]}"
    return wrong.size, f"is wrong in {wrong.size} of {got.size} elements: {first}"


def tidied(got: object, tidy: Callable[[Any], Any]) -> object:
    """None if a user's algorithm returned something of another form altogether."""
    try:
        return tidy(got)
    except (TypeError, ValueError, AttributeError):
        return None


def require_equal(got: object, expected: Array, whose: str, tidy: Callable[[Any], Any] | None = None) -> None:
    wrong, problem = differences(tidied(got, tidy) if tidy else got, expected)
    if wrong:
        raise WrongResult(f"{whose} {problem}")
