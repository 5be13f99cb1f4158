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
from fabriclab.core.units import format_size
from fabriclab.orchestrator.files.document import EXTENSION_PREFIX, MAX_DEPTH, USERS_OWN, Document, KeyPath
from fabriclab.orchestrator.files.text import read_verbatim
from fabriclab.orchestrator.files.yaml_blanks import with_plain_blanks

_MAX_FILE_BYTES = 4 * 2**20
# Aliases may add this much to what the text spells out.
_MAX_ALIASED_VALUES = 100_000
_MAX_ALIASED_CHARACTERS = 16 * 2**20
# Python prints no integer of over 4,300 digits, and this many hexadecimal digits stay below that.
_MAX_DIGITS = 3_000
_TAG = "tag:yaml.org,2002:"
# No key takes a date, and a date cannot travel to a program, so it stays text.
_TEXT_TAGS = ("str", "timestamp", "value")
_CONSTRUCTED_TAGS = ("int", "float", "bool", "null")
_CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e\u00ab")
# Any text is a value of these keys.
_FREE_TEXT = (*USERS_OWN, "name", "args")


def read_yaml(path: Path, example: str = "upn512") -> Document:
    document = _parse(read_verbatim(path, _MAX_FILE_BYTES), lambda line: f"{path}:{line}", str.lower)
    if document.data is None:
        raise ConfigError(f"{path}:1: the file is empty; start from the output of 'fabriclab show {example}'")
    if not isinstance(document.data, dict):
        raise document.error(
            (), f"expected 'key: value' lines, as in the output of 'fabriclab show {example}'"
        )
    for key in document.anchored_keys:
        if key.startswith(EXTENSION_PREFIX):
            document.data.pop(key)
    return document


def parse_value(text: str, origin: str, *, keep_case: bool = False) -> Document:
    """The value of a flag. Only brackets and quotes give it structure; `nic*` and `a: b` are plain text."""
    text = text.strip()
    # A single word is parsed too, so that a number, `true` or `null` gets its type.
    is_one_word = re.fullmatch(r"[\w.+~][\w.+-]*|-[\d.][\w.+-]*", text)
    if is_one_word or text.startswith(("{", "[", "'", '"')):
        return _parse(text, lambda _: origin, str if keep_case else str.lower)
    document = Document(text, {(): origin})
    if not keep_case:
        _refuse_curly_quotes(text, document, ())
    return document


def _parse(text: str, place: Callable[[int], str], spell_key: Callable[[str], str]) -> Document:
    """`place` gives the origin for the number of a line, and `spell_key` sets the case of a key."""
    # A long run of opening brackets is refused first, since the scanner takes quadratic time over one.
    if match := re.search(rf"(?:[\[{{]\s*){{{MAX_DEPTH + 1}}}", text):
        line = text.count("\n", 0, match.start()) + 1
        raise ConfigError(f"{place(line)}: is nested more than {MAX_DEPTH} deep")
    yaml = YAML(typ="safe", pure=True)
    builder = _Builder(yaml, place, spell_key)
    try:
        with warnings.catch_warnings(action="ignore"):
            # Each is built as it comes, while the library still knows which version of YAML it declared.
            for root in yaml.compose_all(with_plain_blanks(text)):
                builder.take_document(root)
    except ConfigError:
        raise
    except MarkedYAMLError as error:
        raise ConfigError(_syntax_message(error, text, place)) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        first_line, _, _ = str(error).partition("\n")
        raise ConfigError(f"{place(1)}: is not YAML text: {first_line}") from None
    except RecursionError:
        raise ConfigError(f"{place(1)}: is nested more than {MAX_DEPTH} deep") from None
    return builder.document


def _syntax_message(error: MarkedYAMLError, text: str, place: Callable[[int], str]) -> str:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    line = lines[min(mark.line, len(lines) - 1)]
    if re.match(r" *\t", line) or "\\t" in str(error.problem):
        remedy = "use spaces, not tabs"
    elif "alias" in f"{error.problem}{error.context}":
        remedy = "put quotes around a pattern that starts with *"
    elif "escape" in str(error.problem):
        remedy = "write / in a path, or put text with a backslash in single quotes"
    elif any(quote in line for quote in _CURLY_QUOTES):
        remedy = "use straight quotes, not curly ones"
    elif error.context_mark and error.context_mark.line < mark.line:
        remedy = f"check the brackets, colons and indentation from line {error.context_mark.line + 1} on"
    else:
        remedy = "check the brackets, colons and indentation"
    return f"{place(mark.line + 1)}: is not valid YAML ({error.problem}); {remedy}"


def _refuse_curly_quotes(text: str, document: Document, path: KeyPath) -> None:
    if text.startswith(_CURLY_QUOTES) and not any(key in path for key in _FREE_TEXT):
        raise document.error(path, f'{text:.60} has curly quotes, as word processors type them; use "')


