"""What our dispatch modes have in common."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

_DTYPE_OF_A_NUMBER = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def has_wrappers(types: Any) -> bool:
    """A wrapper, such as a DTensor, is left to do the operator. Its shard then comes back to the mode."""
    return any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types)


@functools.cache
def _places_that_need_tensors(operator: Any) -> list[int]:
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return []
    if torch._C._should_allow_numbers_as_tensors(operator._opname):
        return []
    return [place for place, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"]


def with_tensors_for_numbers(operator: Any, args: Any) -> Any:
    """`torch.jit` keeps a number as a tensor. A mode is given the number, which few operators take back."""
    for place in _places_that_need_tensors(operator):
        if place < len(args) and (dtype := _DTYPE_OF_A_NUMBER.get(type(args[place]))):
            args = (*args[:place], torch.scalar_tensor(args[place], dtype=dtype), *args[place + 1 :])
    return args


class RealWorkMode(TorchDispatchMode):
    """Sees the operators that work on this rank's own tensors, and not those on shapes or whole graphs."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        if isinstance(operator, torch._ops.HigherOrderOperator):
            return operator(*args, **kwargs)
        if has_wrappers(types):
            return NotImplemented
        return self.run(operator, with_tensors_for_numbers(operator, args), kwargs)

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
