"""A program's parameters and return value as bytes, without pickle."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, assert_never

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from fabriclab.numerics.dtypes import dtype_named, name_of


class _Extension(IntEnum):
    """The types that msgpack lacks. Run folders hold these numbers."""

    ARRAY = 0
    TUPLE = 1
    BIG_INT = 2
    COMPLEX = 3

    def of(self, data: bytes) -> Ext:
        return Ext(self.value, data)


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(_plain(value))


def unpack(data: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_restore)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else _Extension.BIG_INT.of(hex(value).encode())
    if isinstance(value, float | str | bytes):
        return value
    if isinstance(value, complex):
        return _Extension.COMPLEX.of(pack([value.real, value.imag]))
    if isinstance(value, np.ndarray):
        return _Extension.ARRAY.of(pack([name_of(value.dtype), list(value.shape), value.tobytes()]))
    if isinstance(value, tuple):
        return _Extension.TUPLE.of(pack(list(value)))
    if isinstance(value, list | range):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    raise TypeError(
        f"a {type(value).__name__} cannot travel to or from a program; "
        "use numbers, text, bytes, arrays, and lists, tuples and dicts of them"
    )


def _plain_key(key: object) -> object:
    if isinstance(key, tuple):
        return tuple(_plain_key(part) for part in key)
    if isinstance(key, np.generic | str | bytes | int | float | None):
        return _plain(key)
    raise TypeError(f"a {type(key).__name__} cannot be the key of a dict that travels; use text or numbers")


def _restore(code: int, data: memoryview) -> object:
    extension = _Extension(code)
    match extension:
        case _Extension.ARRAY:
            dtype, shape, raw = unpack(data)
            return np.frombuffer(raw, dtype_named(dtype)).reshape(shape).copy()
        case _Extension.TUPLE:
            return tuple(unpack(data))
        case _Extension.BIG_INT:
            return int(bytes(data), 16)
        case _Extension.COMPLEX:
            return complex(*unpack(data))
        case _:
            assert_never(extension)
