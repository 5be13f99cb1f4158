"""Where the tokens of all ranks go, which is all that the phases of a dispatch or a combine need of them."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np

from fabriclab.nodes.collectives.collective import MOE_TOP_K, token_shape
from fabriclab.nodes.collectives.kinds import checked_routes
from fabriclab.nodes.collectives.moe import NO_EXPERT, record_bytes
from fabriclab.numerics.dtypes import Array, item_size

# The built-in dispatch and combine draw this many choices at most. Beyond that, those are a sample.
_MOST_ROUTES = 2**20


class Tokens(NamedTuple):
    """Where the tokens of a dispatch go, and so where the outputs of its combine come from."""

    # The rank of each chosen expert, by the token's own rank, the token and the choice.
    expert_ranks: Array
    # The bytes of a token as it is dispatched, and of an expert's output for it.
    record_bytes: int = 0
    row_bytes: int = 0
    # How many tokens each of these stands for, if they are a sample.
    weight: float = 1

    @classmethod
    def routed(cls, routes: Array, *, ranks: int, experts: int, hidden: int, dtype: str) -> Self:
        """`routes` has the experts of each token of every rank."""
        top_k = routes.shape[1]
        row_bytes = hidden * item_size(dtype)
        expert_ranks = (routes * ranks // experts).reshape(ranks, len(routes) // ranks, top_k)
        return cls(expert_ranks, record_bytes(row_bytes, top_k=top_k, num_experts=experts), row_bytes)

    def rows_held(self) -> Array:
        """By rank: the choices of its experts, for each of which it has a row after the dispatch."""
        return self.weight * np.bincount(self.expert_ranks.ravel(), minlength=len(self.expert_ranks))

    def choices(self, place_of: Array) -> Array:
        """By source and place: the choices of an expert there. `place_of` gives each rank's place."""
        return self._tally(place_of[self.expert_ranks], int(place_of.max()) + 1)

    def wanted(self, place_of: Array) -> Array:
        """By source and place: the tokens that chose any expert there."""
        return self._tally(without_repeats(place_of[self.expert_ranks]), int(place_of.max()) + 1)

    def _tally(self, chosen: Array, places: int) -> Array:
        sources = len(chosen)
        cells = np.arange(sources)[:, None, None] * places + chosen
        counts = np.bincount(cells[chosen != NO_EXPERT], minlength=sources * places)
        tally: Array = self.weight * counts.reshape(sources, places)
        return tally


def without_repeats(chosen: Array) -> Array:
    """Leaves one of each token's equal choices, and makes the others `NO_EXPERT`."""
    ordered = np.sort(chosen, axis=-1)
    later = ordered[..., 1:]
    later[later == ordered[..., :-1]] = NO_EXPERT
    return ordered


def _tokens_drawn(ranks: int) -> int:
    """The most that are drawn for each rank."""
    return max(1, _MOST_ROUTES // (ranks * MOE_TOP_K))


def is_sampled(ranks: int, count: int) -> bool:
    tokens, _ = token_shape(count)
    return tokens > _tokens_drawn(ranks)


def checked_tokens(seed: int, step: int, *, ranks: int, count: int, dtype: str) -> Tokens:
    """Those of one step of the built-in dispatch or combine, where each rank has `count` elements."""
    tokens, hidden = token_shape(count)
    drawn = min(tokens, _tokens_drawn(ranks))
    routes, experts = checked_routes(seed, step, ranks=ranks, tokens=drawn)
    sample = Tokens.routed(routes, ranks=ranks, experts=experts, hidden=hidden, dtype=dtype)
    return sample._replace(weight=tokens / drawn) if drawn < tokens else sample
