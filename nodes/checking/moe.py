"""A checked mixture-of-experts layer: where tokens go, and what dispatch and combine must return."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from fabriclab.core.rng import generator
from fabriclab.nodes.checking.data import MovedData
from fabriclab.numerics.blank_array import BlankArray
from fabriclab.numerics.dtypes import Array, dtype_named

_LARGEST_ELEMENT = 25
# Every integer up to this is exact in bf16.
_EXACT_IN_BF16 = 256
# An expert adds its number modulo this to a token.
_ADDENDS = 4


# Every rank needs all the routes, so the ranks of one process share them.
@lru_cache(maxsize=4)
def routes_for(seed: int, step: int, tokens: int, experts: int, top_k: int, skew: float) -> Array:
    """Different experts for each token. The nth most popular is drawn in proportion to n ** -skew.

    The experts lie side by side on a line, each as wide as it is popular, and a choice is a point on it.
    """
    rng = generator(seed, "routing", step)
    widths = np.maximum(2.0**40 * np.arange(1, experts + 1) ** -float(skew), 1).astype(np.int64)
    starts = widths.cumsum() - widths
    chosen = np.empty((tokens, 0), np.int64)
    for _ in range(top_k):
        # The point is drawn on what the earlier choices leave of the line, and then moved past each of them.
        points = rng.integers(widths.sum() - widths[chosen].sum(axis=1))
        for taken in np.sort(chosen, axis=1).T:
            points += np.where(points >= starts[taken], widths[taken], 0)
        chosen = np.column_stack([chosen, np.searchsorted(starts, points, side="right") - 1])
    routes: Array = generator(seed, "popularity").permutation(experts)[chosen]
    routes.flags.writeable = False
    return routes


class MoeLayer:
    """One rank's part. Expert e adds e mod 4 to a token, and weights are 1 or -1, so every sum is exact."""

    def __init__(
        self,
        *,
        seed: int,
        step: int,
        rank: int,
        ranks: int,
        routes: Array,
        experts: int,
        hidden: int,
        dtype: str,
        is_blank: bool = False,
    ) -> None:
        """`routes` has a row for each token of every rank."""
        tokens = len(routes) // ranks
        top_k = routes.shape[1]
        self._rank = rank
        self._ranks = ranks
        self._routes = routes
        self._experts = experts
        self._dtype = dtype_named(dtype)
        # An element, with the most that an expert adds to it, must stay exact when summed over the choices.
        largest = max(2, min(_LARGEST_ELEMENT, _EXACT_IN_BF16 // top_k - (_ADDENDS - 1)))
        self._data = MovedData(
            seed=seed,
            step=step,
            count=hidden,
            dtype=dtype,
            chunks=len(routes),
            largest=largest,
            is_blank=is_blank,
        )
        self._own_tokens = range(rank * tokens, (rank + 1) * tokens)
        self._weights = generator(seed, "weights", step, rank).choice([-1.0, 1.0], (tokens, top_k))

    def dispatch_arguments(self) -> tuple[Array, Array, int]:
        """This rank's tokens, the experts that each chooses, and the number of experts."""
        return self._data.chunks(self._own_tokens), self._routes[self._own_tokens], self._experts

    def dispatched(self) -> Array:
        """What dispatch must bring to this rank."""
        expert_ranks = self._routes * self._ranks // self._experts
        token, choice = np.nonzero(expert_ranks == self._rank)
        return _sorted_rows(self._data.chunks(token), self._routes[token, choice])

    @staticmethod
    def normalise_dispatched(got: Any) -> Array:
        return _sorted_rows(got.tokens, got.experts)

    def combine_arguments(self, got: Any) -> tuple[Array, Any, Array]:
        """What this rank's experts make of the tokens in `got`, `got` itself, and the weights."""
        if isinstance(got.tokens, BlankArray):
            return np.empty_like(got.tokens), got, self._weights
        outputs = got.tokens.astype(np.float32) + got.experts[:, None] % _ADDENDS
        return outputs.astype(self._dtype), got, self._weights

    def combined(self) -> Array:
        """What combine must give this rank."""
        tokens = self._data.chunks(self._own_tokens)
        if isinstance(tokens, BlankArray):
            return tokens
        tokens = tokens.astype(np.float32)
        addends = self._routes[self._own_tokens] % _ADDENDS
        added = (self._weights * addends).sum(axis=1, keepdims=True)
        total: Array = tokens * self._weights.sum(axis=1, keepdims=True) + added + 0.0
        return total.astype(self._dtype)

    def normalise_combined(self, y: Any) -> Any:
        """Adding 0 turns -0 into 0, which is all that the order of these exact sums can change."""
        return y if isinstance(y, BlankArray) else y + self._dtype.type(0)


def _sorted_rows(tokens: Array, experts: Array) -> Array:
    """Rows of the expert and the token's bytes, in an order that does not depend on the algorithm."""
    if isinstance(tokens, BlankArray):
        return np.sort(np.asarray(experts, np.int64))
    columns = (np.asarray(experts, np.int64)[:, None], np.asarray(tokens))
    rows = np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in columns], axis=1)
    return rows[sorted(range(len(rows)), key=lambda row: rows[row].tobytes())]
