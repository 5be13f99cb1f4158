"""The keys for what releases bring, who may sign their images, and what a rollout is held to."""

from __future__ import annotations

from typing import Annotated, Any

import pydantic
from pydantic import Field

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.validation import (
    ABSENT,
    ONE_OR_MORE,
    OR_EMPTY,
    Model,
    Patterns,
    Time,
    counted,
    versioned,
)
from fabriclab.orchestrator.topology.keys.device_keys import Version, Versions
from fabriclab.orchestrator.topology.keys.sections import OverrideKeys

SIGNATURE_VERSION = 1
_IS_KNOWN_VERSION, _VERSION_IN_SCHEMA = versioned(SIGNATURE_VERSION)
# A rank keeps the times of 100,000 steps, and a rollout needs some for each batch.
_MOST_STEPS = 10_000


class ReleaseKeys(Model):
    """Settings that a NIC or switch has for as long as it runs some versions."""

    firmware: Versions
    """Such as '2.11', '2.*' or '>=2.1, <3'."""
    match: Patterns = ABSENT
    """By default, every NIC and switch."""
    set: OverrideKeys
    """Switch keys for the device itself, and link keys for both directions of its cables."""


class FirmwareKeys(Model):
    """What is known of the firmware that devices run, or may be upgraded to."""

    trusted_keys: Annotated[list[str], ONE_OR_MORE, OR_EMPTY] = Field(default_factory=list)
    """Ed25519 public keys in PEM, as files or as text. With any, an upgrade needs a signed image."""
    releases: Annotated[list[ReleaseKeys], OR_EMPTY] = Field(default_factory=list)
    """In order; the last one to give a key wins."""


class Signature(Model):
    """What `fabriclab sign` writes beside an image. In a record of a run it stands for the image."""

    version: Annotated[int, _IS_KNOWN_VERSION, _VERSION_IN_SCHEMA] = SIGNATURE_VERSION
    firmware: Version
    sha256: str
    """Of the image, in hexadecimal."""
    signature: str
    """In Base64."""


class LatencyTarget(Model):
    """The longest that the job's steps, or its requests, may take once a batch is back in service."""

    p50: Time = ABSENT
    p95: Time = ABSENT
    p99: Time = ABSENT
    steps: Annotated[int, counted(1, _MOST_STEPS)] = 3
    """How many to measure after each batch."""
    job: str = ABSENT
    """Of several jobs, the one to measure. By default, each in the foreground."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _require_a_bound(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.keys() <= {"steps", "job"}:
            raise ConfigError("needs a percentile and a time; write it like {p99: 50us}")
        return data

    def watches(self, job: str, *, is_background: bool) -> bool:
        return not is_background if self.job is None else job.lower() == self.job.strip().lower()

    @property
    def bounds(self) -> dict[int, int]:
        """By percentile."""
        given = {50: self.p50, 95: self.p95, 99: self.p99}
        return {share: bound for share, bound in given.items() if bound is not None}
