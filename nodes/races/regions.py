"""The bytes that an access touches, by their addresses in this process."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fabriclab.numerics.dtypes import Array

_RANGES_SHOWN = 3


class Region(NamedTuple):
    """All bytes from `low` up to `high`, or else runs of `run` bytes between the two."""

    low: int
    high: int
    run: int = 0
    # The count and stride of each axis along which the runs repeat. So a column takes no more than a row.
    axes: tuple[tuple[int, int], ...] = ()
    # For runs that follow no pattern: their addresses, as ascending 64-bit integers.
    scattered: bytes = b""

    def starts(self) -> Array:
        """The address of each run, in ascending order."""
        if self.scattered:
            return np.frombuffer(self.scattered, np.int64)
        starts = np.array([self.low], np.int64)
        for count, stride in self.axes:
            starts = np.add.outer(np.arange(count) * stride, starts).reshape(-1)
        return np.sort(starts)

    @property
    def run_bytes(self) -> int:
        return self.run or self.high - self.low


def owner_of(array: Any) -> Any:
    """The object that owns the memory of an array or a memoryview, which all its views have in common."""
    while True:
        if isinstance(array, memoryview):
            base = array.obj
        elif isinstance(array, np.ndarray) or type(array).__name__ == "DummyArray":
            # The latter is what numpy's `as_strided` puts between a view and its array.
            base = array.base
        else:
            return array
        if base is None:
            return array
        array = base


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def region_of(array: Array) -> Region:
    """The array must have elements."""
    low = address_of(array)
    if array.flags.c_contiguous:
        return Region(low, low + array.nbytes)
    axes = []
    for count, stride in zip(array.shape, array.strides, strict=True):
        low += min(0, (count - 1) * stride)
        if count > 1 and stride:
            axes.append((count, abs(stride)))
    axes.sort(key=lambda axis: axis[1])
    run = array.itemsize
    while axes and axes[0][1] <= run:
        count, stride = axes.pop(0)
        run += (count - 1) * stride
    high = low + run + sum((count - 1) * stride for count, stride in axes)
    return Region(low, high, run, tuple(axes)) if axes else Region(low, high)


def selected(array: Array, select: Callable[[Array], Any]) -> Region | None:
    """The elements that `select` picks from an array of this shape, as a fancy index does. None for none."""
    addresses: Any = address_of(array)
    if not array.ndim:
        addresses = select(np.array(addresses))
    # The selection is made once for each axis, on a grid that takes no memory for the other axes.
    for axis, (count, stride) in enumerate(zip(array.shape, array.strides, strict=True)):
        offsets = (np.arange(count) * stride).reshape([-1] + [1] * (array.ndim - axis - 1))
        addresses = addresses + select(np.broadcast_to(offsets, array.shape))
    starts = np.unique(np.asarray(addresses, np.int64))
    if not starts.size:
        return None
    low = int(starts[0])
    high = int(starts[-1]) + array.itemsize
    if high - low == starts.size * array.itemsize:
        return Region(low, high)
    return Region(low, high, array.itemsize, scattered=starts.tobytes())


def overlap(first: Region, second: Region) -> bool:
    if first.low >= second.high or second.low >= first.high:
        return False
    if not first.run and not second.run:
        return True
    if first.scattered or second.scattered:
        return bool(_shared(first, second)[0].size)
    return bool(np.shares_memory(_outline(first), _outline(second)))


def _outline(region: Region) -> Array:
    """An array with the region's layout, for numpy's exact test. The memory may be gone: never read it."""
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (region.low, True),
        "shape": (*(count for count, _ in region.axes), region.run_bytes),
        "strides": (*(stride for _, stride in region.axes), 1),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _shared(first: Region, second: Region) -> tuple[Array, Array]:
    """Where each stretch that both have starts and ends."""
    short, long = sorted((first, second), key=lambda region: region.run_bytes)
    starts = short.starts()
    others = long.starts()
    lows = []
    highs = []
    # A run meets at most two that are no shorter: the last to start before it, and the next.
    after = np.searchsorted(others, starts, side="right")
    for nearest in (after - 1, after):
        other = others[nearest.clip(0, len(others) - 1)]
        lows.append(np.maximum(starts, other))
        highs.append(np.minimum(starts + short.run_bytes, other + long.run_bytes))
    low = np.concatenate(lows)
    high = np.concatenate(highs)
    is_shared = low < high
    order = np.argsort(low[is_shared])
    return low[is_shared][order], high[is_shared][order]


def name_elements(first: Region, second: Region, *, address: int, itemsize: int) -> str:
    """What both touch of the array at `address`, as in "elements 0 to 31, 40"."""
    low, high = _shared(first, second)
    if not low.size:
        return "no element"
    firsts = (low - address) // itemsize
    lasts = np.maximum.accumulate((high - 1 - address) // itemsize)
    gaps = np.flatnonzero(firsts[1:] > lasts[:-1] + 1)
    firsts = firsts[np.r_[0, gaps + 1]]
    lasts = lasts[np.r_[gaps, -1]]
    shown = zip(firsts[:_RANGES_SHOWN], lasts[:_RANGES_SHOWN], strict=True)
    text = ", ".join(str(start) if start == end else f"{start} to {end}" for start, end in shown)
    if len(firsts) > _RANGES_SHOWN:
        text += f" and others up to {lasts[-1]}"
    return f"element {text}" if firsts[0] == lasts[-1] else f"elements {text}"
