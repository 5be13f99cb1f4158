"""Which elements an index, a function or a method touches. Where that is in doubt, it touches none."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fabriclab.nodes.races.local import LocalAccesses
from fabriclab.nodes.races.regions import Region, address_of, owner_of, region_of, selected
from fabriclab.nodes.races.sites import Site
from fabriclab.numerics.dtypes import Array

# What gives access to an array's elements.
VIEWS = (np.ndarray, np.flatiter, memoryview)
_HOLDERS = (*VIEWS, list, tuple, dict)
_MAX_DEPTH = 4
_LONG_LIST = 32


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These look only at an array's layout, or read a part of it that is not worked out here.
_UNSEEN = _names(
    """shape ndim size empty_like zeros_like ones_like full_like shares_memory may_share_memory result_type
    can_cast common_type min_scalar_type iscomplexobj isrealobj isscalar isfortran iterable byte_bounds dtype
    iinfo finfo issubdtype setflags release from_dlpack as_ctypes data_as broadcast nditer nested_iters
    ndenumerate diag_indices_from tril_indices_from triu_indices_from tril triu choose select piecewise
    searchsorted reduceat resize setfield imag choice
    __len__ __iter__ __getitem__ __dlpack__ __dlpack_device__"""
)
# These two kinds touch only the elements that their other arguments pick.
_GATHERS = _names("take take_along_axis delete item")
_SCATTERS = {"put": 2, "putmask": 2, "place": 2, "put_along_axis": 2, "fill_diagonal": 1, "__setitem__": 2}
_OVERWRITES = _names(
    """fill shuffle copyto __iadd__ __isub__ __imul__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__
    __ior__ __ixor__ __ilshift__ __irshift__"""
)
# As methods they work in place, and as functions they return a copy.
_REORDERS = _names("sort partition")


def as_array(view: Any) -> Array:
    return view.base if isinstance(view, np.flatiter) else np.asarray(view)


def arrays_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[Array]:
    """The value, or the arrays in its lists, tuples and dicts."""
    if isinstance(value, VIEWS):
        # A memoryview may have been released.
        with contextlib.suppress(ValueError):
            yield as_array(value)
    elif depth and isinstance(value, list | tuple | dict):
        items = list(value.values()) if isinstance(value, dict) else value
        # A long list that starts with a number is taken to hold only numbers, which saves going through it.
        if len(items) < _LONG_LIST or not isinstance(items[0], int | float | np.generic):
            for each in items:
                if isinstance(each, _HOLDERS):
                    yield from arrays_in(each, depth - 1)


def touch(rank: LocalAccesses, array: Array, *, writes: bool, site: Site | None = None) -> None:
    if (memory := rank.memory_of(array)) and array.nbytes and (writes or memory.windows):
        rank.touch(memory, region_of(array), array.itemsize, writes=writes, site=site)


def read_all(rank: LocalAccesses, value: Any, site: Site | None = None) -> None:
    for array in arrays_in(value):
        touch(rank, array, writes=False, site=site)


def _touch_some(rank: LocalAccesses, array: Array, select: Callable[[Array], Any], *, writes: bool) -> None:
    memory = rank.memory_of(array)
    if memory and array.nbytes and (writes or memory.windows):
        try:
            region = selected(array, select)
        except (IndexError, TypeError, ValueError):
            return
        if region:
            rank.touch(memory, region, array.itemsize, writes=writes)


def touch_index(rank: LocalAccesses, view: Any, key: Any, *, writes: bool) -> None:
    """`view[key]` has been read or written. A read that only made another view must not come here."""
    array = as_array(view)
    memory = rank.memory_of(array)
    if memory is None or not (writes or memory.windows):
        return
    if isinstance(view, np.flatiter):
        _touch_some(rank, array, lambda grid: grid.flat[key], writes=writes)
        return
    parts = key if type(key) is tuple else (key,)
    if len(parts) == array.ndim and all(map(_is_integer, parts)):
        low = address_of(array)
        for part, count, stride in zip(parts, array.shape, array.strides, strict=True):
            low += int(part) % count * stride
        rank.touch(memory, Region(low, low + array.itemsize), array.itemsize, writes=writes)
    elif all(map(_makes_a_view, parts)) or (
        array.dtype.names and isinstance(key, list) and isinstance(key[0], str)
    ):
        touch(rank, array[key], writes=writes)
    else:
        _touch_some(rank, array, operator.itemgetter(key), writes=writes)


def _is_integer(part: object) -> bool:
    return type(part) is int or isinstance(part, np.integer)


def _makes_a_view(part: object) -> bool:
    return _is_integer(part) or isinstance(part, slice | str) or part is None or part is Ellipsis


def is_view_of(result: Any, array: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(is_view_of(each, array) for each in result[:64] if isinstance(each, VIEWS))
    if isinstance(result, np.flatiter | np.void):
        result = result.base
    return isinstance(result, VIEWS) and owner_of(result) is owner_of(array)


def note_call(
    rank: LocalAccesses, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], result: Any
) -> None:
    """One of numpy's functions or methods, or another that is known to read its arguments, has returned."""
    holder = getattr(function, "__self__", None)
    is_method = isinstance(holder, VIEWS) or hasattr(function, "__objclass__")
    if isinstance(holder, VIEWS):
        arguments = (holder, *arguments)
    if not any(map(rank.memory_of, arrays_in((arguments, keywords)))):
        return
    name = getattr(function, "__name__", "")
    # With a `key`, it is that function which looks at the items.
    if name in _UNSEEN or "key" in keywords:
        return
    first = arguments[0] if arguments else next(iter(keywords.values()))
    others = [*arguments[1:], *(value for value in keywords.values() if arguments or value is not first)]
    if isinstance(first, VIEWS) and _note_selection(rank, function, name, arguments, keywords):
        read_all(rank, [each for each in others if each is not keywords.get("out")])
        inputs, outputs = [], [keywords.get("out")]
    elif name in _OVERWRITES or (
        is_method and (name in _REORDERS or (name == "byteswap" and result is first))
    ):
        inputs, outputs = others, [first]
    elif isinstance(function, np.ufunc):
        inputs, outputs = list(arguments[: function.nin]), [*arguments[function.nin :], keywords.get("out")]
    else:
        # A function returns the array that it was given as `out`, by position too.
        outputs = [keywords.get("out"), *(each for each in arguments[1:] if each is result)]
        inputs = [*arguments, *keywords.values()]
        for output in outputs:
            # The last is the output. The same array may also be an input.
            places = [place for place, each in enumerate(inputs) if each is output]
            if places:
                del inputs[places[-1]]
        if all(output is None for output in outputs):
            inputs = [array for array in arrays_in(inputs) if not is_view_of(result, array)]
    where = keywords.get("where", True)
    for array in arrays_in(inputs):
        _touch_where(rank, array, where, writes=False)
    # The mask of a reduction is for its input alone.
    is_by_element = isinstance(function, np.ufunc) or name == "copyto"
    for array in arrays_in(outputs):
        _touch_where(rank, array, where if is_by_element else True, writes=True)


