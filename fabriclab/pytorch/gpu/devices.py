"""The GPUs that a rank sees, and the ways to name one. A place is a GPU's ordinal, or `HOST`."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

# It is what `Tensor.get_device` gives for the CPU.
HOST = -1


class _Current(threading.local):
    """As in CUDA, each thread has its own current device."""

    ordinal = 0
    is_chosen = False


_current = _Current()
# For each GPU, the CPU device that PyTorch's own code is given in its place. All are equal, but each is an
# object of its own. So when PyTorch makes a tensor on another tensor's device, we know which place it means.
_stand_ins: list[Any] = []
_ordinal_of_stand_in: dict[int, int] = {}
# The same for a device mesh's type. Joining makes an object that no literal "cpu" is.
STAND_IN_TYPE = "".join(["c", "pu"])


def create(number: int) -> None:
    for ordinal in range(number):
        _stand_ins.append(torch.device("cpu"))
        _ordinal_of_stand_in[id(_stand_ins[-1])] = ordinal


def count() -> int:
    """A script may hide some of its node's GPUs from itself."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return len(_stand_ins)
    return min(len(_stand_ins), sum(1 for each in visible.split(",") if each.strip() not in ("", "-1")))


def current() -> int:
    return _current.ordinal


def set_current(device: Any) -> None:
    """As in CUDA, None and a negative ordinal change nothing."""
    if device is not None and not (isinstance(device, int) and device < 0):
        _current.ordinal = ordinal_of(device)
        _current.is_chosen = True


def has_chosen() -> bool:
    return _current.is_chosen


def stand_in(device: Any = None) -> Any:
    return _stand_ins[ordinal_of(device)]


def is_stand_in(device: Any) -> bool:
    return device is STAND_IN_TYPE or id(device) in _ordinal_of_stand_in


def as_script_sees(device: Any) -> Any:
    return torch.device("cuda", ordinal_of(device)) if is_stand_in(device) else device


def place_named(device: Any) -> int | None:
    """None for a device that is neither a GPU nor the CPU, such as meta."""
    if device is STAND_IN_TYPE:
        return current()
    if id(device) in _ordinal_of_stand_in:
        return _ordinal_of_stand_in[id(device)]
    with torch._C.DisableTorchFunction():
        named = (
            torch.device(device) if isinstance(device, str | torch.device) else torch.device("cuda", device)
        )
    if named.type != "cuda":
        return HOST if named.type == "cpu" else None
    ordinal: int = current() if named.index is None else named.index
    if ordinal >= count():
        raise RuntimeError(
            f"CUDA error: invalid device ordinal: there is no cuda:{ordinal}, since this rank's node has "
            f"{count()} GPU{'' if count() == 1 else 's'}; choose the device by LOCAL_RANK"
        )
    return ordinal


def names_gpu(device: Any) -> bool:
    return device is not None and place_named(device) not in (None, HOST)


def ordinal_of(device: Any = None) -> int:
    """Reads the argument of a function of `torch.cuda`."""
    if device is None:
        return current()
    place = place_named(device.idx if isinstance(device, Selected) else device)
    if place is None or place == HOST:
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return place


class Selected:
    """`torch.cuda.device`: a context in which this GPU is the current one."""

    def __init__(self, device: Any) -> None:
        self.idx = device if device in (None, HOST) else ordinal_of(device)
        self._previous = HOST

    def __enter__(self) -> None:
        self._previous = current()
        set_current(self.idx)

    def __exit__(self, *_: object) -> None:
        set_current(self._previous)
