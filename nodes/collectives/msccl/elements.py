"""An MSCCL file's elements, each with its line, and their attributes as checked values."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar
from xml.parsers import expat

from fabriclab.core.errors import ConfigError, suggest

T = TypeVar("T")

MAX_FILE_BYTES = 32 * 2**20
_MAX_ELEMENTS = 200_000
_NESTING = ("algo", "gpu", "tb", "step")


@dataclass(slots=True)
class Element:
    path: str
    line: int
    tag: str
    attributes: dict[str, str]
    children: list[Element] = field(default_factory=list)

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.path}:{self.line}: {key}: {problem}")

    def number(self, key: str, least: int, most: int, default: int | None = None) -> int:
        if default is not None and key not in self.attributes:
            return default
        text = self._text(key)
        if not re.fullmatch(r"[+-]?[0-9]{1,20}", text) or not least <= int(text) <= most:
            raise self.error(key, f"expected a whole number from {least} to {most}, not '{text:.40}'")
        return int(text)

    def flag(self, key: str, *, default: bool = False) -> bool:
        return bool(self.number(key, 0, 1, int(default)))

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        """The keys of `choices` are in lower case."""
        word = default if default and key not in self.attributes else self._text(key)
        if word.lower() not in choices:
            raise self.error(key, f"'{word:.40}' cannot be run; {suggest(word[:40], choices)}")
        return choices[word.lower()]

    def _text(self, key: str) -> str:
        if key not in self.attributes:
            raise self.error(key, f'is missing from this <{self.tag}>; add {key}="..."')
        return self.attributes[key].strip()

    def unknown_attributes(self, known: Collection[str]) -> list[str]:
        """MSCCL passes over these. One that looks like a slip for an absent attribute is refused."""
        unknown = [key for key in self.attributes if key not in known]
        for key in unknown:
            absent = {each.lower(): each for each in known if each not in self.attributes}
            if meant := difflib.get_close_matches(key[:40].lower(), absent, n=1, cutoff=0.75):
                raise self.error(f"{key:.40}", f"is not an attribute; did you mean '{absent[meant[0]]}'?")
        return unknown


def read_elements(path: str, text: str | bytes) -> Element:
    """Gives the element `algo`."""
    if len(text) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    parser = expat.ParserCreate()
    document = Element(path, 1, "", {})
    open_elements = [document]
    seen = 0

    def refuse(problem: str) -> NoReturn:
        raise ConfigError(f"{path}:{parser.CurrentLineNumber}: {problem}")

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal seen
        depth = len(open_elements) - 1
        if depth == len(_NESTING) or tag != _NESTING[depth]:
            nesting = " > ".join(f"<{each}>" for each in _NESTING)
            refuse(f"<{tag:.40}> does not belong here; an MSCCL algorithm has only {nesting}")
        seen += 1
        if seen > _MAX_ELEMENTS:
            refuse(f"has more than the limit of {_MAX_ELEMENTS:,} elements; use fewer instances or ranks")
        element = Element(path, parser.CurrentLineNumber, tag, attributes)
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def between_elements(words: str) -> None:
        # An element that has lost its "<" is such text, and would otherwise go missing in silence.
        if words.strip():
            refuse(f"'{words.strip():.40}' stands outside any tag; remove it, or make it a <!-- comment -->")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = between_elements
    # Entities can be declared only there. They can blow a small file up, or pull another one in.
    parser.StartDoctypeDeclHandler = lambda *_: refuse("MSCCL has no DOCTYPE or entities; remove it")
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        problem = f"is not well-formed XML: {expat.ErrorString(error.code)}"
        raise ConfigError(f"{path}:{error.lineno}: {problem}; mend it at column {error.offset + 1}") from None
    except ConfigError:
        raise
    except (LookupError, ValueError):
        refuse("its encoding cannot be read; save it as UTF-8")
    return document.children[0]
