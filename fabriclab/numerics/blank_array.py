"""The tensors of `--fidelity timing`: arrays with a shape and a type, but no elements.

They follow numpy's protocol for other kinds of array, so an algorithm is the same code at either fidelity, as
long as it makes its arrays from those it was given: `np.empty_like(x, shape=...)`, not `np.empty`. Whatever
would read an element raises `TypeError`. No operation takes time or memory by the element. numpy's own arrays
of empty elements would save the memory, but it still loops over them to copy them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

_EMPTY_ELEMENT = np.dtype("V0")


class BlankArray:
    __slots__ = ("dtype", "labels", "shape", "size")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], labels: bytes = b"") -> None:
        """`labels` are as in a `Blank` payload. Each row has an equal share of them, which goes with it."""
        self.shape = shape
        self.dtype = dtype
        self.labels = labels
        self.size = math.prod(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[BlankArray]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, key: Any) -> BlankArray:
        labels = self.labels and self.label_rows()[key].tobytes()
        return BlankArray(self._shape_at(key), self.dtype, labels)

    def __setitem__(self, key: Any, value: Any) -> None:
        """There is nothing to write, but a value that does not fit is refused as numpy would."""
        shape = self._shape_at(key)
        if value.shape != shape:
            np.broadcast_to(_outline(value.shape), shape)

    def _shape_at(self, key: Any) -> Shape:
        """Only the first axis may be indexed by a list or an array, which holds numbers or is a mask."""
        if isinstance(key, slice):
            return (len(range(self.shape[0])[key]), *self.shape[1:])
        first, *rest = key if isinstance(key, tuple) else (key,)
        outline = _outline(self.shape)
        if isinstance(first, list | np.ndarray):
            rows = len(_outline(self.shape[:1])[first])
            return (rows, *outline[:, *rest].shape[1:])
        return tuple(outline[key].shape)

    def label_rows(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.labels, np.uint8).reshape(len(self), -1)

    def reshape(self, *shape: Any) -> BlankArray:
        if shape == (-1,):
            return BlankArray((self.size,), self.dtype, self.labels)
        return BlankArray(_outline(self.shape).reshape(*shape).shape, self.dtype, self.labels)

    def flatten(self) -> BlankArray:
        return self.reshape(-1)

    def swapaxes(self, one: int, other: int) -> BlankArray:
        return BlankArray(_outline(self.shape).swapaxes(one, other).shape, self.dtype)

    def astype(self, dtype: Any, *, copy: bool = True) -> BlankArray:
        return BlankArray(self.shape, np.dtype(dtype))

    def copy(self) -> BlankArray:
        return self

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("at --fidelity timing a tensor has no elements to read")

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function not in _FUNCTIONS:
            return NotImplemented
        return _FUNCTIONS[function](*arguments, **keywords)


def blank_array(shape: Shape, dtype: Any, labels: bytes = b"") -> NDArray[Any]:
    """It has the type of the arrays that it stands in for."""
    return cast(NDArray[Any], BlankArray(shape, np.dtype(dtype), labels))


def new_zeros(shape: Shape, dtype: Any, *, is_blank: bool) -> NDArray[Any]:
    return blank_array(shape, dtype) if is_blank else np.zeros(shape, dtype)


def is_writable(array: NDArray[Any]) -> bool:
    return isinstance(array, BlankArray) or array.flags.writeable


def _outline(shape: Shape) -> NDArray[Any]:
    """An array that takes no memory, on which numpy works out the shapes of views."""
    return np.empty(shape, _EMPTY_ELEMENT)


def _like(array: BlankArray, shape: int | Shape | None = None) -> BlankArray:
    if shape is None:
        shape = array.shape
    return BlankArray(shape if isinstance(shape, tuple) else (shape,), array.dtype)


def _concatenate(arrays: Sequence[Any], dtype: Any = None) -> BlankArray:
    first = arrays[0]
    if any(each.shape[1:] != first.shape[1:] for each in arrays):
        raise ValueError("arrays that are joined may differ only in their first axis")
    labels = b"".join(each.labels for each in arrays if each.size)
    return BlankArray((sum(map(len, arrays)), *first.shape[1:]), dtype or first.dtype, labels)


def _stack(arrays: Sequence[Any], dtype: Any = None) -> BlankArray:
    return _concatenate([each.reshape(1, *each.shape) for each in arrays], dtype)


def _array_split(array: BlankArray, parts: int) -> list[BlankArray]:
    """The longer parts come first."""
    length, longer = divmod(len(array), parts)
    edges = [part * length + min(part, longer) for part in range(parts + 1)]
    return [array[start:stop] for start, stop in itertools.pairwise(edges)]


def _copy(array: BlankArray, order: str = "K") -> BlankArray:
    return array


def _roll(array: BlankArray, shift: int, axis: int | None = None) -> BlankArray:
    return _like(array)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.array_split: _array_split,
    np.broadcast_to: _like,
    np.concatenate: _concatenate,
    np.copy: _copy,
    np.empty_like: _like,
    np.roll: _roll,
    np.split: _array_split,
    np.stack: _stack,
    np.zeros_like: _like,
}
