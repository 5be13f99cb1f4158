"""The keys of a job, in a drill or in a job file."""

from __future__ import annotations

import re
import unicodedata
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from fabriclab.core.errors import ConfigError
from fabriclab.model.fidelity import Fidelity, parse_fidelity
from fabriclab.model.job_options import JOB_OPTIONS
from fabriclab.orchestrator.files.text import PASTED_SPACES
from fabriclab.orchestrator.files.validation import (
    ABSENT,
    OR_EMPTY,
    OR_NO_KEYS,
    Model,
    Rate,
    counted,
    versioned,
)

VERSION = 1
_KNOWN_VERSION, _ = versioned(VERSION)
FidelityKey = Annotated[Fidelity, BeforeValidator(parse_fidelity, json_schema_input_type=str)]


def normal_name(name: object) -> str:
    """Names that look alike are one name, however an editor stored their accents and spaces."""
    return unicodedata.normalize("NFC", str(name).translate(str.maketrans(PASTED_SPACES)))


def _name(value: object) -> str:
    name = normal_name(value) if isinstance(value, str | int) else ""
    if not (re.fullmatch(r"\S.{0,39}", name) and name.isprintable()):
        raise ConfigError("expected a line of up to 40 characters, such as train-1")
    return name


def _job_fields() -> dict[str, Any]:
    """Any value passes here, since the kind of job parses it as it parses the flag of the same name."""
    mapping = Annotated[dict[str, Any], OR_NO_KEYS]
    fields: dict[str, Any] = {}
    for name, declared in JOB_OPTIONS.items():
        fields[name] = (mapping if declared.is_mapping else Any, ABSENT)
    # A file may also spell the parameters as their flag does.
    fields["param"] = fields["params"]
    # Only a drill can name a job file, since job files do not nest.
    del fields["job"]
    fields["fidelity"] = (FidelityKey, ABSENT)
    return fields


JobKeys: Any = create_model("JobKeys", __base__=Model, **_job_fields())


class ReserveKeys(Model):
    traffic_class: Annotated[str, BeforeValidator(normal_name)] = ABSENT
    priority: Annotated[int, counted(0, 7)] = ABSENT
    bandwidth: Rate = ABSENT
    reduce_slots: Annotated[int, counted(1, 2**20)] = ABSENT


class JobEntry(JobKeys):  # type: ignore[misc]
    name: Annotated[str, BeforeValidator(_name)]
    xpus: Any = ABSENT
    background: bool = False
    reserve: Annotated[ReserveKeys, OR_NO_KEYS] = Field(default_factory=ReserveKeys)


class JobFile(Model):
    version: Annotated[int, _KNOWN_VERSION] = VERSION
    isolation: bool = True
    fidelity: FidelityKey = ABSENT
    jobs: Annotated[list[JobEntry], OR_EMPTY]
