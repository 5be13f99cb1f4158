"""What a diagnosis comes to."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Cause(enum.StrEnum):
    """The values are what the output shows, and what a drill's `expect.diagnosis` names."""

    LINK_DOWN = "link-down"
    FLAPPING_LINK = "flapping-link"
    LOSSY_LINK = "lossy-link"
    SLOW_LINK = "slow-link"
    BLACK_HOLE = "black-hole"
    DEAD_DEVICE = "dead-device"
    STRAGGLER = "straggler"
    INCAST = "incast"
    PFC_STORM = "pfc-storm"
    QOS_MISCLASSIFIED = "qos-misclassified"
    HASH_POLARISATION = "hash-polarisation"
    FIRMWARE_MISMATCH = "firmware-mismatch"
    MISWIRED = "miswired"
    MTU_MISMATCH = "mtu-mismatch"
    DYING_OPTIC = "dying-optic"
    DEGRADED_SWITCH = "degraded-switch"
    HUNG_DEVICE = "hung-device"
    SLOW_XPU = "slow-xpu"
    DEAD_MANAGER = "dead-manager"
    STARVED_CLASS = "starved-class"
    SMALL_WINDOW = "small-window"
    SHORT_HEADROOM = "short-headroom"
    RANK_ORDER = "rank-order"
    MISSING_RANK = "missing-rank"


# The causes that show in ports' states and in the manager's news. The others need counts of frames.
FOUND_WITHOUT_FRAMES = (
    Cause.LINK_DOWN,
    Cause.FLAPPING_LINK,
    Cause.SLOW_LINK,
    Cause.BLACK_HOLE,
    Cause.DEAD_DEVICE,
    Cause.FIRMWARE_MISMATCH,
    Cause.MISWIRED,
    Cause.DEAD_MANAGER,
    Cause.SLOW_XPU,
)


class Finding(NamedTuple):
    cause: Cause
    # The name of a cable or a device.
    where: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.cause} at {self.where}: {self.evidence}"
