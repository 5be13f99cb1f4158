"""One failure with its repair, which is what both rates and traces come to."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fabriclab.orchestrator.experiments.availability.parts import Part


class Cause(enum.StrEnum):
    """The kinds of failure. The first five are those of the kinds of part."""

    XPU = "xpu"
    SERVER = "server"
    NIC = "nic"
    SWITCH = "switch"
    CABLE = "cable"
    # A cable goes down and comes back by itself.
    FLAP = "flap"
    # The job crashes, and no part is broken.
    SOFTWARE = "software"


@dataclass(frozen=True, kw_only=True)
class Outage:
    start: int
    # None if the part is never repaired.
    end: int | None
    cause: Cause
    # What is broken meanwhile. For software, the server on which the job crashed, which stays usable.
    part: Part
    # What a trace says of it.
    note: str = ""