def _touch_where(rank: LocalAccesses, array: Array, where: Any, *, writes: bool) -> None:
    if where is True:
        touch(rank, array, writes=writes)
        return

    def select(grid: Array) -> Array:
        spread, mask = np.broadcast_arrays(grid, np.asarray(where, bool))
        picked: Array = spread[mask]
        return picked

    _touch_some(rank, array, select, writes=writes)


def _note_selection(
    rank: LocalAccesses, function: Any, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> bool:
    """Says whether the call touches only a part of its first argument. It is repeated to learn which."""
    if not arguments:
        return name in _GATHERS or name in _SCATTERS
    first, *rest = arguments
    array = as_array(first)
    options = {key: value for key, value in keywords.items() if key not in ("out", "dtype")}
    is_bound = getattr(function, "__self__", None) is first

    def repeat(stand_in: Array, *others: Any) -> Any:
        return (
            getattr(stand_in, name)(*others, **options)
            if is_bound
            else function(stand_in, *others, **options)
        )

    def scatter(grid: Array) -> Array:
        marks = np.zeros(grid.shape, bool)
        place = _SCATTERS[name] - 1
        repeat(marks, *rest[:place], True, *rest[place + 1 :])
        return grid[marks]

    if name == "at" and rest:
        touch_index(rank, first, rest[0], writes=True)
    elif name in _GATHERS:
        _touch_some(rank, array, lambda grid: repeat(grid, *rest[:2]), writes=False)
    elif name in _SCATTERS:
        _touch_some(rank, array, scatter, writes=True)
    elif name == "trace":
        _touch_some(rank, array, lambda grid: grid.diagonal(*rest[:3], **options), writes=False)
    elif name == "compress" and is_bound:
        _touch_some(rank, array, lambda grid: repeat(grid, *rest[:2]), writes=False)
    else:
        return False
    return True


def note_masked(
    rank: LocalAccesses, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> None:
    """`np.where`, `np.compress` and `np.extract` read their condition, and what that picks of the rest."""
    condition, *choices = arguments
    read_all(rank, condition)
    if function is np.where:
        mask = np.asarray(condition, bool)
        for choice, where in zip(choices, (mask, ~mask), strict=False):
            if isinstance(choice, VIEWS):
                _touch_where(rank, as_array(choice), where, writes=False)
    elif choices and isinstance(choices[0], VIEWS):
        options = {key: value for key, value in keywords.items() if key == "axis"}
        axis = choices[1:2]
        _touch_some(
            rank, as_array(choices[0]), lambda grid: function(condition, grid, *axis, **options), writes=False
        )
