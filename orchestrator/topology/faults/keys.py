"""The keys that say when a fault happens, for how long and how often, which all kinds share."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Annotated, NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.leniency import is_lenient
from fabriclab.core.units import NEVER, NS, exact_time
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.validation import ABSENT, Time, counted
from fabriclab.orchestrator.topology.keys.kinds import KindKeys

# The keys that set a fault's start to a time or a step.
START_KEYS = ("at", "step", "after")
# Every kind takes these, so none lists them. `until` is only for those that can last.
KEYS_OF_EVERY_KIND = (*START_KEYS, "standing", "until")
# Every kind that takes `duration` takes these too.
REPEAT_KEYS = ("every", "times")
# Each repeat is an event, and they go on until the transport gives up, which takes milliseconds.
_LEAST_PERIOD = 200 * NS
_FEW_REPEATS = 1_000


class FaultKeys(KindKeys):
    at: Time = 0
    """Counted from the job's start."""
    step: Annotated[int, counted(0, 10**12)] = ABSENT
    """In place of `at`: when the first rank has ended this many steps."""
    after: Time = 0
    """How long after `step`."""
    standing: bool = False
    """In place of `at`: in force since before the job, so the manager already knows."""
    duration: Time = ABSENT
    until: Time = ABSENT
    """Ends the fault and its repeats, counted from the job's start."""
    mtbf: Time = ABSENT
    """fail: the mean time from a repair to the next failure."""
    mttr: Time = ABSENT
    """fail: the mean time to repair. Without it nothing is repaired."""
    every: Time = ABSENT
    """With `duration`: repeats the fault, with this time from one start to the next."""
    times: Annotated[int, counted(1, 10**9)] = ABSENT
    """How often in all. Without it, `every` repeats until the job ends."""


class WrittenFault(NamedTuple):
    """A fault's keys, and where they were written, so that an error can point there."""

    entry: FaultKeys
    document: Document
    path: KeyPath = ()

    def error(self, *keys: str, problem: str) -> ConfigError:
        return self.document.error((*self.path, *keys), problem)

    def at(self, key: str) -> AbstractContextManager[None]:
        """Gives an error that is raised inside the place of this key."""
        return self.document.at(*self.path, key)


def check_timing(written: WrittenFault) -> None:
    entry = written.entry
    given = entry.given()
    if "step" in given and "at" in given:
        raise written.error("at", problem="does not go with step; use 'after' for a time from the step")
    if entry.standing and ("at" in given or "step" in given):
        raise written.error("standing", problem="does not go with at or step; keep one")
    if entry.until is not None and entry.until <= entry.at:
        raise written.error("until", problem="must be later than 'at'")
    if "after" in given and "step" not in given:
        raise written.error("after", problem="needs 'step'; use 'at' for a time from the job's start")
    if entry.duration == 0:
        raise written.error("duration", problem="must be longer than 0; try 5us")
    _check_repeats(written)


def _check_repeats(written: WrittenFault) -> None:
    entry = written.entry
    if entry.every is None:
        if (entry.times or 1) > 1:
            raise written.error("times", problem="needs 'every', the time from one start to the next")
        return
    if entry.duration is None:
        raise written.error("every", problem="needs 'duration', the time for which each repeat lasts")
    if entry.every <= entry.duration:
        raise written.error("every", problem="must be longer than duration, or the fault never ends")
    is_too_busy = entry.every < _LEAST_PERIOD and (entry.times or NEVER) > _FEW_REPEATS
    if is_too_busy and not is_lenient():
        rule = f"must be {exact_time(_LEAST_PERIOD)} or more, unless 'times' is at most {_FEW_REPEATS:,}"
        raise written.error("every", problem=f"{rule}; try 50us")
