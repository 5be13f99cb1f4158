"""The bytes of its storage that a tensor covers, and whether two tensors have any in common."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

# numpy takes an address of 0 for no memory at all.
_SOME_ADDRESS = 2**12


class Region(NamedTuple):
    """All figures are in bytes, but for `shape`."""

    start: int
    item: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> Region:
        item = tensor.element_size()
        start = tensor.storage_offset() * item
        if tensor.is_contiguous():
            return cls(start, item, (tensor.numel(),), (item,))
        return cls(start, item, tuple(tensor.shape), tuple(stride * item for stride in tensor.stride()))

    @property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start + last + self.item

    @property
    def has_gaps(self) -> bool:
        covered = self.item
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride > covered:
                return True
            covered += (size - 1) * stride
        return False

    def moved(self, by: int) -> Region:
        return self._replace(start=self.start + by)

    def overlaps(self, other: Region) -> bool:
        if self.start >= other.end or other.start >= self.end:
            return False
        return bool(np.shares_memory(self._as_array(), other._as_array()))

    def holds_any(self, starts: Any, item: int) -> bool:
        """Whether it has a byte of any element of `item` bytes that begins at one of `starts`."""
        covered = np.zeros(self.end - self.start, bool)
        np.ndarray((*self.shape, self.item), bool, covered, strides=(*self.strides, 1))[...] = True
        places = (starts.reshape(-1, 1) + np.arange(item) - self.start).ravel()
        return bool(covered[places[(places >= 0) & (places < len(covered))]].any())

    def _as_array(self) -> Any:
        """An array with no memory behind it. numpy only works with its addresses."""
        layout = {
            "version": 3,
            "data": (_SOME_ADDRESS + self.start, True),
            "typestr": f"|V{self.item}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=layout))


def with_memory(value: Any) -> Iterator[Any]:
    """The dense tensors that hold the elements of a tensor, or of a list of them."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from with_memory(each)
    elif not isinstance(value, torch.Tensor) or value.is_meta or value.is_nested:
        return
    elif type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # A DTensor or its like has no memory of its own. What is done with its shard is seen apart.
        return
    elif value.is_sparse:
        yield from with_memory(value._values())
    elif value.layout == torch.strided and value.numel() and torch._C._has_storage(value):
        yield value
