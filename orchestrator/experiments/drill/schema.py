"""The keys of a drill file."""

from __future__ import annotations

import builtins
import difflib
import re
from typing import Annotated, Any, Generic, TypeVar

import pydantic
from pydantic import BeforeValidator, Field

from fabriclab.core.errors import ConfigError, FabricError, suggest
from fabriclab.model.counters import Counters
from fabriclab.orchestrator.diagnosis.finding import Cause
from fabriclab.orchestrator.files.validation import (
    ABSENT,
    OR_EMPTY,
    OR_NO_KEYS,
    Model,
    Patterns,
    Time,
    member_of,
    versioned,
)
from fabriclab.orchestrator.jobs.schema import FidelityKey, JobKeys, normal_name
from fabriclab.orchestrator.topology.firmware.rollout_plan import RolloutOutcome
from fabriclab.orchestrator.topology.keys.device_keys import Versions

VERSION = 1
HEALTHY = "none"
_CAUSES = (*(cause.value for cause in Cause), HEALTHY)
_KNOWN, _ = versioned(VERSION)

T = TypeVar("T", int, float)
Number = Annotated[float, Field(allow_inf_nan=False)]
JobName = Annotated[str, BeforeValidator(normal_name)]


class _Bounds(Model, Generic[T]):
    min: T = ABSENT
    max: T = ABSENT

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_a_bare_value(cls, data: Any) -> Any:
        if not data or not isinstance(data, dict):
            raise ConfigError(f"needs a bound; write {{max: {data or '...'}}}, {{min: ...}} or both")
        return data

    @pydantic.model_validator(mode="after")
    def _refuse_an_empty_range(self) -> Any:
        if None not in (self.min, self.max) and self.min > self.max:
            raise ConfigError("min is above max; swap them")
        return self


class TimeBounds(_Bounds[int]):
    min: Time = ABSENT
    max: Time = ABSENT


class Bounds(_Bounds[float]):
    min: Number = ABSENT
    max: Number = ABSENT


def _without_times_sign(value: object) -> object:
    return re.sub(r"\s*[xX\u00d7]$", "", value) if isinstance(value, str) and len(value) < 60 else value


class FactorBounds(Bounds):
    """Such as 2, or 2x."""

    min: Annotated[Number, BeforeValidator(_without_times_sign)] = ABSENT
    max: Annotated[Number, BeforeValidator(_without_times_sign)] = ABSENT


def _error_name(value: object) -> str:
    """One of ours in any letter case, or the class of a program's own exception."""
    name = str(value).strip()
    ours = {kind.__name__.lower(): kind.__name__ for kind in FabricError.__subclasses__()}
    nearest = difflib.get_close_matches(name.lower(), ours, n=1, cutoff=0.8)
    if name.lower() not in ours and ((nearest and not hasattr(builtins, name)) or not name.isidentifier()):
        raise ConfigError(
            f"'{name}' is not an error; did you mean '{ours[nearest[0]] if nearest else 'PeerUnreachable'}'?"
        )
    return ours.get(name.lower(), name)


_COUNTER_FIELDS: dict[str, Any] = dict.fromkeys(Counters.__struct_fields__, (Bounds, ABSENT))
CounterBounds = pydantic.create_model("CounterBounds", __base__=Model, **_COUNTER_FIELDS)


class JobExpect(Model):
    ok: bool = ABSENT
    time: TimeBounds = ABSENT
    p50: TimeBounds = ABSENT
    p95: TimeBounds = ABSENT
    p99: TimeBounds = ABSENT


def _cause(value: object) -> str:
    name = "-".join(re.split(r"[\s_-]+", str(value).strip().lower())).replace("polariz", "polaris")
    if name not in _CAUSES:
        raise ConfigError(f"'{value}' is not a cause; {suggest(name, _CAUSES)}")
    return name


class DiagnosisKeys(Model):
    cause: Annotated[str, BeforeValidator(_cause)] = ABSENT
    where: Patterns = ABSENT

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_a_bare_cause(cls, data: Any) -> Any:
        if not data:
            raise ConfigError("needs a cause or a place; write {cause: dead-device, where: sw0}, or none")
        return {"cause": data} if isinstance(data, str) else data


def _with_spaces(value: object) -> str:
    return re.sub(r"[\s_-]+", " ", str(value))


class RolloutExpect(Model):
    outcome: Annotated[RolloutOutcome, member_of(RolloutOutcome), BeforeValidator(_with_spaces)] = ABSENT
    firmware: dict[str, Versions] = Field(default_factory=dict)
    untouched: Patterns = ABSENT

    @pydantic.model_validator(mode="before")
    @classmethod
    def _take_a_bare_outcome(cls, data: Any) -> Any:
        if not data or (isinstance(data, dict) and not any(data.values())):
            raise ConfigError("needs an outcome; write done, or {outcome: rolled back, untouched: spine1}")
        return {"outcome": data} if isinstance(data, str) else data


class Expect(Model):
    ok: bool = ABSENT
    error: Annotated[str, BeforeValidator(_error_name)] = ABSENT
    invariants: bool = False
    same_results: bool = False
    all_faults_fire: bool = True
    succeeds_without_faults: bool = True
    time: TimeBounds = ABSENT
    p50: TimeBounds = ABSENT
    p95: TimeBounds = ABSENT
    p99: TimeBounds = ABSENT
    recovery: TimeBounds = ABSENT
    slowdown: FactorBounds = ABSENT
    counters: CounterBounds = ABSENT  # type: ignore[valid-type]
    diagnosis: DiagnosisKeys = ABSENT
    rollout: RolloutExpect = ABSENT
    jobs: Annotated[dict[JobName, JobExpect], OR_NO_KEYS] = Field(default_factory=dict)


class DrillJob(JobKeys):  # type: ignore[misc]
    job: Any = ABSENT


def _job_keys(value: object) -> object:
    """A bare name stands for a job file, and so do that file's own keys."""
    if isinstance(value, dict) and "jobs" in value:
        return {"job": value}
    return {"job": value} if isinstance(value, str) and value.lower().endswith((".yaml", ".yml")) else value


class DrillFile(Model):
    version: Annotated[int, _KNOWN] = VERSION
    topology: Any
    set: Annotated[dict[str, Any], OR_NO_KEYS] = Field(default_factory=dict)
    seed: Any = ABSENT
    time_limit: Any = ABSENT
    fidelity: FidelityKey = ABSENT
    ranks: Any = ABSENT
    spares: Any = ABSENT
    spare_servers: Any = ABSENT
    races: Any = ABSENT
    schedule: Any = ABSENT
    job: Annotated[DrillJob, OR_NO_KEYS, BeforeValidator(_job_keys)] = Field(default_factory=DrillJob)
    faults: Annotated[list[Any], OR_EMPTY] = Field(default_factory=list)
    deaths: Annotated[list[Any], OR_EMPTY] = Field(default_factory=list)
    expect: Annotated[Expect, OR_NO_KEYS] = Field(default_factory=Expect)
