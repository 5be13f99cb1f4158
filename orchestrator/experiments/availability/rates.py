"""How often each kind of part fails and how long it stays down, from the defaults and from a user's file."""

from __future__ import annotations

import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Annotated, Any, Final, Literal

from pydantic import BeforeValidator, PlainValidator, create_model, model_validator

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import YEAR, parse_time
from fabriclab.orchestrator.experiments.availability.outages import Cause
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import (
    ABSENT,
    OR_NO_KEYS,
    Model,
    one_of,
    validate,
    versioned,
)
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.keys.optics import optics_named

VERSION = 1
_SMALLEST_FILE = "'xpu: {mtbf: 9y, repair: 4h}'"
NEVER: Final = "never"
BY_OPTICS: Final = "optics"
# For a cable that names no optics. In Alibaba's HPN, 0.057% of the links from NICs to ToRs fail each month.
_PLAIN_CABLE_MTBF = 146 * YEAR
_KNOWN_VERSION, _ = versioned(VERSION)

Mtbf = int | Literal["never", "optics"]


def parse_long_time(value: object) -> int:
    """Its advice names the units of an operator's day, where `parse_time` would suggest nanoseconds."""
    try:
        return parse_time(value)
    except ConfigError as error:
        advice = re.sub(r"such as (\S+)ns or \S+us", r"such as \1min or \1h", str(error))
        raise ConfigError(advice.replace("100ns or 1.5us", "10min or 1.5d")) from None


_LongTime = Annotated[int, BeforeValidator(parse_long_time)]


class Repair(Model):
    """A log-normal time, which is a fixed one if its median and its mean are equal."""

    median: _LongTime
    mean: _LongTime

    @model_validator(mode="after")
    def _check(self) -> Repair:
        if self.mean < self.median:
            raise ConfigError("the mean is below the median, which no log-normal time has; swap them")
        if self.mean and not self.median:
            raise ConfigError("a median of 0 needs a mean of 0; raise the median")
        return self

    def at(self, quantile: float) -> int:
        """The time that this share of the repairs stay below."""
        if self.mean == self.median:
            return self.mean
        sigma = math.sqrt(2 * math.log(self.mean / self.median))
        return round(self.median * math.exp(sigma * NormalDist().inv_cdf(quantile)))


def _mtbf(value: object) -> int | str:
    word = str(value).strip().lower()
    if word in (NEVER, BY_OPTICS):
        return word
    if mtbf := parse_long_time(value):
        return mtbf
    raise ConfigError(f"a part would fail all the time; write a time above 0, or {NEVER}")


def _repair(value: object) -> object:
    if isinstance(value, dict):
        return value
    # A mistake in a single time is then reported at the key that the user wrote.
    parse_long_time(value)
    return {"median": value, "mean": value}


class _RateKeys(Model):
    mtbf: Annotated[Any, PlainValidator(_mtbf)] = ABSENT
    repair: Annotated[Repair, BeforeValidator(_repair)] = ABSENT


class _CommonKeys(Model):
    version: Annotated[int, _KNOWN_VERSION] = VERSION
    others: Annotated[str, one_of("default", NEVER)] = "default"


_KINDS: dict[str, Any] = {cause.value: (Annotated[_RateKeys, OR_NO_KEYS], ABSENT) for cause in Cause}
RatesFile: Any = create_model("RatesFile", __base__=_CommonKeys, **_KINDS)


@dataclass(frozen=True)
class Rate:
    # The mean time for which one part works, from a repair to its next failure.
    mtbf: Mtbf
    repair: Repair
    is_default: bool

    def mtbf_with(self, optics: str | None) -> float:
        """That of one part, which has these optics if it is a cable."""
        if isinstance(self.mtbf, int):
            return self.mtbf
        if self.mtbf == NEVER:
            return math.inf
        return YEAR / optics_named(optics).failures_per_year if optics else _PLAIN_CABLE_MTBF


Rates = dict[Cause, Rate]


@functools.cache
def default_rates() -> Rates:
    keys = validate(RatesFile, read_yaml(Path(__file__).with_suffix(".yaml")))
    return {cause: Rate(**getattr(keys, cause).given(), is_default=True) for cause in Cause}


def read_rates(path: Path) -> Rates:
    try:
        document = read_yaml(path)
    except ConfigError as error:
        # The reader suggests starting from a bundled file, but none of those has rates.
        raise ConfigError(re.sub(r"the output of 'fabriclab show \w+'", _SMALLEST_FILE, str(error))) from None
    return rates_in(document)


def rates_in(document: Document) -> Rates:
    """What the file leaves out keeps its default, unless `others` says that it never fails."""
    keys = validate(RatesFile, document)
    rates = {}
    for cause, usual in default_rates().items():
        own: _RateKeys | None = getattr(keys, cause)
        if own is None:
            rates[cause] = Rate(NEVER, usual.repair, is_default=False) if keys.others == NEVER else usual
            continue
        if own.mtbf == BY_OPTICS and cause is not Cause.CABLE:
            raise document.error((cause.value, "mtbf"), "only a cable's follows its optics; write a time")
        rates[cause] = Rate(own.mtbf or usual.mtbf, own.repair or usual.repair, is_default=own.mtbf is None)
    return rates
