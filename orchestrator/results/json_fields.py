"""Writes a dataclass as part of a JSON document, whose optional fields are absent and not null."""

from __future__ import annotations

import dataclasses
from typing import Any

import msgspec

from fabriclab.orchestrator.results.result import Result, as_json

_ONLY_WITH = "only with"
_IN_JSON = "in JSON"
# The metadata of a field that Python has, and the JSON document has not.
NOT_IN_JSON = {_IN_JSON: False}


def only_with(name: str) -> dict[str, str]:
    """The metadata of a field that the JSON document has only if the field of this name is not None."""
    return {_ONLY_WITH: name}


def fields_as_json(record: Any) -> dict[str, Any]:
    return {name: _as_json(getattr(record, name)) for name in json_field_names(record)}


def json_field_names(record: Any) -> list[str]:
    names = []
    for each in dataclasses.fields(record):
        needed = each.metadata.get(_ONLY_WITH)
        is_absent = needed is not None and getattr(record, needed) is None
        if each.metadata.get(_IN_JSON, True) and not is_absent:
            names.append(each.name)
    return names


def _as_json(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_json()
    if dataclasses.is_dataclass(value):
        return fields_as_json(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return as_json(value._asdict())
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return as_json(value)
