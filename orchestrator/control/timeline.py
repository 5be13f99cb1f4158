"""The events of a run that a person would want to read of: its faults, and what was done about them."""

from __future__ import annotations

import enum
from typing import NamedTuple

from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind


class EventKind(enum.StrEnum):
    """The values are what results and run folders show. A timeline also has the events of bring-up."""

    # A fault has begun, or has ended.
    FAULT = "fault"
    OVER = "over"
    # The manager has heard that a part is broken or works again, or has begun to avoid a flapping link.
    DETECTED = "detected"
    MENDED = "mended"
    DAMPED = "damped"
    # New routes are in use.
    REROUTED = "rerouted"
    # The routes have left a drained part, its last frame has gone, or they lead over it again.
    DRAINED = "drained"
    EMPTY = "empty"
    UNDRAINED = "undrained"
    # A drain would have cut the fabric apart, or a failure has left a drained part as the only way.
    REFUSED = "refused"
    NEEDED = "needed"
    # A rollout: what it does with each device, what it finds after a batch, and how it has ended.
    WAITING = "waiting"
    SKIPPED = "skipped"
    REBOOTING = "rebooting"
    INTERRUPTED = "interrupted"
    UPGRADED = "upgraded"
    ADMITTED = "admitted"
    MET = "slo met"
    MISSED = "slo missed"
    ROLLED_BACK = "rolled back"
    ROLLOUT = "rollout"
    # A connection has given up on its peer.
    GAVE_UP = "gave up"
    # A port's PFC watchdog has tripped, or ports were found to hold each other back in a cycle.
    WATCHDOG = "watchdog"
    DEADLOCK = "deadlock"
    # The outcomes of `shrink`: a smaller group, a spare in a lost rank's place, or scripts started again.
    SHRUNK = "shrunk"
    REPLACED = "replaced"
    RESTARTED = "restarted"
    # The job is moving again after a fault.
    RECOVERED = "recovered"


class Event(NamedTuple):
    time: int
    kind: EventKind | BringUpKind
    what: str
    # The name of the link or device, if the event is the manager's news of one.
    where: str = ""
