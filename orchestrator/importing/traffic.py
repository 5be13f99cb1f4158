"""The limits that every reader of traffic shares."""

from __future__ import annotations

from fabriclab.core.units import MAX_TIME
from fabriclab.orchestrator.files.flows import MAX_FLOWS
from fabriclab.orchestrator.files.words import ANY_COUNT, ImportFile, Word

MAX_SIZE = 2**50


def flow_count(source: ImportFile, word: Word) -> int:
    count = source.whole(word, "the count of flows", most=ANY_COUNT)
    if count > MAX_FLOWS:
        problem = f"it has {count:,} flows, and the limit is {MAX_FLOWS:,}"
        raise source.error(word.line, f"{problem}; import a part of it")
    return count


def start_time(source: ImportFile, word: Word, unit: int) -> int:
    """`unit` is that of the word, in picoseconds."""
    time = round(source.number(word, "start") * unit)
    if time > MAX_TIME:
        raise source.error(word.line, f"start: {word.text} is past the limit of 100 days; check its unit")
    return time
