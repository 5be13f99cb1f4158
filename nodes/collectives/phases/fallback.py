"""The phases in which the xPUs finish a collective that the engines have failed, or have no tree for.

An xPU asks itself as it asks any other, so its own part takes its host link too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fabriclab.nodes.collectives.fallback import MIN_PART_BYTES
from fabriclab.nodes.collectives.phases.call import Call
from fabriclab.nodes.collectives.phases.phase import Exchange, Flows, Phase, between
from fabriclab.numerics.dtypes import Array


def _requests_for(replies: Flows) -> Exchange:
    return Exchange(replies.backwards()._replace(sizes=np.zeros(len(replies.sizes))), has_step_cost=False)


def fetch(inputs: Flows) -> Iterator[Phase]:
    """Each receiver asks for what it is to get."""
    yield _requests_for(inputs)
    yield Exchange(inputs, has_step_cost=False)


def from_all(call: Call, sizes: Array) -> Iterator[Phase]:
    """Every rank fetches from every one. `sizes` are by sender and receiver."""
    return fetch(between(call.xpus[:, :, None], call.xpus[:, None, :], sizes, loops_back=True))


def reduction(call: Call, starts: Array, ends: Array) -> Iterator[Phase]:
    """Each rank wants the result's bytes from its start to its end, and asks the owners of those parts."""
    part_bytes = max(call.chunk, MIN_PART_BYTES)
    parts = min(call.ranks, math.ceil(call.size / part_bytes))
    edges = np.minimum(np.arange(parts + 1) * part_bytes, call.size)
    sizes = np.diff(edges)
    # By rank and part. Edges are not whole numbers, so an overlap of under half a byte is none.
    is_wanted = np.minimum(ends[:, None], edges[1:]) - np.maximum(starts[:, None], edges[:-1]) >= 0.5
    wants_nothing = ~is_wanted.any(axis=1)
    if wants_nothing.any():
        # Those ask for an empty part, which shows that all have made the call.
        sizes = np.append(sizes, 0)
        is_wanted = np.column_stack([is_wanted, wants_nothing])
    # The owners rotate from call to call, so a rank seldom owns the part that it wants.
    owners = call.ahead(1)[:, None, np.arange(len(sizes)) % call.ranks]
    members = call.xpus[:, :, None]
    results = between(owners, members, sizes, counts=is_wanted, loops_back=True)
    yield _requests_for(results)
    yield from fetch(between(members, owners, sizes, loops_back=True))
    yield Exchange(results, has_step_cost=False)
