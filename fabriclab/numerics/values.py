"""A program's parameters and return value as bytes, without pickle."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from fabriclab.numerics.dtypes import dtype_named, name_of

_ARRAY, _TUPLE, _BIG_INT, _COMPLEX = range(4)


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
        return int(value) if -(2**63) <= value < 2**64 else Ext(_BIG_INT, hex(value).encode())
    if isinstance(value, float | str | bytes):
        return value
    if isinstance(value, complex):
        return Ext(_COMPLEX, pack([value.real, value.imag]))
    if isinstance(value, np.ndarray):
        return Ext(_ARRAY, pack([name_of(value.dtype), list(value.shape), value.tobytes()]))
    if isinstance(value, tuple):
        return Ext(_TUPLE, pack(list(value)))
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
    if code == _BIG_INT:
        return int(bytes(data), 16)
    parts = unpack(data)
    if code == _ARRAY:
        dtype, shape, raw = parts
        return np.frombuffer(raw, dtype_named(dtype)).reshape(shape).copy()
    return tuple(parts) if code == _TUPLE else complex(*parts)
