"""Attention: the choice of kernel, flex_attention, and the ring of context parallelism."""

from __future__ import annotations

from typing import Any

import torch

from fabriclab.pytorch.gpu.imports import on_import
from fabriclab.pytorch.gpu.views import giving

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_SEQUENCE_DIM = 2


def provide_attention() -> None:
    # A script may allow only kernels that the CPU lacks, so the CPU's two always stay allowed.
    allow_math = torch._C._set_sdp_use_math
    allow_flash = torch._C._set_sdp_use_flash
    torch._C._set_sdp_use_math = lambda _: allow_math(True)
    torch._C._set_sdp_use_flash = lambda _: allow_flash(True)
    on_import("torch.nn.attention.flex_attention", _allow_flex_attention)
    on_import("torch.nn.attention.bias", _allow_causal_biases)
    on_import("torch.distributed.tensor.experimental._context_parallel._attention", _provide_ring)


def _allow_flex_attention(flex_attention: Any) -> None:
    """Uncompiled, it has a backward pass on the CPU too."""
    flex_attention._validate_device = giving(None)
    flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = True


def _allow_causal_biases(bias: Any) -> None:
    """Such a bias is a tensor with no data, which PyTorch cannot make while a dispatch mode is on."""

    def make(kind: Any, *_: Any, **__: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            return torch.Tensor.__new__(kind)

    bias.CausalBias.__new__ = make


def _provide_ring(ring: Any) -> None:
    """PyTorch passes keys and values round the ranks for any kernel, but lists only those of GPUs."""

    def attend(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        names = [argument.name for argument in operator._schema.arguments]
        given: dict[str, Any] = {"is_causal": False, **dict(zip(names, args, strict=False)), **kwargs}
        query = given["query"]
        if given.pop("attn_mask", None) is not None:
            raise NotImplementedError("context parallelism takes no attn_mask; use is_causal")
        for name, value in given.items():
            if isinstance(value, ring.DTensor):
                given[name] = value.redistribute(placements=query.placements)._local_tensor
        mesh = query.device_mesh
        if operator is _FORWARD:
            results = ring._templated_ring_attention(mesh.get_group(), _SEQUENCE_DIM, operator, **given)
        else:
            results = ring._templated_ring_attention_backward(
                mesh.get_group(), _SEQUENCE_DIM, operator, grad_out_name="grad_out", **given
            )
        return tuple(ring.DTensor.from_local(each, mesh, query.placements) for each in results)

    ring.custom_ops.update({_FORWARD: attend, _BACKWARD: attend})
