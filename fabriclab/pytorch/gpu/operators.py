"""Operators that take more types on a GPU than on the CPU. Each substitute gets the real operator first."""

from __future__ import annotations

from typing import Any

import torch

from fabriclab.pytorch.gpu.views import Function


def _product(multiply: Function, *factors: Any, out_dtype: Any = None, **options: Any) -> Any:
    """Only CUDA multiplies into a wider type, and widening the factors first gives the same."""
    if isinstance(factors[-1] if factors else None, torch.dtype):
        factors, out_dtype = factors[:-1], factors[-1]
    if out_dtype is not None:
        factors = tuple(each.to(out_dtype) for each in factors)
    return multiply(*factors, **options)


def _histogram(count: Function, input: Any, *arguments: Any, **options: Any) -> Any:
    """An MoE's router counts the tokens of each expert so, and only CUDA counts integers."""
    if input.is_floating_point():
        return count(input, *arguments, **options)
    return count(input.double(), *arguments, **options).to(input.dtype)


def _lstm(run: Function, *arguments: Any, **options: Any) -> Any:
    """Under autocast, oneDNN's kernel fails on a host that lacks instructions for half precision."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(was_enabled and not torch.is_autocast_enabled("cpu"))
    try:
        return run(*arguments, **options)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


SUBSTITUTES: dict[Any, Function] = {
    **dict.fromkeys((torch.mm, torch.bmm, torch.addmm, torch.baddbmm), _product),
    torch.histc: _histogram,
    torch.Tensor.histc: _histogram,
    torch.lstm: _lstm,
}
