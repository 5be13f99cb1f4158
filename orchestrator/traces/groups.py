"""Ranks as a grid, and the groups along its axes."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.orchestrator.traces.reading import Reading

_MAX_DIMS = 10


def groups_along(dims: Sequence[int], axes: Collection[int]) -> list[list[int]]:
    """The groups of ranks that differ only on these axes. Neighbouring ranks differ on axis 0."""
    grid = np.arange(math.prod(dims)).reshape(dims, order="F")
    outermost_first = range(len(dims) - 1, -1, -1)
    between = [axis for axis in outermost_first if axis not in axes]
    within = [axis for axis in outermost_first if axis in axes]
    size = math.prod(dims[axis] for axis in within)
    groups: list[list[int]] = grid.transpose(between + within).reshape(-1, size).tolist()
    return groups


def network_dims(reading: Reading, ranks: int) -> list[int]:
    """The dimensions of ASTRA-sim's network, which its workloads name but do not give."""
    if reading.given.has_param("dims"):
        return reading.given.param("dims", partial(_parse_dims, ranks=ranks), None)
    first = reading.server_size
    if not first or not 1 < first < ranks or ranks % first:
        first = max(each for each in range(1, math.isqrt(ranks) + 1) if ranks % each == 0)
    dims = f"{first}x{ranks // first}"
    reading.warnings.append(
        f"its groups follow the network's dimensions, which it does not give; they are taken as {dims}. "
        f"Give them, as in {reading.as_params(dims=dims)}"
    )
    return [first, ranks // first]


def _parse_dims(value: object, ranks: int) -> list[int]:
    parts = value if isinstance(value, list | tuple) else re.split(r"[x*,]", str(value).lower())
    dims = [whole_number(part, 1, ranks) for part in parts]
    if len(dims) > _MAX_DIMS or math.prod(dims) != ranks:
        raise ConfigError(
            f"expected up to {_MAX_DIMS} sizes, as in 1x{ranks}, whose product is {ranks} ranks"
        )
    return dims
