"""The messages of one rank's Chakra execution trace, which the protobuf library decodes.

Only the fields that a replay needs are declared, under the numbers that Chakra's schema gives them. So
nothing has to be compiled, and the library skips the rest.
"""

from __future__ import annotations

import functools
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.orchestrator.files.text import read_bytes

MAX_FILE_BYTES = 256 * 2**20
GZIP_MAGIC = b"\x1f\x8b"
_PACKAGE = "fabriclab_chakra"
_SCALARS = {
    3: "double",
    5: "float",
    7: "int32",
    9: "int64",
    11: "uint32",
    13: "uint64",
    15: "sint32",
    17: "sint64",
    19: "fixed32",
    21: "fixed64",
    23: "sfixed32",
    25: "sfixed64",
    27: "bool",
    29: "string",
}
# For each message, its fields by number: the name, and the type, which is in brackets if it repeats.
_SCHEMA = {
    "Bools": {1: ("values", "[bool]")},
    "Attribute": {
        1: ("name", "string"),
        **{number: (f"{scalar}_val", scalar) for number, scalar in _SCALARS.items()},
        28: ("bool_list", "Bools"),
    },
    "Inputs": {1: ("values", "string")},
    "Metadata": {1: ("version", "string"), 2: ("attr", "[Attribute]")},
    "Node": {
        1: ("id", "uint64"),
        2: ("name", "string"),
        3: ("type", "int32"),
        4: ("ctrl_deps", "[uint64]"),
        5: ("data_deps", "[uint64]"),
        7: ("duration_micros", "uint64"),
        8: ("inputs", "Inputs"),
        10: ("attr", "[Attribute]"),
    },
}


class Node(NamedTuple):
    id: int
    name: str
    type: int
    control_edges: tuple[int, ...]
    data_edges: tuple[int, ...]
    microseconds: int
    # The text of its arguments, in which a metadata node lists the process groups.
    inputs: str
    # A value of a type that no replay needs is None.
    attributes: dict[str, Any]


def read_nodes(path: Path) -> Iterator[Node]:
    classes = _message_classes()
    from google.protobuf import message, proto

    stream = io.BytesIO(_unpacked(path))
    start = 0
    try:
        metadata = proto.parse_length_prefixed(classes["Metadata"], stream)
        if metadata is None:
            raise ConfigError(f"{path}: the file is empty; write the trace again")
        _require_metadata(path, metadata)
        start = stream.tell()
        while (node := proto.parse_length_prefixed(classes["Node"], stream)) is not None:
            yield Node(
                id=node.id,
                name=node.name,
                type=node.type,
                control_edges=tuple(node.ctrl_deps),
                data_edges=tuple(node.data_deps),
                microseconds=node.duration_micros,
                inputs=node.inputs.values,
                attributes={each.name: _value_of(each) for each in node.attr},
            )
            start = stream.tell()
    except ConfigError:
        raise
    except (message.DecodeError, ValueError, OverflowError, IndexError):
        raise ConfigError(
            f"{path}: at byte {start:,} it is cut short, or is no Chakra trace in protobuf; copy it again, "
            "or convert PyTorch's JSON with chakra_converter"
        ) from None


def _require_metadata(path: Path, metadata: Any) -> None:
    """A first node that was read as the metadata would be lost. It shows by the fields that it has."""
    from google.protobuf import unknown_fields

    if len(unknown_fields.UnknownFieldSet(metadata)):
        raise ConfigError(f"{path}: does not start with Chakra's GlobalMetadata; write the trace again")


def _value_of(attribute: Any) -> Any:
    field = attribute.WhichOneof("value")
    if field == "bool_list":
        return tuple(attribute.bool_list.values)
    return getattr(attribute, field) if field else None


def _unpacked(path: Path) -> bytes:
    raw = read_bytes(path, MAX_FILE_BYTES)
    if not raw.startswith(GZIP_MAGIC):
        return raw
    try:
        with gzip.open(io.BytesIO(raw)) as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise ConfigError(f"{path}: its gzip data is damaged or cut short; copy it again") from None
    if len(raw) > MAX_FILE_BYTES:
        limit = format_size(MAX_FILE_BYTES)
        raise ConfigError(f"{path}: unpacks to more than the limit of {limit}; trace fewer steps")
    return raw


@functools.cache
def _message_classes() -> dict[str, Any]:
    try:
        from google.protobuf import descriptor_pb2, message_factory
        from google.protobuf.proto import parse_length_prefixed  # noqa: F401
    except ImportError:
        raise ConfigError(
            "a Chakra trace needs protobuf 5.29 or later; install it with: pip install 'fabriclab[chakra]'"
        ) from None
    field_kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        declared = file.message_type.add(name=message_name)
        for number, (name, spelling) in fields.items():
            type_name = spelling.strip("[]")
            label = field_kind.LABEL_OPTIONAL if type_name == spelling else field_kind.LABEL_REPEATED
            field = declared.field.add(name=name, number=number, label=label)
            if type_name in _SCHEMA:
                field.type = field_kind.TYPE_MESSAGE
                field.type_name = f".{_PACKAGE}.{type_name}"
            else:
                field.type = getattr(field_kind, f"TYPE_{type_name.upper()}")
        if message_name == "Attribute":
            # Only the members of a oneof tell a value of 0 from none.
            declared.oneof_decl.add(name="value")
            for field in declared.field[1:]:
                field.oneof_index = 0
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{_PACKAGE}.{name}"] for name in _SCHEMA}
