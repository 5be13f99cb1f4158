"""What rewritten code calls, and what fabriclab's own calls tell of the arrays that they are passed.

Each hook gives back its argument, or a stand-in that does just what the argument would. All else that the
program does therefore still happens in its own frame, which `super()`, `locals()` and `eval` rely on.
"""

from __future__ import annotations

import builtins
import contextlib
import copy
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fabriclab.nodes.races.local import LocalAccesses
from fabriclab.nodes.races.numpy_calls import (
    VIEWS,
    arrays_in,
    as_array,
    is_view_of,
    note_call,
    note_masked,
    read_all,
    touch,
    touch_index,
)
from fabriclab.numerics.arithmetic import fold

# The rank whose turn it is, if its job is checked. Ranks take turns under one lock, also across threads.
_rank: LocalAccesses | None = None
# The id of what a coroutine last returned, with the file and line.
_returned = (0, "", 0)

# Python's own functions that read an array that they are given, by module.
_READERS = {
    "builtins": "int float complex bool bytes bytearray str repr ascii format print abs round divmod pow "
    "sum min max any all sorted range",
    "copy": "copy deepcopy",
    "_pickle": "dumps dump",
    "_struct": "unpack",
    "zlib": "crc32 adler32 compress",
    "binascii": "crc32 hexlify b2a_hex",
    "_hashlib": "openssl_md5 openssl_sha1 openssl_sha256 openssl_sha512",
    "_blake2": "blake2b blake2s",
    "math": "fsum prod",
    "_operator": "add sub mul truediv floordiv mod pow matmul neg eq ne lt le gt ge and_ or_ xor",
}
_READER_NAMES = {(module, name) for module, names in _READERS.items() for name in names.split()}
# These iterate, and the rows of an array with several axes are only views.
_ITERATORS = {
    id(getattr(builtins, name))
    for name in ("list", "tuple", "set", "enumerate", "zip", "map", "filter", "iter")
}
# Of a dict, these see only the keys.
_OVER_KEYS = (sum, min, max, any, all, sorted)
_MASKED = (np.where, np.compress, np.extract)
_METHODS = (types.BuiltinFunctionType, types.MethodType, types.MethodWrapperType)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type, type(np.sum))


@contextlib.contextmanager
def watching(rank: LocalAccesses | None) -> Iterator[None]:
    global _rank
    outer = _rank
    _rank = rank
    try:
        yield
    finally:
        _rank = outer


def passed(value: Any) -> None:
    """One of fabriclab's calls copies this argument."""
    if _rank:
        for array in arrays_in(value):
            touch(_rank, array, writes=False)
            if array.nbytes:
                _rank.lend(array)


def result_taken(value: Any) -> None:
    """`main` has returned this, and it is copied into the run's result."""
    identity, file, line = _returned
    if _rank and identity == id(value):
        read_all(_rank, value, _rank.sites.at(file, line))


def returned(value: Any) -> Any:
    global _returned
    frame = sys._getframe(1)
    _returned = (id(value), frame.f_code.co_filename, frame.f_lineno)
    return value


def read(value: Any) -> Any:
    """An operand, or what is tested or formatted."""
    if isinstance(value, VIEWS) and _rank:
        read_all(_rank, value)
    return value


def operate(name: str, left: Any, right: Any) -> Any:
    """An operator whose right operand awaits. The left one is read only after that."""
    return getattr(operator, name)(read(left), read(right))


def updated(target: Any, operand: Any) -> Any:
    """`target += operand`, or the like, is about to run."""
    if isinstance(target, np.ndarray) and _rank:
        touch(_rank, target, writes=True)
    return read(operand)


def each(iterable: Any) -> Any:
    """What is iterated over. Each element is read only as its turn comes."""
    if not isinstance(iterable, VIEWS) or not _rank:
        return iterable
    for array in arrays_in(iterable):
        memory = _rank.memory_of(array)
        is_flat = isinstance(iterable, np.flatiter)
        if memory and memory.windows and (is_flat or array.ndim == 1) and not array.dtype.names:
            return _elements(iterable, first=iterable.index if isinstance(iterable, np.flatiter) else 0)
    return iterable


def _elements(view: Any, first: int) -> Iterator[Any]:
    array = as_array(view)
    for index, element in enumerate(view, first):
        if _rank:
            key = index if array.ndim == 1 else np.unravel_index(index, array.shape)
            touch_index(_rank, array, key, writes=False)
        yield element


def indexed(container: Any) -> Any:
    return _Indexed(container) if isinstance(container, VIEWS) else container


