"""Where the script believes that each tensor is.

The place is noted on the tensor's storage, so views share it and it ends with the data. What has no note came
from numpy, a file or a data loader's worker, and so is on the host; or else it came from a backward pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from fabriclab.pytorch.gpu import devices
from fabriclab.pytorch.gpu.devices import HOST

_PLAIN = torch.Tensor, torch.nn.Parameter


def holder_of(tensor: Any) -> Any:
    """The object that carries the tensor's notes."""
    with torch._C.DisableTorchFunction():
        # A wrapper, such as a DTensor, is where the tensor inside it is.
        while type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__"):
            inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
            if not isinstance(inner, torch.Tensor):
                break
            tensor = inner
        # So are the wrappers that vmap and grad make.
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        try:
            return tensor.untyped_storage()
        except NotImplementedError:
            # Sparse tensors have no storage.
            return tensor


def place_of(tensor: Any) -> int:
    place: int | None = getattr(holder_of(tensor), "_fabriclab_place", None)
    if place is not None:
        return place
    is_on_mesh = type(tensor) not in _PLAIN and getattr(tensor, "device_mesh", None) is not None
    if is_on_mesh and tensor.device_mesh.device_type is devices.STAND_IN_TYPE:
        return devices.current()
    return devices.current() if torch._C._current_graph_task_id() != -1 else HOST


def put(tensor: Any, place: int) -> Any:
    put_storage(holder_of(tensor), place)
    return tensor


def put_storage(storage: Any, place: int) -> Any:
    storage._fabriclab_place = place
    return storage


def pin(tensor: Any) -> Any:
    holder_of(tensor)._fabriclab_is_pinned = True
    return tensor


def is_pinned(tensor: Any) -> bool:
    return hasattr(holder_of(tensor), "_fabriclab_is_pinned")


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor | list | tuple):
            found += tensors_in(value)
    return found


def put_results(result: Any, inputs: list[Any], place: int) -> None:
    """A result that is a view of an input, or that input itself, stays where it is."""
    holders = [holder_of(each) for each in tensors_in([result])]
    if new := [each for each in holders if not hasattr(each, "_fabriclab_place")]:
        old = [holder_of(each) for each in inputs]
        old_ids = set(map(id, old))
        for holder in new:
            if id(holder) not in old_ids:
                put_storage(holder, place)
