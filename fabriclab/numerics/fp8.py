"""Block-scaled FP8: each 128 values become 128 bytes of E4M3 and one fp32 scale.

A value x in a block whose largest magnitude is m comes back within max(|x| / 16, m / 458752), before it
is rounded to its own dtype: E4M3 has three bits of mantissa, and steps of 2**-9 below its normal range.
A scale is a normal fp32, so m counts as at least 448 * 2**-126.
"""

from __future__ import annotations

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.numerics.dtypes import FLOATS, Array, DType, dtype_named, name_of

_BLOCK = 128
_SCALE_BYTES = 4
_E4M3_MAX = 448


def wants_fp8(compress: str | None, dtype: DType) -> bool:
    if compress is None:
        return False
    if str(compress).lower() != "fp8":
        raise ConfigError(f"'{compress}' is not a compression; use 'fp8' or None")
    if name_of(dtype) not in FLOATS:
        raise ConfigError(f"fp8 compresses {', '.join(FLOATS)}, not {name_of(dtype)}")
    return True


def packed_size(count: int) -> int:
    blocks = -(-count // _BLOCK)
    return count + _SCALE_BYTES * blocks


def compress(rows: Array) -> Array:
    """From (n, count) floats to (n, packed_size(count)) bytes. No block spans two rows."""
    n, count = rows.shape
    blocks = -(-count // _BLOCK)
    padded = np.zeros((n, blocks * _BLOCK), np.float32)
    with np.errstate(over="ignore"):
        padded[:, :count] = rows
    if not np.isfinite(padded).all():
        raise ConfigError("fp8 cannot hold NaN, an infinity or a value beyond fp32; send it uncompressed")
    values = padded.reshape(n, blocks, _BLOCK)
    scales = np.maximum(np.abs(values).max(axis=2) / _E4M3_MAX, np.finfo(np.float32).tiny)
    codes = (values / scales[..., None]).astype(dtype_named("float8_e4m3fn")).reshape(padded.shape)
    return np.concatenate([codes[:, :count].view(np.uint8), scales.view(np.uint8)], axis=1)


def expand(packed: Array, count: int, dtype: DType) -> Array:
    """The reverse of `compress`."""
    codes = packed[:, :count].view(dtype_named("float8_e4m3fn")).astype(np.float32)
    scales = packed[:, count:].copy().view(np.float32)
    with np.errstate(over="ignore"):
        values: Array = codes * np.repeat(scales, _BLOCK, axis=1)[:, :count]
    # The largest value of a block may come back a last bit larger, which must not make it infinite.
    return values.clip(-np.finfo(np.float32).max, np.finfo(np.float32).max).astype(dtype)
