"""Finds the kinds of fault, and reads a fault as a user writes it, in a file or a flag."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PlainValidator

from fabriclab.core.errors import ConfigError
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import ABSENT, Model, Patterns, validate
from fabriclab.orchestrator.files.yaml_reader import parse_value
from fabriclab.orchestrator.topology.faults import kinds
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.faults.keys import (
    KEYS_OF_EVERY_KIND,
    REPEAT_KEYS,
    FaultKeys,
    WrittenFault,
)
from fabriclab.orchestrator.topology.faults.kinds.degrade import DegradedKeys
from fabriclab.orchestrator.topology.keys.kinds import KindKeys, find_kinds, generated_model, merged_keys

FAULT_KINDS = find_kinds(kinds, Fault)  # type: ignore[type-abstract]
# One KEY=VALUE of a flag. Commas inside brackets belong to the value.
_FLAG_ITEM = re.compile(r"(?:\{[^{}]*\}|\[[^\[\]]*\]|[^,])+")
_TOGGLE_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


def _parse_patterns_or_toggle(value: object) -> list[str] | bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _TOGGLE_WORDS.get(value.strip().lower(), [value])
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return value
    raise ConfigError("expected a name or a list of names, or else true or false")


def _keys_that_name_kinds() -> type[Model]:
    toggles = {key for kind in FAULT_KINDS.values() for key in kind.toggles}
    parse = PlainValidator(_parse_patterns_or_toggle, json_schema_input_type=str | list[str] | bool)
    fields: dict[str, Any] = {}
    for key, kind in FAULT_KINDS.items():
        values: Any = Annotated[list[str] | bool, parse] if key in toggles else Patterns
        fields[key] = (Annotated[values, Field(description=kind.help)], ABSENT)
    return generated_model((KindKeys,), fields)


if TYPE_CHECKING:
    _KeysOfAllKinds = FaultKeys
else:
    _KeysOfAllKinds = merged_keys(FAULT_KINDS.values(), first=[_keys_that_name_kinds()])


class FaultEntry(_KeysOfAllKinds):
    """One fault: a kind with the links or devices that it hits, and when."""

    @classmethod
    def _keys_beside(cls, data: dict[str, Any]) -> list[str]:
        own = [key for kind in kinds_named_in(data) for key in (*_keys_of(kind), *KEYS_OF_EVERY_KIND)]
        return list(dict.fromkeys([*own, *cls.model_fields]))


def parse_fault(fault: str | Mapping[str, Any], flag: str) -> Document:
    """Takes `flap=nic3-sw0,at=2us,duration=5us`, an entry in braces, or a mapping from Python."""
    if not isinstance(fault, str):
        return Document.of(fault, flag)
    origin = f"{flag} {fault}"
    if fault.lstrip().startswith("{"):
        return parse_value(fault, origin)
    document = Document({}, {(): origin})
    seen: set[str] = set()
    for item in _FLAG_ITEM.findall(fault):
        key, equals, value = item.partition("=")
        if not equals:
            raise ConfigError(f"{origin}: '{item}' is not KEY=VALUE; write it like {_example_for(seen)}")
        key = key.strip().lower()
        if key in DegradedKeys.model_fields and key not in FaultEntry.model_fields:
            key = f"set.{key}"
        if key in seen:
            raise ConfigError(f"{origin}: {key}: duplicate key; keep one")
        seen.add(key)
        # YAML would read the version 2.10 as the number 2.1, and the shell has taken any quotes away.
        is_version = key == "firmware"
        parsed = Document(value.strip(" '\""), {(): origin}) if is_version else parse_value(value, origin)
        document.assign(key, parsed)
    return document


def _example_for(keys: Container[str]) -> str:
    own_examples = (kind.example for kind in kinds_named_in(keys) if kind.example != Fault.example)
    return next(own_examples, Fault.example)


def kinds_named_in(keys: Container[str]) -> list[type[Fault]]:
    """The kinds whose keys are among these. A valid fault has exactly one."""
    named = [kind for key, kind in FAULT_KINDS.items() if key in keys]
    return [kind for kind in named if not any(kind.key in other.toggles for other in named)]


def changes_cabling(keys: Container[str]) -> bool:
    """Whether a fault with these keys changes where cables lead."""
    return any(kind.changes_cabling for kind in kinds_named_in(keys))


def _keys_of(kind: type[Fault]) -> tuple[str, ...]:
    keys = kind.needs + kind.takes + kind.toggles
    return keys + REPEAT_KEYS if "duration" in keys else keys


def kind_of(written: WrittenFault) -> type[Fault]:
    """Also refuses a fault that lacks a key that its kind needs, or has one that its kind does not take."""
    given = written.entry.given()
    named = kinds_named_in(given)
    if len(named) != 1:
        problem = f"a fault has exactly one of {', '.join(FAULT_KINDS)}; for example {Fault.example}"
        raise written.error(problem=problem)
    kind = named[0]
    if isinstance(given[kind.key], bool):
        raise written.error(kind.key, problem=f"names no link or device; write it like {kind.example}")
    for key in kind.toggles:
        if not isinstance(given.get(key, True), bool):
            problem = f"is true or false beside {kind.key}; a {key} of other parts is a fault of its own"
            raise written.error(key, problem=problem)
    for key in given:
        if key not in (kind.key, *KEYS_OF_EVERY_KIND, *_keys_of(kind)):
            others = [other.key for other in FAULT_KINDS.values() if key in _keys_of(other)]
            raise written.error(key, problem=f"does not go with {kind.key}; it is for {', '.join(others)}")
    for key in kind.needs:
        if key not in given:
            raise written.error(key, problem=f"is missing; {kind.key} needs it")
    if "until" in given and not (kind.can_last or "every" in given):
        others = [other.key for other in FAULT_KINDS.values() if other.can_last]
        raise written.error("until", problem=f"does not go with {kind.key}; it is for {', '.join(others)}")
    return kind


def count_matches(entry: FaultKeys, wiring: Wiring) -> Iterator[int]:
    """How many channels and devices the patterns of a fault hit, in parts. It need not be valid."""
    given = entry.given()
    for kind in kinds_named_in(given):
        for pattern in () if isinstance(given[kind.key], bool) else given[kind.key]:
            yield from kind.count_matches(pattern, wiring)


def read_live_fault(document: Document, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> Fault:
    """Reads a fault for a fabric whose cables are already laid."""
    written = WrittenFault(validate(FaultEntry, document), document)
    kind = kind_of(written)
    if kind.changes_cabling:
        problem = "cannot be a live fault, since the cables are laid; give it to 'fabriclab up --fault'"
        raise written.error(kind.key, problem=problem)
    return kind.read(written, wiring, switches)
