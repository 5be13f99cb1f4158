"""What a diagnosis comes to."""

from __future__ import annotations

from typing import NamedTuple

CAUSES = (
    "link-down",
    "flapping-link",
    "lossy-link",
    "slow-link",
    "black-hole",
    "dead-device",
    "straggler",
    "incast",
    "pfc-storm",
    "qos-misclassified",
    "hash-polarisation",
    "firmware-mismatch",
    "miswired",
)


class Finding(NamedTuple):
    cause: str
    # A link's or a device's name.
    where: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.cause} at {self.where}: {self.evidence}"
