"""Counts the operations of matrix products, convolutions and attention, by PyTorch's formulas."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from fabriclab.pytorch.modes import RealWorkMode
from fabriclab.pytorch.xpu_connection import XpuConnection

_aten = torch.ops.aten
# Among the arguments of a fused encoder layer that follow its input: the first feed-forward weight.
_FEED_FORWARD_WEIGHT = 13


def _attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
    """Multi-head attention has four projections and two products."""
    width = query.shape[-1]
    return int(4 * width * (query.numel() + key.numel()) + 4 * query.numel() * key.size(-2))


def _encoder_layer(x: Any, *rest: Any, **_: Any) -> int:
    hidden_width = len(rest[_FEED_FORWARD_WEIGHT])
    return _attention(x, x) + int(4 * x.numel() * hidden_width)


def _recurrent(x: Any, from_input: Any, from_state: Any, *_: Any, **__: Any) -> int:
    return int(2 * (x.numel() // x.shape[-1]) * (from_input.numel() + from_state.numel()))


def _grouped(left: Any, right: Any, *_: Any, **__: Any) -> int:
    """The experts of an MoE. Where an operand has two dimensions, the groups share it out."""
    groups = len(left) if left.dim() == right.dim() == 3 else 1
    return int(2 * groups * left.size(-2) * left.size(-1) * right.size(-1))


# PyTorch's own table has few of the CPU's kernels.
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
    _aten._grouped_mm: _grouped,
    _aten.addmm_: flop_registry[_aten.addmm],
    _aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
}


class Counting(RealWorkMode):
    """PyTorch's own counter takes operators apart, which would change the bits of their results."""

    def __init__(self, xpu: XpuConnection) -> None:
        super().__init__()
        self._xpu = xpu

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        formula = _FORMULAS.get(getattr(operator, "_overloadpacket", None))
        if formula is None and torch.is_inference_mode_enabled():
            # In inference mode, linear and its like arrive whole, and not as the products that they make.
            with self:
                decomposed = operator.decompose(*args, **kwargs)
            if decomposed is not NotImplemented:
                return decomposed
        result = operator(*args, **kwargs)
        if formula and not (args[0].is_meta or args[0].is_nested):
            self._xpu.operations += int(formula(*args, **kwargs, out_val=result))
        return result
