"""Reductions. Hosts and switches share this code, so that the same order gives the same bits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fabriclab.core.dtypes import Array
from fabriclab.core.errors import ConfigError, suggest

OPS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def parse_op(op: object) -> str:
    name = str(op).lower()
    if name not in OPS:
        raise ConfigError(f"'{op}' is not a reduction; {suggest(name, OPS)}")
    return name


def fold(op: str, operands: Sequence[Array]) -> Array:
    """((a op b) op c) ... as a new array. 16-bit floats are added in fp32 and rounded once."""
    dtype = operands[0].dtype
    combine = OPS[op]
    with np.errstate(all="ignore"):
        # The only reducible types of two bytes are fp16 and bf16.
        total = operands[0].astype(np.float32 if dtype.itemsize == 2 else dtype)
        for operand in operands[1:]:
            combine(total, operand, out=total)
        return total.astype(dtype, copy=False)
