"""A file of another tool as lines of words, and the notes that reading it leaves."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeVar

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.model import whole_number

T = TypeVar("T")

_NUMBER = re.compile(r"\+?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_MOST_TITLE_LINES = 5


class Word(NamedTuple):
    text: str
    line: int


def is_number(word: Word) -> bool:
    return bool(_NUMBER.fullmatch(word.text))


def _words_of(line: str, number: int) -> list[Word]:
    line = line.partition("#")[0]
    # Beside semicolons or tabs a comma is a decimal mark, which is refused rather than taken for a gap.
    has_decimal_commas = re.search(r"[;\t]|\d \d+,\d+\s*$", line.strip())
    return [
        Word(text, number) for text in re.findall(r'[^\s;"]+' if has_decimal_commas else r'[^\s,"]+', line)
    ]


class Source:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        self.lines = [
            words for number, line in enumerate(text.split("\n"), 1) if (words := _words_of(line, number))
        ]
        # What was assumed, dropped or could not be expressed, and what the user should look into.
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def body(self) -> list[list[Word]]:
        """For a format of numbers: its lines after any titles, which neither start nor end with one."""
        starts = (
            place
            for place, words in enumerate(self.lines[: _MOST_TITLE_LINES + 1])
            if is_number(words[0]) or is_number(words[-1])
        )
        return self.lines[next(starts, 0) :]

    def error(self, line: int, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}:{line}: {problem}")

    def parsed(self, word: Word, what: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(word.text[:100])
        except ConfigError as error:
            raise self.error(word.line, f"{what}: {error}") from None

    def number(self, word: Word, what: str) -> Fraction:
        if not is_number(word):
            raise self.error(
                word.line, f"{what}: '{word.text:.40}' is no number; write digits, with a decimal point"
            )
        return Fraction(word.text)

    def whole(self, word: Word, what: str, most: int, least: int = 0) -> int:
        value = self.number(word, what)
        return self.parsed(
            word, what, lambda text: whole_number(int(value) if value.denominator == 1 else text, least, most)
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def counted_records(self, lines: list[list[Word]], count: int, width: int, what: str) -> list[list[Word]]:
        """ns-3 reads words whatever their lines, and stops at the declared count. So do we, but say so."""
        words = [word for line in lines for word in line]
        whole = (words[start : start + width] for start in range(0, len(words) - width + 1, width))
        records = list(itertools.takewhile(lambda each: is_number(each[0]) or is_number(each[1]), whole))
        rest, surplus = words[len(records) * width :], records[count:]
        if len(records) < count:
            problem = (
                f"it declares {count:,} {what}s and has only {len(records):,}; mend the count, or the file"
            )
            raise self.error((rest or self.lines[-1])[0].line, problem)
        if surplus:
            pairs = [f"{each[0].text}-{each[1].text}" for each in surplus]
            named = ", ".join(pairs if len(pairs) <= 8 else [*pairs[:4], "...", *pairs[-2:]])
            self.warnings.append(
                f"it declares {count:,} {what}s, so the {len(surplus):,} more on lines {surplus[0][0].line} "
                f"to {surplus[-1][0].line} are left out ({named}); raise the count to keep them"
            )
        if rest:
            self.note(f"dropped: the text after the {what}s, from line {rest[0].line} on")
        return records[:count]
