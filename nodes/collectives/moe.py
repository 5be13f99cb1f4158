"""Where MoE tokens go and how they come back, for every algorithm of dispatch and combine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fabriclab.numerics import fp8
from fabriclab.numerics.blank_array import BlankArray, blank_array
from fabriclab.numerics.dtypes import Array, DType

NO_EXPERT = -1
_TOKEN_NUMBER = np.dtype(np.int32)


class Term(NamedTuple):
    """One addend of a token's weighted sum: a row of the outputs that a rank holds for the token's rank."""

    rank: int
    row: int
    weight: float


@dataclass(frozen=True, eq=False)
class Dispatched:
    """What `dispatch` brought: a row for each (token, expert) pair that lives on this rank.

    Rows are sorted by expert, then by the rank that the token came from, then by its place there.
    """

    tokens: Array
    experts: Array
    sources: Array
    # Each row's index in the flattened `experts` that its source passed to dispatch.
    _choices: Array
    # The rank of each expert that this rank's own tokens chose, or -1 for no expert.
    _expert_ranks: Array
    _ranks: int
    # The call that made it and that group's members, so that combining another's outputs is noticed.
    _call: int = 0
    _members: Sequence[int] = ()

    def _rows_by_source(self) -> list[Array]:
        """The rows of each source, in the order of its choices, so that combine needs no headers."""
        order = np.lexsort((self._choices, self.sources))
        edges = np.searchsorted(self.sources[order], np.arange(1, self._ranks))
        return np.split(order, edges)

    def _terms(self, weights: Array) -> Iterator[tuple[int, list[Term]]]:
        """Each of this rank's own tokens that chose any expert, with the terms of its sum."""
        return terms_of(self._expert_ranks, weights)


def terms_of(expert_ranks: Array, weights: Array) -> Iterator[tuple[int, list[Term]]]:
    """Both arrays have a row for each token of one source. Tokens that chose no expert are left out."""
    next_row: Counter[int] = Counter()
    by_token = zip(expert_ranks.tolist(), weights.tolist(), strict=True)
    for token, (ranks, token_weights) in enumerate(by_token):
        terms = []
        for rank, weight in zip(ranks, token_weights, strict=True):
            if rank != NO_EXPERT:
                terms.append(Term(rank, next_row[rank], weight))
                next_row[rank] += 1
        if terms:
            yield token, terms


def _side_by_side(*columns: Array) -> Array:
    """Rows of bytes, from arrays with as many rows."""
    return np.concatenate([np.ascontiguousarray(each).view(np.uint8) for each in columns], axis=1)


def _expert_type(num_experts: int) -> DType:
    return np.dtype(np.int16 if num_experts < 2**15 else np.int32)


def record_bytes(row_bytes: int, *, top_k: int, num_experts: int) -> int:
    """The size of one of `TokenRouting`'s records."""
    return _TOKEN_NUMBER.itemsize + top_k * _expert_type(num_experts).itemsize + row_bytes


class TokenRouting:
    """One rank's tokens as records of bytes: the token's number, its experts, and its values.

    Where the tokens are blank, so are the records, and the number and the experts are their labels.
    """

    def __init__(
        self, tokens: Array, experts: Array, num_experts: int, ranks: int, compress: str | None
    ) -> None:
        self._ranks = ranks
        self._num_experts = num_experts
        self._dtype = tokens.dtype
        self._hidden = tokens.shape[1]
        self._is_compressed = fp8.wants_fp8(compress, tokens.dtype)
        self._top_k = experts.shape[1]
        self._expert_type = _expert_type(num_experts)
        self.expert_ranks = self._ranks_of(experts)
        numbers = np.arange(len(tokens), dtype=_TOKEN_NUMBER)[:, None]
        labels = _side_by_side(numbers, experts.astype(self._expert_type))
        self._label_bytes: int = labels.shape[1]
        self.records: Array
        if isinstance(tokens, BlankArray):
            width = self._label_bytes + self._hidden * tokens.itemsize
            self.records = blank_array((len(tokens), width), np.uint8, labels.tobytes())
        else:
            self.records = _side_by_side(labels, fp8.compress(tokens) if self._is_compressed else tokens)

    def _numbers_and_experts(self, records: Array) -> tuple[Array, Array]:
        """Both have a row for each record."""
        if isinstance(records, BlankArray):
            records = np.frombuffer(records.labels, np.uint8).reshape(-1, self._label_bytes)
        numbers = records[:, : _TOKEN_NUMBER.itemsize].copy()
        experts = records[:, _TOKEN_NUMBER.itemsize : self._label_bytes].copy()
        return numbers.view(_TOKEN_NUMBER), experts.view(self._expert_type)

    def _tokens_in(self, records: Array) -> Array:
        if isinstance(records, BlankArray):
            return blank_array((len(records), self._hidden), self._dtype)
        values = records[:, self._label_bytes :].copy()
        if self._is_compressed:
            return fp8.expand(values, self._hidden, self._dtype)
        return values.view(self._dtype)

    def _ranks_of(self, experts: Array) -> Array:
        ranks = experts.astype(np.int64) * self._ranks // self._num_experts
        return np.where(experts == NO_EXPERT, NO_EXPERT, ranks)

    def records_for(self, rank: int) -> Array:
        """A token goes to a rank once, however many of its experts live there."""
        records: Array = self.records[np.flatnonzero((self.expert_ranks == rank).any(axis=1))]
        return records

    def wanted_by(self, ranks: Sequence[int], records: Array) -> Array:
        """Those of any rank's records that chose an expert on one of these ranks."""
        _, experts = self._numbers_and_experts(records)
        is_wanted = np.isin(self._ranks_of(experts), ranks).any(axis=1)
        wanted: Array = records[is_wanted]
        return wanted

    def unpack(self, rank: int, records_by_source: list[Array]) -> Dispatched:
        """Makes a row of each arrived token for each of its experts that lives on `rank`."""
        records = np.concatenate(records_by_source)
        sources = np.repeat(np.arange(self._ranks), [len(each) for each in records_by_source])
        numbers, experts = self._numbers_and_experts(records)
        experts = experts.astype(np.int64)
        tokens = self._tokens_in(records)
        record, column = np.nonzero(self._ranks_of(experts) == rank)
        choices = numbers[record, 0].astype(np.int64) * self._top_k + column
        order = np.lexsort((choices, sources[record], experts[record, column]))
        record = record[order]
        column = column[order]
        return Dispatched(
            tokens=tokens[record],
            experts=experts[record, column],
            sources=sources[record],
            _choices=choices[order],
            _expert_ranks=self.expert_ranks,
            _ranks=self._ranks,
        )
