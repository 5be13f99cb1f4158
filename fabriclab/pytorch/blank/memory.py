"""Blank tensors, and the memory that they do not use.

The mark is on the storage, so that all views share it. It is the blank's stand-in: the one value that a
script gets if it reads an element.

A large blank has a mapping of its own that nothing touches. PyTorch's allocator would not do. The kernel
counts what that hands out, and would refuse a tensor larger than the machine's memory, or to fork a loader.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fabriclab.core.units import format_size

StandIn = bool | int | float

_MARK = "_fabriclab_stand_in"
# Python has a name for this flag only from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
# A process may have only about 65,000 mappings, so smaller blanks are on the heap.
_LEAST_MAPPED = 2**14
# The largest results that keep their data. Indices may be a sampler's or a data set's, and bytes a pickle's.
_MOST_OF_VALUES = 2**20
_MOST_OF_BYTES = 16 * 2**20
_MOST_OF_INDICES = 256 * 2**20
INDEX_TYPES = torch.int32, torch.int64
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class NoData(RuntimeError):
    """The script needs data that a tensor does not have at this fidelity."""


def holds_values(dtype: Any) -> bool:
    """Whether this is a type of weights and activations, and not one of counts, indices and masks."""
    return bool(dtype.is_floating_point or dtype.is_complex)


def may_keep_data(size: int, dtype: Any) -> bool:
    """`size` is in bytes."""
    if holds_values(dtype):
        return size <= _MOST_OF_VALUES
    return size <= (_MOST_OF_INDICES if dtype in INDEX_TYPES else _MOST_OF_BYTES)


def usual_stand_in(dtype: Any) -> StandIn:
    """A loss of 1 is finite and positive, and can be divided by. An index of 0 is in any range."""
    return 1.0 if holds_values(dtype) else 0


def stand_in_of(tensor: Any) -> StandIn | None:
    """None if the tensor has data, or is of a kind that has no storage of its own."""
    if not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), _MARK, None)


def is_blank(tensor: Any) -> bool:
    return stand_in_of(tensor) is not None


def new_blank(shape: Sequence[int], strides: Sequence[int], dtype: Any, stand_in: StandIn) -> Any:
    elements = 0
    if all(shape):
        elements = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with torch._C._DisableTorchDispatch():
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        tensor.set_(_unused_memory(elements * dtype.itemsize), 0, shape, strides)
    make_blank(tensor, stand_in)
    return tensor


def make_blank(tensor: Any, stand_in: StandIn) -> None:
    """Marks the tensor, and with it all others that share its storage. An empty one lacks nothing."""
    if not tensor.numel():
        return
    setattr(tensor.untyped_storage(), _MARK, stand_in)
    if tensor.numel() == 1:
        # `torch.tensor([loss])` reads the element where no mode can see that.
        with torch._C._DisableTorchDispatch(), torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(torch.tensor(stand_in, device="cpu"))


def is_whole(tensor: Any) -> bool:
    """Whether writing this tensor writes all of its storage."""
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def make_real(tensor: Any) -> None:
    """Call it before real data is written all over the tensor. A part of a blank stays blank."""
    if not (is_blank(tensor) and is_whole(tensor)):
        return
    storage = tensor.untyped_storage()
    delattr(storage, _MARK)
    if not storage.resizable():
        _replace_memory(storage, torch.UntypedStorage(storage.nbytes()))


def release_zeros(tensor: Any) -> None:
    """Gives the pages of a new tensor of zeros back to the kernel, which has zeros for whoever reads them.

    A sharded model has many small shards and optimiser states that begin so, and then turn blank.
    """
    if tensor.nbytes >= _LEAST_MAPPED and is_whole(tensor):
        lead = -tensor.data_ptr() % mmap.PAGESIZE
        pages = max(0, tensor.nbytes - lead) // mmap.PAGESIZE
        _madvise(tensor.data_ptr() + lead, pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def _unused_memory(size: int) -> Any:
    """A storage that reads as zeros, so that even what gets past the mark is the same in every run."""
    if size < _LEAST_MAPPED:
        return torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    try:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except (OSError, OverflowError):
        raise MemoryError(
            f"there is no address space for a blank tensor of {format_size(size)}; "
            "lift ulimit -v, and keep vm.overcommit_memory below 2"
        ) from None
    return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()


def let_storages_resize() -> None:
    """FSDP frees and regrows storages. PyTorch would copy the contents, and cannot resize a mapping."""
    resize = torch.UntypedStorage.resize_

    def resize_untouched(storage: Any, size: int) -> Any:
        if not hasattr(storage, _MARK):
            return resize(storage, size)
        with torch._C._DisableTorchDispatch():
            _replace_memory(storage, _unused_memory(size))
        return storage

    torch.UntypedStorage.resize_ = resize_untouched


def _replace_memory(storage: Any, memory: Any) -> None:
    # PyTorch swaps only with an empty storage, or one of the same size.
    storage._swap_data_ptr_(torch.UntypedStorage(0))
    storage._swap_data_ptr_(memory)
