"""A mixture-of-experts layer: tokens are dispatched to their experts, and the outputs combined."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Self

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import parse_clock_time
from fabriclab.core.wording import count
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.checking.compare import require_equal
from fabriclab.nodes.checking.moe import MoeLayer, routes_for
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import COMBINE, DISPATCH
from fabriclab.nodes.collectives.phases.tokens import Tokens
from fabriclab.nodes.job_kinds.memory import (
    MemoryNeeds,
    route_bytes,
    token_bytes,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.job_kinds.workload import CollectiveWorkload, start_step
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.numerics.dtypes import Array, item_size

_MAX_TOKENS = 2**24
_MAX_HIDDEN = 2**24
_MAX_EXPERTS = 2**20
_MAX_TOP_K = 64
_MAX_SKEW = 10
# A route is a token's choice of one expert. A step with this many over all ranks takes about ten minutes.
_MAX_ROUTES = 2**22


class Moe(CollectiveWorkload, frozen=True):
    # The bytes of a rank's tokens. None if the parameter `tokens` says how many there are.
    size: int | None
    dtype: str
    # The tokens of each rank, and the elements of each token.
    tokens: int
    hidden: int
    experts: int
    top_k: int
    skew: float
    # The picoseconds that an expert computes for each token.
    compute: int

    @classmethod
    def read_figures(cls, given: OptionReader) -> Self:
        dtype = given.dtype("bf16")
        if dtype not in COMBINE.dtypes:
            raise given.error("dtype", f"combine adds weighted floats; use {', '.join(COMBINE.dtypes)}")
        tokens = given.count("tokens", default=16, most=_MAX_TOKENS)
        hidden = given.count("hidden", default=1024, most=_MAX_HIDDEN)
        token_size = hidden * item_size(dtype)
        if given.has_option("size"):
            tokens = _tokens_in_size(given, dtype, token_size)
        experts, top_k = _experts_and_top_k(given)
        routes = given.ranks * tokens * top_k
        if routes > _MAX_ROUTES:
            raise given.error(
                "size" if given.has_option("size") else "params",
                f"ranks x tokens x top_k is {routes:,}, and may be {_MAX_ROUTES:,}, since each takes its own "
                "message and 1 KiB of memory; use fewer tokens",
            )
        return cls(
            size=None if given.has_param("tokens") else tokens * token_size,
            dtype=dtype,
            tokens=tokens,
            hidden=hidden,
            experts=experts,
            top_k=top_k,
            skew=given.param("skew", _parse_skew, 0),
            compute=given.param("compute", parse_clock_time, 0),
        )

    def collectives(self) -> Sequence[Collective]:
        return [DISPATCH, COMBINE]

    def describe(self) -> str:
        tokens = f"{count(self.tokens, 'token')} of {self.hidden} {self.dtype}"
        return f"moe ({tokens}, top {self.top_k} of {count(self.experts, 'expert')})"

    def payload_per_rank(self, ranks: int) -> float:
        """Each token goes out to each of its experts, and comes back."""
        return 2 * self._dispatched_bytes()

    def max_bytes(self, ranks: int) -> int:
        """At worst one rank gets every choice of every token."""
        return ranks * self._dispatched_bytes()

    def _dispatched_bytes(self) -> int:
        return self.tokens * self.top_k * self.hidden * item_size(self.dtype)

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        tokens = ranks * self.tokens
        return MemoryNeeds(
            tensors=token_bytes(tokens=tokens, hidden=self.hidden, top_k=self.top_k, dtype=self.dtype),
            traffic=self.traffic_memory(ranks, algorithms),
            routes=route_bytes(tokens=tokens, top_k=self.top_k),
        )

    async def run_steps(self, xpu: Xpu) -> None:
        for step in self.steps():
            layer = self._layer(xpu, step)
            start_step(xpu)
            got = await xpu.dispatch(*layer.dispatch_arguments(), self.algo)
            subject = f"rank {xpu.rank}'s dispatch in step {step}"
            require_equal(got, layer.dispatched(), subject, layer.normalise_dispatched)
            await xpu._services.processor.compute(self.compute * len(got.tokens))
            y = await xpu.combine(*layer.combine_arguments(got), self.algo)
            subject = f"rank {xpu.rank}'s combine in step {step}"
            require_equal(y, layer.combined(), subject, layer.normalise_combined)
            xpu.step()

    async def flow_main(self, ranks: AllRanks) -> None:
        for step in self.steps():
            routes = self._routes(ranks.seed, step, ranks.size)
            tokens = Tokens.routed(
                routes, ranks=ranks.size, experts=self.experts, hidden=self.hidden, dtype=self.dtype
            )
            ranks.start_step()
            await ranks.collective(DISPATCH, self.tokens * tokens.row_bytes, self.algo, tokens=tokens)
            await ranks.compute(float(self.compute) * tokens.rows_held())
            await ranks.collective(COMBINE, self._dispatched_bytes(), self.algo, tokens=tokens)
            ranks.step()

    def _routes(self, seed: int, step: int, ranks: int) -> Array:
        return routes_for(
            seed=seed,
            step=step,
            tokens=ranks * self.tokens,
            experts=self.experts,
            top_k=self.top_k,
            skew=self.skew,
        )

    def _layer(self, xpu: Xpu, step: int) -> MoeLayer:
        return MoeLayer(
            seed=xpu._seed,
            step=step,
            rank=xpu.rank,
            ranks=xpu.size,
            routes=self._routes(xpu._seed, step, xpu.size),
            experts=self.experts,
            hidden=self.hidden,
            dtype=self.dtype,
            is_blank=xpu._is_blank,
        )


def _tokens_in_size(given: OptionReader, dtype: str, token_size: int) -> int:
    if given.has_param("tokens"):
        raise given.error("size", "says how many tokens a rank has, as tokens does; leave one out")
    tokens = given.size(None, dtype) // token_size
    if not tokens:
        raise given.error("size", f"cannot hold one token; use {token_size} bytes or more, or lower hidden")
    return tokens


def _experts_and_top_k(given: OptionReader) -> tuple[int, int]:
    """A rank has two experts, or as many as `top_k` needs. The default `top_k` yields to fewer experts."""
    top_k = given.count("top_k", default=2, most=_MAX_TOP_K)
    per_rank = max(2, math.ceil(top_k / given.ranks))
    experts = given.count("experts", default=given.ranks * per_rank, most=_MAX_EXPERTS)
    if top_k > experts and given.has_param("top_k"):
        raise given.error("params", f"top_k: {top_k} is more than the {experts} experts; lower it")
    return experts, min(top_k, experts)


def _parse_skew(value: object) -> float:
    with contextlib.suppress(ValueError):
        skew = float(str(value))
        if 0 <= skew <= _MAX_SKEW:
            return skew
    raise ConfigError(f"expected a number from 0 (all experts alike) to {_MAX_SKEW}, not {value!r:.60}")
