"""Counts the operations of matrix products, convolutions and attention, by PyTorch's formulas."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fabriclab.pytorch.line import Line

_aten = torch.ops.aten
# It has formulas for attention only under the names of the GPU's kernels.
_FORMULAS = flop_registry | {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        _aten._scaled_dot_product_flash_attention
    ],
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _aten._scaled_dot_product_flash_attention_backward
    ],
}


class Counting(TorchDispatchMode):
    """PyTorch's own counter takes operators apart, which would change the bits of their results."""

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Such a tensor is a shape with no work, or it comes back here as this rank's shard.
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        formula = _FORMULAS.get(getattr(operator, "_overloadpacket", None))
        if formula is None and torch.is_inference_mode_enabled():
            # There, linear and its like arrive whole, where otherwise their products would.
            with self:
                if (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        result = operator(*args, **kwargs)
        if formula and not args[0].is_meta:
            self._line.operations += int(formula(*args, **kwargs, out_val=result))
        return result
