"""A checked mixture-of-experts layer: where tokens go, and what dispatch and combine must return."""

from __future__ import annotations

from collections.abc import Awaitable
from functools import lru_cache
from typing import Any

import numpy as np

from fabriclab.core.rng import generator
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.workloads.checked_data import MovedData
from fabriclab.numerics.dtypes import Array, dtype_named

_LARGEST = 25
# Every integer up to this is exact in bf16.
_EXACT = 256


# Every rank needs all the routes, so packed ranks share them.
@lru_cache(maxsize=4)
def routes_for(seed: int, step: int, tokens: int, experts: int, top_k: int, skew: float) -> Array:
    """Different experts for each token. The nth most popular is drawn in proportion to n ** -skew."""
    rng = generator(seed, "routing", step)
    widths = np.maximum(2.0**40 * np.arange(1, experts + 1) ** -float(skew), 1).astype(np.int64)
    starts = widths.cumsum() - widths
    chosen = np.empty((tokens, 0), np.int64)
    for _ in range(top_k):
        # A point in what the earlier choices leave, which then steps over each of those.
        points = rng.integers(widths.sum() - widths[chosen].sum(axis=1))
        for taken in np.sort(chosen, axis=1).T:
            points += widths[taken] * (points >= starts[taken])
        chosen = np.column_stack([chosen, np.searchsorted(starts, points, side="right") - 1])
    routes: Array = generator(seed, "popularity").permutation(experts)[chosen]
    routes.flags.writeable = False
    return routes


class Layer:
    """Expert e adds e mod 4 to a token, and weights are 1 or -1, so that every sum is exact."""

    def __init__(
        self, xpu: Xpu, step: int, routes: Array, experts: int, hidden: int, dtype: str, algo: str | None
    ) -> None:
        """`routes` has a row for each token of every rank."""
        tokens = len(routes) // xpu.size
        top_k = routes.shape[1]
        self._xpu = xpu
        self._routes = routes
        self._experts = experts
        self._algo = algo
        self._dtype = dtype_named(dtype)
        largest = max(2, min(_LARGEST, _EXACT // top_k - 3))
        self._data = MovedData(xpu._seed, step, hidden, dtype, len(routes), largest)
        self._own = range(xpu.rank * tokens, (xpu.rank + 1) * tokens)
        self._weights = generator(xpu._seed, "weights", step, xpu.rank).choice([-1.0, 1.0], (tokens, top_k))

    def dispatch(self) -> Awaitable[Any]:
        tokens = self._data.pieces(self._own)
        return self._xpu.dispatch(tokens, self._routes[self._own], self._experts, self._algo)

    def dispatched(self) -> Array:
        token, slot = np.nonzero(self._routes * self._xpu.size // self._experts == self._xpu.rank)
        return _sorted_rows(self._data.pieces(token), self._routes[token, slot])

    @staticmethod
    def tidy_dispatched(got: Any) -> Array:
        return _sorted_rows(got.tokens, got.experts)

    def combine(self, got: Any) -> Awaitable[Array]:
        outputs = (got.tokens.astype(np.float32) + got.experts[:, None] % 4).astype(self._dtype)
        return self._xpu.combine(outputs, got, self._weights, self._algo)

    def combined(self) -> Array:
        tokens = self._data.pieces(self._own).astype(np.float32)
        added = (self._weights * (self._routes[self._own] % 4)).sum(axis=1, keepdims=True)
        total: Array = tokens * self._weights.sum(axis=1, keepdims=True) + added + 0.0
        return total.astype(self._dtype)

    def tidy_combined(self, y: Any) -> Any:
        """Adding 0 turns -0 into 0, which is all that the order of these exact sums can change."""
        return y + self._dtype.type(0)


def _sorted_rows(tokens: Array, experts: Array) -> Array:
    """Rows of the expert and the token's bytes, in an order that does not depend on the algorithm."""
    columns = (np.asarray(experts, np.int64)[:, None], np.asarray(tokens))
    rows = np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in columns], axis=1)
    return rows[sorted(range(len(rows)), key=lambda row: rows[row].tobytes())]
