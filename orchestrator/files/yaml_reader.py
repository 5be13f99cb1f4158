"""YAML text as a `Document`, with bounds on what aliases and nesting can make of it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.document import MAX_DEPTH, USERS_OWN, Document, KeyPath
from fabriclab.orchestrator.files.text import read_text

_MAX_FILE_BYTES = 4 * 2**20
# Aliases may add this many values to those that the text spells out.
_MAX_ALIASED_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"


def read_yaml(path: Path, example: str = "upn512") -> Document:
    document = _parse(read_text(path, _MAX_FILE_BYTES), lambda line: f"{path}:{line}", str.lower)
    if document.data is None:
        raise ConfigError(f"{path}:1: the file is empty; start from the output of 'fabriclab show {example}'")
    if not isinstance(document.data, dict):
        raise document.error(
            (), f"expected 'key: value' lines, as in the output of 'fabriclab show {example}'"
        )
    return document


def parse_value(text: str, origin: str, *, keep_case: bool = False) -> Document:
    """The value of a flag. Only brackets and quotes make it YAML; `nic*` and `a: b` are plain text."""
    text = text.strip()
    if text.startswith(("{", "[", "'", '"')) or re.fullmatch(r"[\w.+~][\w.+-]*|-[\d.][\w.+-]*", text):
        return _parse(text, lambda _: origin, str if keep_case else str.lower)
    return Document(text, {(): origin})


def _parse(text: str, place: Callable[[int], str], spell_key: Callable[[str], str]) -> Document:
    # Checked first because the scanner takes quadratic time over such a run.
    if match := re.search(rf"(?:[\[{{]\s*){{{MAX_DEPTH + 1}}}", text):
        raise ConfigError(
            f"{place(text.count(chr(10), 0, match.start()) + 1)}: is nested more than {MAX_DEPTH} deep"
        )
    # YAML refuses a tab even where it can only be blank space.
    text = re.sub(r"(?m)(?<=:)\t+|(?<![ \t])[ \t]+$|(?<![ \t])[ \t]+(?=#)", " ", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            root = YAML(typ="safe", pure=True).compose(text)
    except MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, text, place)) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        raise ConfigError(f"{place(1)}: is not YAML text: {str(error).partition(chr(10))[0]}") from None
    except RecursionError:
        raise ConfigError(f"{place(1)}: is nested more than {MAX_DEPTH} deep") from None
    builder = _Builder(place, spell_key)
    builder.document.data = root and builder.build(root, (), 0)
    return builder.document


def _syntax_message(error: MarkedYAMLError, text: str, place: Callable[[int], str]) -> str:
    mark = error.problem_mark or error.context_mark
    line = text.split("\n")[mark.line]
    if "\t" in line:
        mend = "indent with spaces, not tabs"
    elif "alias" in f"{error.problem}{error.context}":
        mend = "put quotes around a pattern that starts with *"
    elif "another document" in str(error.problem):
        mend = "keep one document to a file"
    elif error.context_mark and error.context_mark.line < mark.line:
        mend = f"check the brackets, colons and indentation from line {error.context_mark.line + 1} on"
    else:
        mend = "check the brackets, colons and indentation"
    return f"{place(mark.line + 1)}: is not valid YAML ({error.problem}); {mend}"


class _Builder:
    def __init__(self, place: Callable[[int], str], spell_key: Callable[[str], str]) -> None:
        self.document = Document(None, {(): place(1)})
        self._place = place
        self._spell_key = spell_key
        self._seen: set[int] = set()
        self._aliased = 0

    def build(self, node: Node, path: KeyPath, depth: int) -> object:
        self.document.origins.setdefault(path, self._place(node.start_mark.line + 1))
        self._aliased += id(node) in self._seen
        self._seen.add(id(node))
        if self._aliased > _MAX_ALIASED_VALUES:
            problem = f"aliases expand to more than {_MAX_ALIASED_VALUES:,} values; do not nest them"
            raise self.document.error(path[:1], problem)
        if depth > MAX_DEPTH:
            problem = f"is nested more than {MAX_DEPTH} deep, or an alias holds itself; flatten it"
            raise self.document.error(path[:1], problem)
        kind = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, path, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self.build(child, (*path, index), depth + 1) for index, child in enumerate(node.value)]
        if isinstance(node, ScalarNode) and kind in (
            "str",
            "int",
            "float",
            "bool",
            "null",
            "timestamp",
            "value",
        ):
            return _scalar(kind, node.value)
        raise self.document.error(path, f"the tag {node.tag} is not supported; remove it")

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, object]:
        mapping: dict[str, object] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, ScalarNode):
                raise ConfigError(f"{self._place(line)}: a key must be a plain word")
            key = (
                key_node.value if any(each in path for each in USERS_OWN) else self._spell_key(key_node.value)
            )
            if key == "<<":
                for source in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    merged = self.build(source, path, depth + 1)
                    if not isinstance(merged, dict):
                        raise ConfigError(f"{self._place(line)}: '<<' merges mappings only")
                    mapping = merged | mapping
                continue
            self.document.origins[(*path, key)] = self._place(line)
            if key in lines:
                raise self.document.error((*path, key), f"duplicate key, also on line {lines[key]}; keep one")
            lines[key] = line
            mapping[key] = self.build(value_node, (*path, key), depth + 1)
        return mapping


def _scalar(kind: str, text: str) -> object:
    try:
        if kind == "int":
            return int(text, 0 if text.lstrip("+-")[1:2].isalpha() else 10)
        if kind == "float":
            return float(text)
    except ValueError:
        return text
    return {"bool": text.lower() == "true", "null": None}.get(kind, text)
