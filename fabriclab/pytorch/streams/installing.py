"""Puts our streams in place of the CPU's, which do nothing, and guards the ways to data past operators."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch

from fabriclab.pytorch.streams import api
from fabriclab.pytorch.streams.deferring import stop_deferring
from fabriclab.pytorch.streams.scheduler import Scheduler, scheduler, start_scheduler
from fabriclab.pytorch.xpu_connection import XpuConnection

_IN_TORCH_CPU = "Stream", "Event", "StreamContext", "current_stream", "default_stream", "set_stream", "stream"
# These read a tensor with no operator that a mode could see, as `torch.tensor([loss])` does by `__float__`.
_READERS = (
    *("tolist", "__repr__", "__reduce_ex__", "__deepcopy__"),
    *("__float__", "__complex__", "__int__", "__index__"),
)
# These hand out its memory, which may then be written too.
_SHARERS = "numpy", "__dlpack__", "share_memory_", "apply_"


def install(xpu: XpuConnection) -> None:
    ours = start_scheduler(xpu)
    for name in _IN_TORCH_CPU:
        setattr(torch.cpu, name, getattr(api, name))
    torch.cpu.synchronize = api.synchronize_streams
    # FSDP2 asks for this even on the CPU, when it has prefetched a module that then did not run.
    torch.accelerator.current_stream = api.current_stream
    torch.Tensor.record_stream = api.record_stream
    for name in (*_READERS, *_SHARERS):
        _guard_values(ours, name)
    _guard_address(ours)
    _guard_resizing(ours)
    # A child, such as a data loader's, cannot wait for the fabric.
    os.register_at_fork(after_in_child=lambda: setattr(ours, "is_on", False))


def _guard_values(ours: Scheduler, name: str) -> None:
    method = getattr(torch.Tensor, name)

    @functools.wraps(method)
    def guarded(tensor: Any, *arguments: Any, **options: Any) -> Any:
        if ours.mode and ours.is_on:
            if name == "__reduce_ex__":
                # A pickle holds the whole storage, of which this tensor may be a small part.
                ours.wait(ours.accesses.all())
            ours.wait_for_values([tensor], [tensor] if name in _SHARERS else [])
        return method(tensor, *arguments, **options)

    setattr(torch.Tensor, name, torch._disable_dynamo(guarded))


def _guard_address(ours: Scheduler) -> None:
    """Safetensors and ctypes read a tensor at its address. An address alone does not hold up a GPU's host."""
    data_ptr = torch.Tensor.data_ptr

    @functools.wraps(data_ptr)
    def address_when_unused(tensor: Any) -> Any:
        if ours.is_on and not ours.timeline.is_catching_up:
            ours.wait(ours.accesses.before(writes=[tensor]))
        return data_ptr(tensor)

    torch.Tensor.data_ptr = torch._disable_dynamo(address_when_unused)


def _guard_resizing(ours: Scheduler) -> None:
    """FSDP frees a tensor's memory by resizing its storage to 0, which no reference prevents."""
    resize = torch.UntypedStorage.resize_

    def resize_when_unused(storage: Any, size: int) -> Any:
        if ours.xpu.is_ours and not ours.timeline.is_catching_up:
            ours.wait(ours.accesses.of_storage(storage._cdata))
        return resize(storage, size)

    torch.UntypedStorage.resize_ = torch._disable_dynamo(resize_when_unused)


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Around the script. If that ends well, its streams run to their ends, and it gets their errors."""
    ours = scheduler()
    try:
        yield
    except SystemExit as error:
        if not error.code:
            _finish(ours)
        raise
    else:
        _finish(ours)
    finally:
        stop_deferring(ours)


def _finish(ours: Scheduler) -> None:
    """A script that has dealt with one failure is not failed by the others that came with it."""
    if ours.xpu.is_ours and not ours.xpu.has_heard_of_a_failure:
        ours.drain()
