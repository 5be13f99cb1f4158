"""What a call carries on the fabric: only sizes, unless it is small enough to steer the script.

Every rank must decide alike, and none knows whether another's tensor is blank. So the call's type and size
decide. In a small call blank floats travel as NaN, which every reduction passes on, and so the ranks that get
one know that their result is blank.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fabriclab.core.payload import Blank
from fabriclab.nodes.script.messages import Part
from fabriclab.pytorch.blank import memory
from fabriclab.pytorch.blank.memory import holds_values, is_blank, make_blank, stand_in_of, usual_stand_in
from fabriclab.pytorch.blank.reading import warn_once
from fabriclab.pytorch.blank.stand_ins import as_type
from fabriclab.pytorch.tensors import bytes_of

Tensors = Sequence[Any]
Deliver = Callable[[list[Any]], None]

# In these, the whole buffer has a part from every rank.
_GATHERING = "allgather", "gather"
# In these, a rank's result is made from its own input too.
_COMBINING = "allreduce", "reduce", "reduce_scatter", "alltoall", *_GATHERING


def parts_to_send(name: str, parts: Sequence[Tensors], dtype: Any, ranks: int) -> list[Part]:
    """The tensors travel as `dtype` if that is given."""
    tensors = [tensor for part in parts for tensor in part]
    sizes = [sum(each.numel() * (dtype or each.dtype).itemsize for each in part) for part in parts]
    if tensors and not _carries_data(name, sum(sizes), tensors[0].dtype, ranks):
        return [Blank(size) for size in sizes]
    with torch._C._DisableTorchDispatch():
        return [bytes_of([_filled_in(each) for each in part], dtype) for part in parts]


def _carries_data(name: str, size: int, dtype: Any, ranks: int) -> bool:
    if name == "alltoall":
        # No rank knows the sizes of all the parts.
        return dtype in memory.INDEX_TYPES
    return memory.may_keep_data(size * ranks if name in _GATHERING else size, dtype)


def _filled_in(tensor: Any) -> Any:
    if not is_blank(tensor):
        return tensor
    if tensor.dtype in memory.INDEX_TYPES:
        warn_once("the script sends integers that have no data, so other ranks get made-up ones")
    value = math.nan if holds_values(tensor.dtype) else stand_in_of(tensor)
    return torch.tensor(value, device="cpu").to(tensor.dtype).expand(tensor.shape)


def delivering(deliver: Deliver, name: str, inputs: Tensors, outputs: Tensors, *, is_root: bool) -> Deliver:
    """Has the outputs marked as what arrives is. `deliver` writes real bytes into them."""
    if name == "broadcast" and is_root:
        return lambda _: None

    def deliver_and_mark(parts: list[Part]) -> None:
        if not parts:
            return
        own = [each for each in map(stand_in_of, inputs) if each is not None] if name in _COMBINING else []
        if own or any(isinstance(part, Blank) for part in parts):
            for output in outputs:
                make_blank(output, as_type(own[0], output.dtype) if own else usual_stand_in(output.dtype))
            return
        with torch._C._DisableTorchDispatch():
            for output in outputs:
                memory.make_real(output)
            deliver(parts)
            for output in outputs:
                if holds_values(output.dtype) and not output.is_sparse and output.isnan().any():
                    make_blank(output, usual_stand_in(output.dtype))

    return deliver_and_mark
