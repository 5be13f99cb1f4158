"""Element types: their names for users and on the wire, and arrays as bytes."""

from __future__ import annotations

import ast
import functools
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.payload import Blank, Payload, real_bytes
from fabriclab.numerics.blank_array import BlankArray, blank_array

Array = NDArray[Any]
DType = np.dtype[Any]

# The types that can be reduced: our name, and numpy's.
REDUCIBLE = {
    "int8": "int8",
    "uint8": "uint8",
    "int32": "int32",
    "uint32": "uint32",
    "int64": "int64",
    "uint64": "uint64",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "float8_e4m3fn": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
}
FLOATS = ("fp16", "bf16", "fp32", "fp64")
_SHORT_NAMES = {full: short for short, full in REDUCIBLE.items()}
# What nccl-tests calls a type, where that differs from our name.
NCCL_NAMES = {
    "fp16": "half",
    "bf16": "bfloat16",
    "fp32": "float",
    "fp64": "double",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
}
_SPELLINGS = _SHORT_NAMES | {theirs: ours for ours, theirs in NCCL_NAMES.items()} | {"int": "int32"}
# From this size on numpy asks for huge pages, which makes a copy several times faster than one into bytes.
_HUGE_PAGES_FROM = 4 * 2**20


def parse_dtype(spelling: str) -> str:
    """Our name for a reducible type, from any accepted spelling."""
    name = _SPELLINGS.get(spelling.lower(), spelling.lower())
    if name not in REDUCIBLE:
        raise ConfigError(f"'{spelling}' is not a type that can be reduced; {suggest(name, REDUCIBLE)}")
    return name


def item_size(name: str) -> int:
    """Bytes per element of a reducible type, without paying for the import of ml_dtypes."""
    if name.startswith("float8"):
        return 1
    return 2 if name == "bf16" else dtype_named(name).itemsize


@functools.lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """A name that `dtype_named` turns back into the type."""
    if dtype.hasobject:
        raise ConfigError(f"arrays of dtype {dtype} have no fixed size; convert to a numeric type first")
    if dtype.names is not None:
        return repr(np.lib.format.dtype_to_descr(dtype))
    if dtype.type.__module__.startswith("ml_dtypes") or (dtype.isnative and dtype.kind in "biufc"):
        return _SHORT_NAMES.get(dtype.name, dtype.name)
    return dtype.str


@functools.lru_cache(maxsize=256)
def dtype_named(name: str) -> DType:
    if name.startswith("["):
        return np.lib.format.descr_to_dtype(ast.literal_eval(name))
    name = REDUCIBLE.get(name, name)
    try:
        return np.dtype(name)
    except TypeError:
        # Imported only when needed: it costs more than all our other imports together.
        import ml_dtypes

        dtype: DType = np.dtype(getattr(ml_dtypes, name))
        return dtype


def snapshot(array: Array) -> Payload:
    """The one copy out of a user's memory; nothing writes to it afterwards."""
    if isinstance(array, BlankArray):
        return Blank(array.nbytes, array.labels)
    if array.nbytes < _HUGE_PAGES_FROM:
        return memoryview(array.tobytes())
    if not _cannot_change(array):
        array = np.array(array, order="C")
    return real_bytes(bytes_of(array)).toreadonly()


class Sealed(np.ndarray[Any, Any]):
    """Memory that a built-in job fills once, and so need not be copied to be sent."""


def _cannot_change(array: Array) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return isinstance(owner, bytes | Sealed) and array.flags.c_contiguous


def bytes_of(array: Array) -> Payload:
    """A contiguous array's own memory, flat."""
    if isinstance(array, BlankArray):
        return Blank(array.nbytes, array.labels)
    return array.reshape(-1).view(np.uint8).data


def elements_of(payload: Payload, dtype: DTypeLike) -> Array:
    """A payload as a flat array, with no copy."""
    if isinstance(payload, memoryview):
        return np.frombuffer(payload, dtype)
    return blank_array((payload.length // np.dtype(dtype).itemsize,), dtype, payload.labels)


def as_array(value: Any) -> Array:
    """`np.asarray`, which also lets a blank array through."""
    return cast(Array, value) if isinstance(value, BlankArray) else np.asarray(value)
