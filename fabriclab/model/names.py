"""Looks names up by a pattern with wildcards and ranges, such as `sw*` or `nic0..15`."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.leniency import is_lenient

# A range may repeat its name, as in nic0..nic15.
_WILDCARD = re.compile(r"(\*+)|(\d+)\.\.([a-z_]*)(\d+)")
_MAX_WILDCARDS = 4
# The caches are bounded, since a standing cluster is asked about new patterns for as long as it is up.
_MAX_REMEMBERED = 64


class _Candidate(NamedTuple):
    """A name that matches a pattern if the pattern's ranges are ignored."""

    # The number that the name has where the pattern has each of its ranges.
    numbers: tuple[int, ...]
    index_of_name: int


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = [name.lower() for name in names]
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._candidates: dict[str, list[_Candidate]] = {}
        self._found: dict[str, frozenset[int]] = {}
        # How many names all searches so far have looked at, so that a caller can bound a file's cost.
        self.effort = 0

    def find(self, pattern: str) -> frozenset[int]:
        """The indices of the names that match. A range that reaches beyond the names is an error."""
        if pattern in self._indices:
            return frozenset([self._indices[pattern]])
        if pattern not in self._found:
            if len(self._found) >= _MAX_REMEMBERED:
                self._found.clear()
            self._found[pattern] = self._search(pattern)
        return self._found[pattern]

    def _search(self, pattern: str) -> frozenset[int]:
        expression, spans = _compile(pattern)
        candidates = self._candidates_for(expression)
        if candidates and spans:
            if not is_lenient():
                self._require_within(pattern, spans, candidates)
            first = bisect.bisect_left(candidates, spans[0].start, key=lambda each: each.numbers[0])
            end = bisect.bisect_left(candidates, spans[0].stop, key=lambda each: each.numbers[0])
            candidates = candidates[first:end]
        self.effort += len(candidates)
        return frozenset(
            each.index_of_name
            for each in candidates
            if all(number in span for number, span in zip(each.numbers, spans, strict=True))
        )

    def _candidates_for(self, expression: str) -> list[_Candidate]:
        """The candidates in the order of their numbers. Patterns that differ only in ranges share them."""
        if expression not in self._candidates:
            if len(self._candidates) >= _MAX_REMEMBERED:
                self._candidates.clear()
            self.effort += len(self._names)
            matches = enumerate(map(re.compile(expression).fullmatch, self._names))
            self._candidates[expression] = sorted(
                _Candidate(tuple(map(int, match.groups())), index) for index, match in matches if match
            )
        return self._candidates[expression]

    def _require_within(self, pattern: str, spans: list[range], candidates: list[_Candidate]) -> None:
        for position, span in enumerate(spans):
            ordered = candidates
            if position:
                self.effort += len(candidates)
                ordered = sorted(candidates, key=lambda each: each.numbers[position])
            lowest = ordered[0].numbers[position]
            highest = ordered[-1].numbers[position]
            remedy = f"keep the range within {lowest}..{highest}"
            if span[-1] > highest:
                last = self._names[ordered[-1].index_of_name]
                raise ConfigError(f"'{pattern}' goes past the last, {last}; {remedy}")
            if span[0] < lowest:
                first = self._names[ordered[0].index_of_name]
                raise ConfigError(f"'{pattern}' starts before the first, {first}; {remedy}")


def _compile(pattern: str) -> tuple[str, list[range]]:
    """A regular expression with a group for each range, and the ranges."""
    wildcards = list(_WILDCARD.finditer(pattern))
    if len(wildcards) > _MAX_WILDCARDS:
        raise ConfigError(f"'{pattern}' has more than {_MAX_WILDCARDS} wildcards; use a list of patterns")
    expression = ""
    spans = []
    position = 0
    for wildcard in wildcards:
        star, first, repeated_name, last = wildcard.groups()
        literal = pattern[position : wildcard.start()]
        expression += re.escape(literal)
        position = wildcard.end()
        if star:
            expression += ".*"
            continue
        if not literal.endswith(repeated_name):
            raise ConfigError(f"'{pattern}' runs from one kind of name to another; give each its own pattern")
        if int(first) > int(last):
            raise ConfigError(f"'{pattern}' has a range that runs backwards; write {last}..{first}")
        expression += r"(?<!\d)(\d+)(?!\d)"
        spans.append(range(int(first), int(last) + 1))
    return expression + re.escape(pattern[position:]), spans
