"""Tensors as the fabric's types and bytes, and back."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fabriclab.core.rng import stable_hash
from fabriclab.pytorch.work import CallFailed

_NAMES = {
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.uint64: "uint64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_OPS = {"SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
# On booleans held as 0 and 1, a sum is an OR and a product an AND.
_AS_LOGIC = {"sum": "max", "prod": "min", "min": "min", "max": "max"}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_MOST_LISTED = 4


def name_of(dtype: Any) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def is_native(dtype: Any) -> bool:
    """Whether the fabric knows this type. Any other is moved as its bytes."""
    return dtype in _NAMES


def layout_of(tensors: Sequence[Any]) -> str:
    """Their lengths and types in words, which are short however many there are."""
    words = [f"{each.numel()} x {name_of(each.dtype)}" for each in tensors]
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED:] = [f"{len(words) - _MOST_LISTED} more (hash {stable_hash(*words):x})"]
    return ", ".join(words)


def require_sizes(outputs: Sequence[Any], elements: int, name: str) -> None:
    for output in outputs:
        if output.numel() != elements:
            raise CallFailed(
                f"CollectiveMismatch: {name} gives {elements:,} elements, "
                f"and its output takes {output.numel():,}"
            )


def op_name(options: Any) -> str:
    """PyTorch's name for the op in a call's options, which may also be the bare op, or None."""
    op = getattr(options, "reduceOp", options)
    return "SUM" if op is None else str(getattr(op, "op", op).name)


def factor_of(options: Any) -> Any:
    """What PREMUL_SUM multiplies this rank's inputs by: a number, or a tensor of one element."""
    _, factor = getattr(options, "reduceOp", options).__getstate__()
    return factor.reshape(()) if isinstance(factor, torch.Tensor) else factor


def reducible(dtype: Any, op: str) -> tuple[Any, str]:
    """The type in which the fabric reduces it, and by which of its ops."""
    if op not in _OPS:
        raise NotImplementedError(f"fabriclab has no ReduceOp.{op} here; use {', '.join(_OPS)}")
    if dtype == torch.bool and _OPS[op] in _AS_LOGIC:
        return torch.uint8, _AS_LOGIC[_OPS[op]]
    if dtype not in (*_NAMES, torch.int16):
        raise NotImplementedError(f"fabriclab cannot reduce {dtype} by {op}; convert it to float32 first")
    wire_type = torch.int32 if dtype == torch.int16 else dtype
    return wire_type, _OPS[op]


def bytes_of(tensors: Sequence[Any], dtype: Any = None) -> bytes:
    """The tensors one after another, in `dtype` if that is given."""
    for tensor in tensors:
        if tensor.device.type != "cpu" or tensor.layout != torch.strided:
            raise NotImplementedError(
                f"fabriclab moves dense CPU tensors, not {tensor.layout} on {tensor.device}"
            )
    sizes = [each.numel() * (dtype or each.dtype).itemsize for each in tensors]
    parts = [bytearray(size) for size in sizes]
    # They are copied into memory of our own, since a tensor that numpy has seen can never be resized.
    for tensor, part in zip(tensors, parts, strict=True):
        if part:
            torch.frombuffer(part, dtype=dtype or tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return b"".join(parts)


def from_bytes(data: bytes, dtype: Any) -> Any:
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)


def fill(tensors: Sequence[Any], data: bytes, dtype: Any = None) -> None:
    """The reverse of `bytes_of`."""
    start = 0
    for tensor in tensors:
        size = tensor.numel() * (dtype or tensor.dtype).itemsize
        write(tensor, from_bytes(data[start : start + size], dtype or tensor.dtype))
        start += size


def write(tensor: Any, values: Any) -> None:
    """Writes as a backend in C++ does, unseen by autograd."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values.view(tensor.shape))


def folded(data: bytes, like: Any, op: str, ranks: int) -> Any:
    """A bitwise op over every rank's copy."""
    return functools.reduce(BITWISE[op], from_bytes(data, like.dtype).view(ranks, like.numel()))


def overlap(one: Any, other: Any) -> bool:
    """Whether the two may share memory."""
    if one.is_sparse or other.is_sparse or not (one.numel() and other.numel()):
        return one is other
    return bool(_address(one) < _end_address(other) and _address(other) < _end_address(one))


def _address(tensor: Any) -> int:
    """The tensor's own `data_ptr` would wait for the side streams that use it."""
    return int(tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.element_size())


def _end_address(tensor: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _address(tensor) + int((last + 1) * tensor.element_size())
