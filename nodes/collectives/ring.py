"""Ring algorithms: each rank talks only to its two neighbours."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fabriclab.core.arithmetic import fold
from fabriclab.core.dtypes import Array

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group


async def allreduce(group: Group, x: Array, op: str) -> Array:
    """Piece p is added up round the ring from rank p on, then passed round again. Overwrites `x`."""
    size, rank = group.size, group.rank
    after, before = (rank + 1) % size, (rank - 1) % size
    pieces = np.array_split(x.reshape(-1), size)
    for step in range(2 * (size - 1)):
        group._post(after, pieces[(rank - step) % size])
        arrived = await group.recv(before)
        piece = pieces[(rank - step - 1) % size]
        piece[:] = fold(op, [arrived, piece]) if step < size - 1 else arrived
    return x
