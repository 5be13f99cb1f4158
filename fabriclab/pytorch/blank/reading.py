"""What a script gets when it looks into a blank.

Floats and truths are read as their stand-in, since trainers log and test them all the time. Integers may be
sizes, and a made-up size would give a wrong time with no sign of it. So reading one warns, and more fails.
"""

from __future__ import annotations

import functools
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from fabriclab.core.failure import is_user_code
from fabriclab.pytorch.blank.memory import NoData, StandIn, holds_values, is_blank, stand_in_of
from fabriclab.pytorch.blank.stand_ins import as_type

REMEDY = "compute it from tensors that keep their data, or use --fidelity full"
_TORCH = str(Path(torch.__path__[0])) + "/"


@functools.cache
def warn_once(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")


def _is_integer(dtype: Any) -> bool:
    return not holds_values(dtype) and dtype != torch.bool


def read_element(tensor: Any) -> StandIn:
    value = as_type(stand_in_of(tensor) or 0, tensor.dtype)
    if _is_integer(tensor.dtype):
        warn_once(f"{_place_in_script()} reads an integer that has no data, and gets {value}")
    return value


def _place_in_script() -> str:
    files = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    places = (f"{file}:{line}" for file, line in files if is_user_code(file) and _TORCH not in file)
    return next(places, "the script")


def made_up(tensor: Any) -> Any:
    """The tensor itself if it has data, or else one that repeats its stand-in and takes no memory."""
    if not is_blank(tensor) or not tensor.numel():
        return tensor
    if _is_integer(tensor.dtype) and tensor.numel() > 1:
        raise NoData(f"the script reads {tensor.numel():,} integers that have no data; {REMEDY}")
    with torch._C._DisableTorchDispatch():
        return torch.tensor(read_element(tensor), device="cpu").to(tensor.dtype).expand(tensor.shape)


def guard_reads() -> None:
    """These read a tensor's memory with no operator, and so unseen by any mode."""
    to_list = torch.Tensor.tolist
    to_numpy = torch.Tensor.numpy
    to_text = torch._tensor_str._tensor_str

    def tolist(tensor: Any) -> Any:
        return to_list(made_up(tensor))

    def numpy(tensor: Any, *, force: bool = False) -> Any:
        if not is_blank(tensor) or (tensor.requires_grad and not force):
            return to_numpy(tensor, force=force)
        with torch._C._DisableTorchDispatch():
            return to_numpy(made_up(tensor).contiguous())

    def text(tensor: Any, indent: int) -> str:
        return f"<no data>, size={tuple(tensor.shape)}" if is_blank(tensor) else str(to_text(tensor, indent))

    torch.Tensor.tolist = tolist
    torch.Tensor.numpy = numpy
    torch._tensor_str._tensor_str = text
