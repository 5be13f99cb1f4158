"""The keys of a job, in a drill or in a job file."""

from __future__ import annotations

import re
import unicodedata
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fabriclab.core.errors import ConfigError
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
_KNOWN, _ = versioned(VERSION)


def normal_name(name: object) -> str:
    """Names that look alike are one name, however an editor stored their accents and spaces."""
    return unicodedata.normalize("NFC", str(name).translate(str.maketrans(PASTED_SPACES)))


def _name(value: object) -> str:
    name = normal_name(value) if isinstance(value, str | int) else ""
    if not (re.fullmatch(r"\S.{0,39}", name) and name.isprintable()):
        raise ConfigError("expected a line of up to 40 characters, such as train-1")
    return name


class JobKeys(Model):
    """They are checked as the flags of the same names are."""

    collective: Any = ABSENT
    workload: Any = ABSENT
    size: Any = ABSENT
    dtype: Any = ABSENT
    op: Any = ABSENT
    algo: Any = ABSENT
    iters: Any = ABSENT
    root: Any = ABSENT
    program: Any = ABSENT
    flows: Any = ABSENT
    script: Any = ABSENT
    module: Any = ABSENT
    args: Any = ABSENT
    nnodes: Any = ABSENT
    max_restarts: Any = ABSENT
    compute_rate: Any = ABSENT
    params: Annotated[dict[str, Any], OR_NO_KEYS] = ABSENT
    param: Annotated[dict[str, Any], OR_NO_KEYS] = ABSENT
    ranks: Any = ABSENT
    spares: Any = ABSENT


class ReserveKeys(Model):
    traffic_class: Annotated[str, BeforeValidator(normal_name)] = ABSENT
    priority: Annotated[int, counted(0, 7)] = ABSENT
    bandwidth: Rate = ABSENT
    reduce_slots: Annotated[int, counted(1, 2**20)] = ABSENT


class JobEntry(JobKeys):
    name: Annotated[str, BeforeValidator(_name)]
    xpus: Any = ABSENT
    background: bool = False
    reserve: Annotated[ReserveKeys, OR_NO_KEYS] = Field(default_factory=ReserveKeys)


class JobFile(Model):
    version: Annotated[int, _KNOWN] = VERSION
    isolation: bool = True
    jobs: Annotated[list[JobEntry], OR_EMPTY]
