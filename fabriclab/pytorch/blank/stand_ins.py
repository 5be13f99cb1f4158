"""What is made up in place of results that would take a blank's data.

Floats stand at 1 whatever is done to them, so that no loss overflows in a long run. Tests of them, such as
`isnan(x).any()` and `loss > 0`, get the answers that 1 gives. A choice among blank scores is made in turn, so
the tokens of an MoE spread evenly over its experts, and its counts and split sizes are real and agree.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from fabriclab.pytorch.blank.memory import StandIn, holds_values, stand_in_of, usual_stand_in

_aten = torch.ops.aten
# These pass on the stand-in of the argument at this place, so that a flag survives being made a float.
_COPIES = {_aten._to_copy: 0, _aten.clone: 0, _aten.copy_: 1, _aten.fill_: 1, _aten.stack: 0, _aten.cat: 0}
_SUMMARIES = {_aten.any, _aten.all, _aten.sum, _aten.max, _aten.min, _aten.amax, _aten.amin}
# Where the axis is among the arguments of each operator that chooses, and its default.
_AXES = {
    _aten.topk.default: (2, -1),
    _aten.sort.default: (1, -1),
    _aten.sort.stable: (1, -1),
    _aten.max.dim: (1, None),
    _aten.min.dim: (1, None),
    _aten.argmax.default: (1, None),
    _aten.argmin.default: (1, None),
    _aten.multinomial.default: (3, -1),
}
CHOICES = _AXES.keys()


def as_type(value: StandIn, dtype: Any) -> StandIn:
    if dtype == torch.bool:
        return bool(value)
    return float(value) if holds_values(dtype) else int(value)


def stand_in_after(operator: Any, args: Any, kwargs: dict[str, Any], dtype: Any) -> StandIn:
    """That of the operator's result of this type."""
    family = operator.overloadpacket
    if family in _COPIES or (family in _SUMMARIES and len(args) == 1):
        source = args[_COPIES.get(family, 0)]
        if isinstance(source, list | tuple):
            source = source[0]
        if isinstance(source, torch.Tensor) and (stand_in := stand_in_of(source)) is not None:
            return as_type(stand_in, dtype)
    if holds_values(dtype):
        return usual_stand_in(dtype)
    if family in _SUMMARIES and (stand_in := stand_in_of(args[0])) is not None:
        return as_type(stand_in, dtype)
    if torch.Tag.pointwise in operator.tags and dtype == torch.bool:
        args, kwargs = tree_map_only(torch.Tensor, _one_element, (args, kwargs))
        return bool(operator(*args, **kwargs))
    return usual_stand_in(dtype)


def _one_element(tensor: Any) -> Any:
    stand_in = stand_in_of(tensor)
    if stand_in is None:
        stand_in = tensor[(0,) * tensor.dim()].item() if tensor.numel() else 0
    return torch.tensor([stand_in], device="cpu").to(tensor.dtype)


def indices_in_turn(operator: Any, args: Any, kwargs: dict[str, Any], shape: tuple[int, ...]) -> Any:
    """Each row takes the next few candidates. It keeps no state, so a recomputed layer chooses as before."""
    scores = args[0]
    place, default = _AXES[operator]
    axis = args[place] if len(args) > place else kwargs.get("dim", default)
    if axis is None or not scores.dim() or not scores.numel():
        return torch.zeros(shape, dtype=torch.int64, device="cpu")
    candidates = scores.size(axis)
    turns = torch.arange(torch.Size(shape).numel(), device="cpu")
    if len(shape) < scores.dim():
        return (turns % candidates).view(shape)
    rows = list(shape)
    chosen = rows.pop(axis)
    turns = turns.view(-1, chosen)
    if chosen == candidates:
        # A router may sort all its experts and take the first few, so each row starts at another.
        turns = turns + torch.arange(len(turns), device="cpu")[:, None]
    return (turns % candidates).view(*rows, chosen).movedim(-1, axis).contiguous()
