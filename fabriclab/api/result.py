"""What all results have in common: their JSON document, their text and their tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fabriclab.api.render.text import printable
from fabriclab.orchestrator.results.json_fields import NOT_IN_JSON, fields_as_json, json_field_names
from fabriclab.orchestrator.results.result import records_in, short_repr

VERSION = 1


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
        return short_repr(type(self).__name__, {name: getattr(self, name) for name in json_field_names(self)})
