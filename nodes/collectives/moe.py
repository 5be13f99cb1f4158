"""Where MoE tokens go and how they come back, for every algorithm of dispatch and combine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fabriclab.numerics import fp8
from fabriclab.numerics.dtypes import Array

_INDEX = np.dtype(np.int32)


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What `dispatch` brought: a row for each (token, expert) pair that lives on this rank.

    Rows are sorted by expert, then by the rank that the token came from, then by its place there.
    """

    tokens: Array
    experts: Array
    sources: Array
    # Each row's place among its source's choices, flat.
    _choices: Array
    # For this rank's own tokens: the rank of each choice, or -1.
    _homes: Array
    _ranks: int
    # The call that made it and that group's members, so that combining another's outputs is noticed.
    _call: int = 0
    _members: Sequence[int] = ()

    def _rows_by_source(self) -> list[Array]:
        """In the order that each source made its choices, which it can work out too."""
        order = np.lexsort((self._choices, self.sources))
        return np.split(order, np.searchsorted(self.sources[order], np.arange(1, self._ranks)))

    def _terms(self, weights: Array) -> Iterator[tuple[int, list[tuple[int, int, float]]]]:
        """For each own token that went anywhere: the rank, the row there and the weight of each choice."""
        rows: Counter[int] = Counter()
        for token, (homes, factors) in enumerate(zip(self._homes.tolist(), weights.tolist(), strict=True)):
            terms = []
            for home, weight in zip(homes, factors, strict=True):
                if home >= 0:
                    terms.append((home, rows[home], weight))
                    rows[home] += 1
            if terms:
                yield token, terms


class TokenRouting:
    """One rank's tokens as records of bytes: the token's number, its experts, and its values."""

    def __init__(
        self, tokens: Array, experts: Array, num_experts: int, ranks: int, compress: str | None
    ) -> None:
        self._ranks = ranks
        self._num_experts = num_experts
        self._dtype = tokens.dtype
        self._hidden = tokens.shape[1]
        self._fp8 = fp8.wants_fp8(compress, tokens.dtype)
        self._choices = experts.shape[1]
        self._expert_type = np.dtype(np.int16 if num_experts < 2**15 else np.int32)
        self.homes = self._homes_of(experts)
        numbers = np.arange(len(tokens), dtype=_INDEX)[:, None]
        columns = numbers, experts.astype(self._expert_type), fp8.compress(tokens) if self._fp8 else tokens
        self.records = np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in columns], axis=1)

    def _homes_of(self, experts: Array) -> Array:
        return np.where(experts < 0, -1, experts.astype(np.int64) * self._ranks // self._num_experts)

    def bound_for(self, rank: int) -> Array:
        return np.flatnonzero((self.homes == rank).any(axis=1))

    def unpack(self, rank: int, records_by_source: list[Array]) -> Dispatched:
        records = np.concatenate(records_by_source)
        sources = np.repeat(np.arange(self._ranks), [len(each) for each in records_by_source])
        edges = np.cumsum([_INDEX.itemsize, self._choices * self._expert_type.itemsize])
        numbers, experts, values = (part.copy() for part in np.split(records, edges, axis=1))
        experts = experts.view(self._expert_type).astype(np.int64)
        tokens = fp8.expand(values, self._hidden, self._dtype) if self._fp8 else values.view(self._dtype)
        record, slot = np.nonzero(self._homes_of(experts) == rank)
        choices = numbers.view(_INDEX)[record, 0].astype(np.int64) * self._choices + slot
        order = np.lexsort((choices, sources[record], experts[record, slot]))
        record = record[order]
        slot = slot[order]
        return Dispatched(
            tokens[record], experts[record, slot], sources[record], choices[order], self.homes, self._ranks
        )
