"""Counts the operations of matrix products, convolutions and attention, by PyTorch's formulas."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from fabriclab.pytorch.line import Line

_aten = torch.ops.aten


def _attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
    """Its four projections, and its two products."""
    width = query.shape[-1]
    return int(4 * width * (query.numel() + key.numel()) + 4 * query.numel() * key.size(-2))


def _encoder_layer(x: Any, *rest: Any, **_: Any) -> int:
    return _attention(x, x) + int(4 * x.numel() * len(rest[13]))


def _recurrent(x: Any, from_input: Any, from_state: Any, *_: Any, **__: Any) -> int:
    return int(2 * (x.numel() // x.shape[-1]) * (from_input.numel() + from_state.numel()))


# Its own table has few of the CPU's kernels.
_FORMULAS = flop_registry | {
    _aten._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        _aten._scaled_dot_product_flash_attention
    ],
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: flop_registry[
        _aten._scaled_dot_product_flash_attention_backward
    ],
    _aten._native_multi_head_attention: _attention,
    _aten._transformer_encoder_layer_fwd: _encoder_layer,
    _aten.mkldnn_rnn_layer: _recurrent,
    _aten.mkldnn_rnn_layer_backward: lambda *args, **_: 2 * _recurrent(*args),
    _aten.addmm_: flop_registry[_aten.addmm],
    _aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
}


class Counting(TorchDispatchMode):
    """PyTorch's own counter takes operators apart, which would change the bits of their results."""

    supports_higher_order_operators = True

    def __init__(self, line: Line) -> None:
        super().__init__()
        self._line = line

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Such a tensor is a shape with no work, or it comes back here as this rank's shard.
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        if isinstance(operator, torch._ops.HigherOrderOperator):
            return operator(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        formula = _FORMULAS.get(getattr(operator, "_overloadpacket", None))
        if formula is None and torch.is_inference_mode_enabled():
            # There, linear and its like arrive whole, where otherwise their products would.
            with self:
                if (parts := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        result = operator(*args, **kwargs)
        if formula and not (args[0].is_meta or args[0].is_nested):
            self._line.operations += int(formula(*args, **kwargs, out_val=result))
        return result
