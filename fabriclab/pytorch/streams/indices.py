"""Guards the operators that read a tensor of indices before any dispatch mode sees them.

PyTorch builds these from other operators, and a mode sees only those. By then the indices have been read.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from fabriclab.pytorch.streams.accesses import is_plain
from fabriclab.pytorch.streams.scheduler import Scheduler

_aten = torch.ops.aten
# Each with the place of its indices among its arguments.
_READERS = {
    _aten.sparse_coo_tensor.indices: 0,
    _aten.tensor_split.tensor_indices_or_sections: 1,
    _aten._pad_packed_sequence.default: 1,
    _aten.lstm.data: 1,
    _aten.gru.data: 1,
    _aten.rnn_tanh.data: 1,
    _aten.rnn_relu.data: 1,
}
# Its kernels last as long as it does.
_library = torch.library.Library("aten", "IMPL")


def guard_indices(scheduler: Scheduler) -> None:
    for operator in _READERS:
        _library.impl(operator, functools.partial(_run_when_known, scheduler, operator), "AutogradCPU")


def _run_when_known(scheduler: Scheduler, operator: Any, *args: Any, **kwargs: Any) -> Any:
    indices = args[_READERS[operator]]
    if not is_plain(indices):
        # A fake tensor, for one, needs PyTorch's version in Python, which is not the usual one.
        return operator.decompose(*args, **kwargs)
    if scheduler.is_on:
        scheduler.wait_for_values([indices])
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
