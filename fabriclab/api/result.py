"""What all results have in common: their JSON document, their text and their tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from fabriclab.api.render.text import printable
from fabriclab.orchestrator.results.result import Result, as_json, records_in, short_repr

VERSION = 1
_ONLY_WITH = "only with"
_IN_JSON = "in JSON"
# The metadata of a field that Python has, and the JSON document has not.
NOT_IN_JSON = {_IN_JSON: False}


def only_with(name: str) -> dict[str, str]:
    """The metadata of a field that the JSON document has only if the field of this name is not None."""
    return {_ONLY_WITH: name}


@dataclass(kw_only=True, repr=False)
class CommandResult:
    """Its fields are those of the command's JSON document, in the same order."""

    # The field that `records` gives unless it is asked for another.
    _main_table: ClassVar[str] = ""

    version: int = VERSION
    # It is called only when the text is wanted, since that can take long for a large fabric.
    _lines: Callable[[], Iterable[str]] = field(default=list, compare=False, metadata=NOT_IN_JSON)

    def to_json(self) -> dict[str, Any]:
        """The document that the command prints with `--json`, as dicts and lists."""
        return fields_as_json(self)

    def records(self, table: str | None = None) -> list[dict[str, Any]]:
        """One of its tables as a dict for each row, which `pandas.DataFrame` takes."""
        if table is None and not self._main_table:
            return [self.to_json()]
        return records_in(self.to_json(), table or self._main_table)

    def __str__(self) -> str:
        return printable("\n".join(self._lines()))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy gets the finished text, and not the fabric that it would be made from."""
        return vars(self) | {"_lines": list(self._lines()).copy}

    def __repr__(self) -> str:
        return short_repr(type(self).__name__, {name: getattr(self, name) for name in _json_fields(self)})


def fields_as_json(record: Any) -> dict[str, Any]:
    return {name: _as_json(getattr(record, name)) for name in _json_fields(record)}


def _json_fields(record: Any) -> list[str]:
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
