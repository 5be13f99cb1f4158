"""Wrong additions, for the fault `miscompute` on an xPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

import numpy as np

from fabriclab.numerics.dtypes import Array


class _Adder(threading.local):
    """That of the xPU whose rank this thread is running, while a fault waits for its next addition."""

    gets_it_wrong: Callable[[], bool] | None = None


_adder = _Adder()


@contextlib.contextmanager
def faulty_adder(gets_it_wrong: Callable[[], bool]) -> Iterator[None]:
    """Inside, `gets_it_wrong` is asked at each reduction of two or more arrays."""
    _adder.gets_it_wrong = gets_it_wrong
    try:
        yield
    finally:
        _adder.gets_it_wrong = None


def perhaps_spoiled(op: str, result: Array, operands: int) -> Array:
    """The result, with its first element wrong if the adder is faulty.

    A flipped low bit would often be rounded away, or lose to another operand of a minimum or a maximum. So
    the wrong value is far off, as when an exponent's bit flips, and on the side that the reduction keeps.
    """
    if _adder.gets_it_wrong is None or operands < 2 or not result.size or not _adder.gets_it_wrong():
        return result
    wrong = np.array(result)
    flat = wrong.reshape(-1)
    with np.errstate(all="ignore"):
        flat[:1] = _far_from(op, flat[:1])
    return wrong


def _far_from(op: str, value: Array) -> Array:
    if value.dtype.kind in "iu":
        limits = np.iinfo(value.dtype)
        if op in ("min", "max"):
            extreme = limits.min if op == "min" else limits.max
            return np.where(value == extreme, ~value, extreme)
        # A product loses its high bits, and so does a mean as it goes back to its narrow type.
        return np.asarray(value + value.dtype.type(30_001 if value.dtype.itemsize == 8 else 125))
    distance = 4 * np.abs(value.astype(np.float64)) + 64
    return np.asarray(-distance if op == "min" else distance)
