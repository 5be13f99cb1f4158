"""A file of another tool as lines of words, and the notes that reading it leaves."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, TypeVar

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number

T = TypeVar("T")
# The bound on a count that is held against a limit of its own afterwards.
ANY_COUNT = 10**15

_NUMBER = re.compile(r"\+?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_MOST_TITLE_LINES = 5
# A spreadsheet's error, such as #DIV/0! or #N/A, stands for a lost number and starts no comment.
_COMMENT = re.compile(r"#(?!(?:DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!))")
# A unit of size or time in a title. One after a number, as in "mean 1.7 MB", or in a rate, does not count,
# since it says nothing of a column. Nor does the name of ns-3.
_UNIT = re.compile(
    r"(?<![a-z\d])(?<!\d[ -])"
    r"((?:[kmg]i?|kilo|mega|giga)?(?:bytes?|bits)|[kmg]bit|[kmg]i?b|(?<=[(\[_])[kmg](?![-_])|packets|pkts?"
    r"|[mnpuµμ]s(?:ecs?)?|(?:milli|micro|nano|pico)seconds?)"
    r"(?![a-z\d]|/s|-[23]\b)",
    re.IGNORECASE,
)


class Word(NamedTuple):
    text: str
    line: int


def is_number(word: Word) -> bool:
    return bool(_NUMBER.fullmatch(word.text))


def _words_of(line: str, number: int) -> list[Word]:
    line = _COMMENT.split(line, maxsplit=1)[0]
    # Where something else separates the words, a comma inside a number marks its decimals or its thousands.
    # It stays in the word and is refused, since as a separator it would shift the columns.
    has_other_separator = re.search(r"[;\t]", line.strip())
    has_commas_and_spaces = re.search(r"\d,\d", line) and re.search(r"\d +\d", line)
    if has_other_separator or has_commas_and_spaces:
        texts = re.findall(r'[^\s;"]+', line)
    else:
        texts = re.findall(r'(?<=")\d+(?:,\d+)+(?=")|[^\s,"]+', line)
    return [Word(text, number) for text in texts]


def _is_title(words: list[Word]) -> bool:
    is_row_with_units = len(words) == 2 and all(word.text[0].isdigit() for word in words)
    return not (is_number(words[0]) or is_number(words[-1]) or is_row_with_units)


def is_unit_of_time(unit: Word) -> bool:
    return bool(re.fullmatch(r".s|.*sec.*", unit.text.lower()))


def may_have_thousands(word: Word) -> bool:
    """Whether its point could separate thousands, as that of 5.000 does in much of Europe."""
    return bool(re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", word.text))


class ImportFile:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.text = text
        all_lines = (_words_of(line, number) for number, line in enumerate(text.split("\n"), 1))
        # The lines that have words, without their comments.
        self.lines = [words for words in all_lines if words]
        # What was assumed, dropped or could not be expressed, and what the user should look into.
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def body(self) -> list[list[Word]]:
        """The lines after any titles. In a format of numbers, a title neither starts nor ends with one."""
        for index, words in enumerate(self.lines[: _MOST_TITLE_LINES + 1]):
            if not _is_title(words):
                return self.lines[index:]
        return self.lines

    def titles(self) -> list[str]:
        """Every line above the numbers, comments too."""
        first_line_of_body = self.body()[0][0].line
        return [line[:1000] for line in self.text.split("\n")[: first_line_of_body - 1]]

    def units_in_titles(self) -> list[Word]:
        """The units that the titles name, as `size_kb` or `start (us)` do."""
        return [
            Word(found[1], number)
            for number, title in enumerate(self.titles(), 1)
            for found in _UNIT.finditer(re.sub(r"(?<=[a-z]{3})(?=[A-Z])", " ", title))
        ]

    def error(self, line: int, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}:{line}: {problem}")

    def parsed(self, word: Word, what: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(word.text[:100])
        except ConfigError as error:
            raise self.error(word.line, f"{what}: {error}") from None

    def number(self, word: Word, what: str) -> Fraction:
        if not is_number(word):
            remedy = "write digits, with a decimal point and no separator of thousands"
            raise self.error(word.line, f"{what}: '{word.text:.40}' is no number; {remedy}")
        return Fraction(word.text)

    def whole(self, word: Word, what: str, *, most: int, least: int = 0) -> int:
        value = self.number(word, what)
        if may_have_thousands(word):
            raise self.thousands_error(word, what)

        def parse(text: str) -> int:
            # A fraction is passed on as it was written, so that the error shows that.
            return whole_number(int(value) if value.denominator == 1 else text, least, most)

        return self.parsed(word, what, parse)

    def thousands_error(self, word: Word, what: str) -> ConfigError:
        problem = f"{word.text} could be a fraction or have a separator of thousands"
        return self.error(word.line, f"{what}: {problem}; write plain digits")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def counted_records(
        self, lines: list[list[Word]], *, count: int, width: int, what: str
    ) -> list[list[Word]]:
        """The first `count` records of `width` words each.

        ns-3 reads words whatever their lines, and stops at the declared count. This does the same, and warns
        of what it leaves out.
        """
        words = [word for line in lines for word in line]
        groups = (words[start : start + width] for start in range(0, len(words) - width + 1, width))
        records = list(itertools.takewhile(lambda each: is_number(each[0]) or is_number(each[1]), groups))
        rest = words[len(records) * width :]
        surplus = records[count:]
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
