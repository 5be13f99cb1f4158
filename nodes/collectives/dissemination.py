"""The dissemination barrier: after round k, a rank has heard of 2**k others."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

_NOTHING = np.empty(0, np.uint8)


async def barrier(group: Group) -> None:
    distance = 1
    while distance < group.size:
        group._post((group.rank + distance) % group.size, _NOTHING)
        await group.recv((group.rank - distance) % group.size)
        distance *= 2
