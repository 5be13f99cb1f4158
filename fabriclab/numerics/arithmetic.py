"""Reductions. Hosts and switches share this code, so that the same order gives the same bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.numerics.blank_array import BlankArray
from fabriclab.numerics.dtypes import Array, DType
from fabriclab.numerics.miscomputing import perhaps_spoiled

OPS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "avg": np.add,
}


def parse_op(op: object) -> str:
    name = str(op).lower()
    if name not in OPS:
        raise ConfigError(f"'{op}' is not a reduction; {suggest(name, OPS)}")
    return name


def wide_type(dtype: DType, op: str) -> DType:
    """The type of partial results: fp32 for narrower floats, and room for the sum behind an integer mean."""
    if dtype.kind not in "iu":
        return np.dtype(np.float32) if dtype.itemsize < 4 else dtype
    if op != "avg":
        return dtype
    item_size = 4 if dtype.itemsize == 1 else 8
    return np.dtype(f"{dtype.kind}{item_size}")


def addend_type(dtype: DType) -> DType:
    """The type in which hosts add up a mean: wider where the sum would soon overflow."""
    has_small_range = dtype.kind in "iu" or dtype == np.float16 or dtype.itemsize == 1
    return wide_type(dtype, "avg") if has_small_range else dtype


def accumulate(op: str, operands: Sequence[Array], wide: DType) -> Array:
    """((a op b) op c) ... as a new array of the type `wide`."""
    combine = OPS[op]
    total = operands[0].astype(wide)
    if isinstance(total, BlankArray):
        return total
    with np.errstate(all="ignore"):
        for operand in operands[1:]:
            combine(total, operand, out=total)
    return total


def finish(op: str, total: Array, dtype: DType, ranks: int) -> Array:
    """Divides a mean, integers towards zero, and rounds once to `dtype`."""
    if isinstance(total, BlankArray):
        return total.astype(dtype)
    with np.errstate(all="ignore"):
        if op == "avg" and total.dtype.kind in "iu":
            total = np.asarray((total - np.fmod(total, ranks)) // ranks)
        elif op == "avg":
            total = np.asarray(total.astype(wide_type(total.dtype, op), copy=False) / ranks)
        return total.astype(dtype, copy=False)


def fold(op: str, operands: Sequence[Array]) -> Array:
    """A new array: the operands combined from left to right. Narrow floats are combined in fp32."""
    op = parse_op(op)
    dtype = operands[0].dtype
    total = accumulate(op, operands, wide_type(dtype, op))
    return perhaps_spoiled(op, finish(op, total, dtype, len(operands)), len(operands))


def weighted_sum(operands: Sequence[Array], weights: Sequence[float]) -> Array:
    if isinstance(operands[0], BlankArray):
        return operands[0]
    dtype = operands[0].dtype
    wide = wide_type(dtype, "sum")
    with np.errstate(all="ignore"):
        terms = [
            each.astype(wide) * wide.type(weight) for each, weight in zip(operands, weights, strict=True)
        ]
    total = finish("sum", accumulate("sum", terms, wide), dtype, len(terms))
    return perhaps_spoiled("sum", total, len(terms))


def fold_branches(op: str, branches: Sequence[Sequence[Array]]) -> Array:
    """What a tree of engines computes: each branch from left to right, and then the branches."""
    dtype = branches[0][0].dtype
    wide = wide_type(dtype, op)
    total = accumulate(op, [accumulate(op, branch, wide) for branch in branches], wide)
    operands = sum(map(len, branches))
    return perhaps_spoiled(op, finish(op, total, dtype, operands), operands)