def _is_unquoted(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style


def _is_empty(node: Node) -> bool:
    return _is_unquoted(node) and node.value == ""


class _Builder:
    """Builds plain values from the library's nodes, and notes the line of each and what aliases repeat."""

    def __init__(self, yaml: YAML, place: Callable[[int], str], spell_key: Callable[[str], str]) -> None:
        self.document = Document(None, {(): place(1)})
        self._yaml = yaml
        self._place = place
        self._spell_key = spell_key
        self._seen: set[int] = set()
        self._aliased_values = 0
        self._aliased_characters = 0
        self._anchors = 0

    def take_document(self, root: Node) -> None:
        """An empty document, such as a last line of `---` begins, is passed over."""
        if _is_empty(root):
            return
        if self._seen:
            place = self._place(root.start_mark.line + 1)
            raise ConfigError(f"{place}: a second document follows '---'; keep one document to a file")
        self.document.data = self._build(root, (), 0)

    def _build(self, node: Node, path: KeyPath, depth: int) -> object:
        self.document.origins.setdefault(path, self._place(node.start_mark.line + 1))
        if self._is_alias(node, path):
            self._aliased_values += 1
        elif node.anchor is not None:
            self._anchors += 1
        if self._aliased_values > _MAX_ALIASED_VALUES:
            problem = f"aliases expand to more than {_MAX_ALIASED_VALUES:,} values; do not nest them"
            raise self.document.error(path[:1], problem)
        if depth > MAX_DEPTH:
            problem = f"is nested more than {MAX_DEPTH} deep, or an alias holds itself; flatten it"
            raise self.document.error(path[:1], problem)
        kind = str(node.tag).removeprefix(_TAG)
        if isinstance(node, MappingNode) and kind == "map":
            return self._mapping(node, path, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            return [self._build(child, (*path, index), depth + 1) for index, child in enumerate(node.value)]
        if isinstance(node, ScalarNode) and kind in _TEXT_TAGS:
            if _is_unquoted(node):
                _refuse_curly_quotes(node.value, self.document, path)
            return node.value
        if isinstance(node, ScalarNode) and kind in _CONSTRUCTED_TAGS:
            return self._constructed(node, path)
        raise self.document.error(path, f"the tag {node.tag} is not supported; remove it")

    def _is_alias(self, node: Node, path: KeyPath) -> bool:
        """Whether the node has been met before. If so, the text that it repeats counts against the limit."""
        if id(node) not in self._seen:
            self._seen.add(id(node))
            return False
        if isinstance(node, ScalarNode):
            self._aliased_characters += len(node.value)
        if self._aliased_characters > _MAX_ALIASED_CHARACTERS:
            problem = f"aliases expand to more than {format_size(_MAX_ALIASED_CHARACTERS)}; repeat less"
            raise self.document.error(path[:1], problem)
        return True

    def _constructed(self, node: ScalarNode, path: KeyPath) -> object:
        if len(node.value) > _MAX_DIGITS:
            raise self.document.error(path, f"the number has over {_MAX_DIGITS:,} digits; use a smaller one")
        try:
            return self._yaml.constructor.construct_non_recursive_object(node)
        except (ValueError, LookupError):
            # Such as `0x_`, which only looks like a number. The key that takes it says what it expected.
            return node.value

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: list[dict[str, object]] = []
        lines: dict[str, int] = {}
        for index, (key_node, value_node) in enumerate(node.value):
            line = key_node.start_mark.line + 1
            key = self._key(key_node, path)
            if key == "<<":
                merged += self._merged(value_node, path, depth, line)
                continue
            if index and _is_empty(value_node):
                self._refuse_a_split_number(node.value[index - 1], key_node, path)
            self.document.origins[(*path, key)] = self._place(line)
            if key in lines:
                raise self.document.error((*path, key), f"duplicate key, also on line {lines[key]}; keep one")
            lines[key] = line
            anchors_before = self._anchors
            own[key] = self._build(value_node, (*path, key), depth + 1)
            if not path and self._anchors > anchors_before:
                self.document.anchored_keys.add(key)
        # A mapping's own keys win, and then those of the earlier merge.
        return {key: value for source in (*reversed(merged), own) for key, value in source.items()}

    def _key(self, node: Node, path: KeyPath) -> str:
        if not isinstance(node, ScalarNode):
            raise ConfigError(f"{self._place(node.start_mark.line + 1)}: a key must be a plain word")
        self._is_alias(node, path)
        key: str = node.value
        if _is_unquoted(node) and key.startswith(_CURLY_QUOTES):
            _refuse_curly_quotes(key, Document(None, {(): self._place(node.start_mark.line + 1)}), path)
        return key if any(each in path for each in USERS_OWN) else self._spell_key(key)

    def _merged(self, node: Node, path: KeyPath, depth: int, line: int) -> list[dict[str, object]]:
        mappings = []
        sources = node.value if isinstance(node, SequenceNode) else [node]
        for source in sources:
            mapping = self._build(source, path, depth + 1)
            if not isinstance(mapping, dict):
                raise ConfigError(f"{self._place(line)}: '<<' merges mappings only")
            mappings.append(mapping)
        return mappings

    def _refuse_a_split_number(self, before: tuple[Node, Node], key: Node, path: KeyPath) -> None:
        """To YAML, `{delay: 1,5us}` is a delay of 1 and a key `5us` with no value."""
        earlier_key, number = before
        if not _is_unquoted(number) or number.end_mark.line != key.start_mark.line:
            return
        if re.fullmatch(r"[+-]?[\d.]+", number.value) and key.value[:1].isdecimal():
            raise self.document.error(
                (*path, self._key(earlier_key, path)),
                f"the comma in {number.value:.30},{key.value:.30} ends the value; "
                "write numbers with a decimal point and no thousands separator",
            )
