"""Several flat tensors as one payload, plain or compressed."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fabriclab.core.payload import Payload, joined
from fabriclab.numerics import fp8
from fabriclab.numerics.dtypes import Array, DType, elements_of, snapshot


def pack(tensors: Iterable[Array], compressed: bool) -> Payload:
    """A copy, which nothing writes to afterwards."""
    if compressed:
        tensors = (fp8.compress(tensor.reshape(1, -1)) for tensor in tensors)
    return joined([snapshot(tensor) for tensor in tensors])


def unpack(payload: Payload, counts: Iterable[int], dtype: DType, compressed: bool) -> list[Array]:
    tensors = []
    at = 0
    for count in counts:
        if compressed:
            size = fp8.packed_size(count)
            packed = elements_of(payload[at : at + size], np.uint8)
            tensors.append(fp8.expand(packed[None], count, dtype)[0])
        else:
            size = count * dtype.itemsize
            tensors.append(elements_of(payload[at : at + size], dtype))
        at += size
    return tensors
