"""The parts of a script's calls as arrays, and back. At `--fidelity timing` most have only a length."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence

import numpy as np

from fabriclab.core.payload import Blank
from fabriclab.model.settings import FabricPlan
from fabriclab.nodes.script.messages import Part
from fabriclab.numerics.blank_array import BlankArray
from fabriclab.numerics.dtypes import Array, DType, elements_of

# Frame by frame, a call of this much from each of a few ranks takes about a minute.
_BYTES_WORTH_BURSTS = 16 * 2**20


def array_of(part: Part, dtype: DType) -> Array:
    return elements_of(part, dtype) if isinstance(part, Blank) else np.frombuffer(part, dtype)


def part_of(array: Array) -> Part:
    return Blank(array.nbytes) if isinstance(array, BlankArray) else array.tobytes()


def suggest_bursts(parts: Sequence[Part], fabric: FabricPlan) -> None:
    """Nothing knows a script's sizes before it makes its calls, so this cannot be said any sooner."""
    size = sum(len(part) for part in parts if isinstance(part, Blank))
    if size >= _BYTES_WORTH_BURSTS and all(each.transport.bursts.largest == 1 for each in fabric.networks):
        _suggest_bursts_once()


@functools.cache
def _suggest_bursts_once() -> None:
    sys.stderr.write(
        "warning: the script's calls are large and go frame by frame, so a step may take hours; "
        "run it in bursts, with --set transport.burst=auto\n"
    )