class _Indexed:
    """Stands in for a container for the length of one subscript."""

    __slots__ = ("_container", "_item")

    def __init__(self, container: Any) -> None:
        self._container = container
        self._item = None

    def __getitem__(self, key: Any) -> Any:
        container = self._container
        item = self._item = container[key]
        if _rank and isinstance(container, VIEWS):
            _read_index(_rank, key)
            if not (isinstance(item, (*VIEWS, np.void)) and is_view_of(item, as_array(container))):
                touch_index(_rank, container, key, writes=False)
        return item

    def __setitem__(self, key: Any, value: Any) -> None:
        container = self._container
        container[key] = value
        if _rank and isinstance(container, VIEWS):
            _read_index(_rank, key)
            # An array of objects keeps the value as it is.
            is_copied = isinstance(value, (*VIEWS, list, tuple)) and not as_array(container).dtype.hasobject
            if is_copied and value is not self._item:
                read_all(_rank, value)
            touch_index(_rank, container, key, writes=True)
        else:
            _note_update(self._item, value)


def _read_index(rank: LocalAccesses, key: Any) -> None:
    if not isinstance(key, int | slice):
        read_all(rank, key)


def _note_update(before: Any, after: Any) -> None:
    """An operator that has worked in place gives back the array itself."""
    if after is before and isinstance(after, np.ndarray) and _rank:
        touch(_rank, after, writes=True)


class _Attributes:
    """Stands in for the `holder` of `holder.name += operand`."""

    def __init__(self, holder: Any) -> None:
        object.__setattr__(self, "state", [holder, None])

    def __getattribute__(self, name: str) -> Any:
        state = object.__getattribute__(self, "state")
        state[1] = getattr(state[0], name)
        return state[1]

    def __setattr__(self, name: str, value: Any) -> None:
        holder, before = object.__getattribute__(self, "state")
        _note_update(before, value)
        setattr(holder, name, value)


# For the container or the holder in the target of an augmented assignment, whatever its type.
item_updated = _Indexed
attribute_updated = _Attributes


def called(function: Any) -> Any:
    """A function of the user's is rewritten itself, and one that is not known is taken to touch nothing."""
    kind = type(function)
    if kind is np.ufunc or function is fold:
        return functools.partial(_call, function)
    if kind is functools.partial:
        inner = called(function.func)
        is_same = inner is function.func
        return function if is_same else functools.partial(inner, *function.args, **function.keywords)
    if kind in _METHODS:
        holder = function.__self__
        if _rank and isinstance(holder, np.ndarray) and function.__name__ == "resize":
            # numpy refuses to resize an array that has a weak reference.
            _rank.unwatch(id(holder))
        if isinstance(holder, (*VIEWS, np.ufunc)) or _is_of_numpy_random(holder):
            return functools.partial(_call, function)
    elif kind is types.MethodDescriptorType and function.__objclass__ is np.ndarray:
        return functools.partial(_call, function)
    if kind not in _FUNCTIONS:
        return function
    if id(function) in _ITERATORS:
        return functools.partial(_iterate, function)
    if function is reversed:
        return _reversed
    module = getattr(function, "__module__", None)
    if isinstance(module, str) and (
        module == "numpy" or module.startswith("numpy.") or (module, function.__name__) in _READER_NAMES
    ):
        return functools.partial(_call, function)
    return function


def _is_of_numpy_random(holder: object) -> bool:
    return str(type(holder).__module__).startswith("numpy.random")


def _call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    try:
        result = function(*arguments, **keywords)
    except AssertionError:
        # `np.testing` has read what it complains of, and the race is the likely reason.
        if _rank:
            read_all(_rank, arguments)
        raise
    if not _rank or (arguments and _skips_the_arrays_of(function, arguments[0])):
        return result
    if arguments and any(function is masked for masked in _MASKED):
        note_masked(_rank, function, arguments, keywords)
    else:
        note_call(_rank, function, arguments, keywords, result)
    return result


def _skips_the_arrays_of(function: object, holder: object) -> bool:
    if function is bool or function is copy.copy:
        return not isinstance(holder, VIEWS)
    return isinstance(holder, dict) and function in _OVER_KEYS


def _iterate(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return function(*map(each, arguments), **keywords)


def _reversed(*arguments: Any, **keywords: Any) -> Any:
    plain = reversed(*arguments, **keywords)
    if not isinstance(arguments[0], np.ndarray) or not arguments[0].ndim:
        return plain
    backwards = arguments[0][::-1]
    watched = each(backwards)
    return plain if watched is backwards else watched
