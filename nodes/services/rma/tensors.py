"""Several flat tensors as one payload, plain or compressed."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fabriclab.model.frames import joined
from fabriclab.numerics import fp8
from fabriclab.numerics.dtypes import Array, DType, snapshot


def pack(tensors: Iterable[Array], compressed: bool) -> memoryview:
    """A copy, which nothing writes to afterwards."""
    return joined([snapshot(fp8.compress(each.reshape(1, -1)) if compressed else each) for each in tensors])


def unpack(payload: memoryview, counts: Iterable[int], dtype: DType, compressed: bool) -> list[Array]:
    tensors = []
    at = 0
    for count in counts:
        size = fp8.packed_size(count) if compressed else count * dtype.itemsize
        raw = np.frombuffer(payload[at : at + size], np.uint8 if compressed else dtype)
        tensors.append(fp8.expand(raw[None], count, dtype)[0] if compressed else raw)
        at += size
    return tensors
