"""Checks a `Document` against a pydantic model, and words the first complaint for a person."""

from __future__ import annotations

import enum
import re
import typing
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator, PlainValidator, WithJsonSchema
from pydantic_core import PydanticCustomError

from fabriclab.core import units
from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import real_number, whole_number
from fabriclab.orchestrator.files.document import EXTENSION_PREFIX, Document


class Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                context = {"key": key, "remedy": cls._remedy(key, data)}
                raise PydanticCustomError("unknown_key", "{remedy}", context)
        return data

    @classmethod
    def _remedy(cls, key: str, data: dict[str, Any]) -> str:
        """The remedy for an unknown key."""
        for name, field in cls.model_fields.items():
            if typing.get_origin(field.annotation) is list:
                continue
            sections = (field.annotation, *typing.get_args(field.annotation))
            if any(key in getattr(section, "model_fields", ()) for section in sections):
                return f"it belongs under '{name}'"
        if ":" in key:
            return "put a space after the colon"
        outer, _, inner = key.partition(".")
        if inner and outer in cls.model_fields:
            return f"a key with a dot is for --set, so in a file write {outer}: {{{inner}: ...}}"
        if "=" in key:
            return "KEY=VALUE is the form of a flag, so in a file write KEY: VALUE"
        return suggest(key, cls._keys_beside(data))

    @classmethod
    def _keys_beside(cls, data: dict[str, Any]) -> list[str]:
        """The keys that go with those written, with the likeliest first."""
        return list(cls.model_fields)

    def given(self) -> dict[str, Any]:
        """The keys that were written."""
        return {key: getattr(self, key) for key in type(self).model_fields if key in self.model_fields_set}


M = TypeVar("M", bound=Model)

# Our words for pydantic's types of error.
_PROBLEMS = {
    "missing": "is missing; add it",
    "model_type": "expected keys and values, such as {key: value}",
    "list_type": "expected a list, such as [a, b]",
    "dict_type": "expected keys and values, such as {key: value}",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "string_type": "expected a name",
}


def validate(model: type[M], document: Document) -> M:
    try:
        return model.model_validate(document.data)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
    path = error["loc"]
    context = error.get("ctx", {})
    if error["type"] == "unknown_key":
        key = context["key"]
        remedy = context["remedy"]
        if not path and key in document.anchored_keys:
            remedy = f"if it only holds an anchor, call it '{EXTENSION_PREFIX}{key}'; otherwise {remedy}"
        raise document.error((*path, key), f"unknown key; {remedy}")
    if error["type"] == "model_type" and isinstance(error["input"], str) and "=" in error["input"]:
        example = re.sub(r"\s*=\s*", ": ", re.sub(r",\s*", ", ", error["input"][:200]))
        raise document.error(path, f"KEY=VALUE is the form of a flag, so in a file write {{{example}}}")
    raise document.error(path, str(context.get("error") or _PROBLEMS.get(error["type"], error["msg"])))


def counted(least: int, most: int) -> Any:
    """Metadata for an `Annotated[int, ...]` field that takes a whole number in this range."""
    return BeforeValidator(
        lambda value: whole_number(value, least, most),
        json_schema_input_type=Annotated[int, pydantic.Field(ge=least, le=most)],
    )


def real(least: float, most: float) -> Any:
    """Metadata for a field that takes a number in this range, such as 0.5 or 1/8."""
    return BeforeValidator(lambda value: real_number(value, least, most), json_schema_input_type=float | str)


def sized(least: int, most: int) -> Any:
    """Metadata for a field that takes a size in this range, such as 4KiB."""

    def parse(value: object) -> int:
        size = units.parse_size(value)
        if not least <= size <= most:
            raise ConfigError(f"{value} is out of range; use {least} to {units.format_size(most)}")
        return size

    return BeforeValidator(parse, json_schema_input_type=int | str)


def one_of(*choices: str) -> Any:
    """Metadata for a field that takes one of these words."""
    words = tuple(map(str, choices))
    return BeforeValidator(
        lambda value: _word_among(words, value), json_schema_input_type=typing.Literal[words]
    )


def member_of(kind: type[enum.StrEnum]) -> Any:
    """Metadata for a field of this enum. The JSON Schema shows it as it would a plain choice of words."""
    words = tuple(member.value for member in kind)
    return PlainValidator(
        lambda value: kind(_word_among(words, value)), json_schema_input_type=typing.Literal[words]
    )


def _word_among(words: tuple[str, ...], value: object) -> str:
    word = str(value).strip().lower()
    if word not in words:
        raise ConfigError(f"'{value}' is not known; {suggest(word, words)}")
    return word


def versioned(current: int) -> tuple[Any, Any]:
    """The two pieces of metadata for a `version` field: its check, and its entry in the JSON Schema."""

    def parse(value: object) -> int:
        written = value if isinstance(value, str) else units.shown(value)
        if written not in (f"{current}", f"{current}.0"):
            raise ConfigError(
                f"this fabriclab reads version {current}, not {written}; upgrade it, or write {current}"
            )
        return current

    return BeforeValidator(parse), pydantic.Field(json_schema_extra={"const": current})


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


_WITH_UNIT = {"anyOf": [{"type": "string", "pattern": r"^\s*[\d.].*[^\d\s]\s*$"}, {"const": 0}]}
_CHANCE = {"anyOf": [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "string"}]}

Time = Annotated[int, BeforeValidator(units.parse_time), WithJsonSchema(_WITH_UNIT)]
ClockTime = Annotated[int, BeforeValidator(units.parse_clock_time), WithJsonSchema(_WITH_UNIT)]
Delay = Annotated[int, BeforeValidator(units.parse_delay), WithJsonSchema(_WITH_UNIT)]
Rate = Annotated[int, BeforeValidator(units.parse_rate), WithJsonSchema(_WITH_UNIT)]
Length = Annotated[int, BeforeValidator(units.parse_length), WithJsonSchema(_WITH_UNIT)]
Chance = Annotated[float, BeforeValidator(units.parse_probability), WithJsonSchema(_CHANCE)]
Patterns = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
# Metadata for a list, and for a mapping, whose entries may all be commented out.
OR_EMPTY = BeforeValidator(lambda value: [] if value is None else value)
OR_NO_KEYS = BeforeValidator(lambda value: {} if value is None else value)
# Metadata for a list of which a single entry may be written without brackets.
ONE_OR_MORE = BeforeValidator(_listed)
# The default of a key that may be left out. Its type is not optional, so an empty value is an error.
ABSENT: Any = pydantic.Field(default_factory=lambda: None)
