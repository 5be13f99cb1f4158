"""Crashes: deaths of workers that no fault scheduled, logged so exactly that a replay has the same digest.

A scheduled kill is repeatable, since it comes at a virtual time. A crash comes at a wall time, part way
through a grant, when some of the worker's batches have arrived and others never will. To repeat it, the log
has to say what the rest of the fabric saw of that worker, in terms that do not depend on the placement.

For that, a run is a series of *rounds*, each one tick of the clock or one action of the control queue. Rounds
are the same in every placement, so their numbers say when a crash came to light. The dead worker counts as
having run up to the last time that it answered for. Each of its neighbours says which item was the last that
it got on each channel from it, and these are the *cuts*. The worker's devices are then removed, as by a
`kill`, in a round of their own right after.

A replay kills nothing at a wall time. As the logged round begins, it tells the workers to *silence* those
devices: to run none of their events from the logged time on, and to cut their channels after the logged
items. The others then see exactly what they saw before, even if all the devices share one process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.runtime.protocol import Silence

T = TypeVar("T")


class Death(msgspec.Struct, forbid_unknown_fields=True):
    """One crash, as run folders and drills store it."""

    # The round in which it came to light, and the time at the end of that round.
    round: int
    time: int
    how: str
    devices: list[int]
    # The devices ran every event before this time.
    silent_since: int
    # For each channel from those devices, the order of the last item that got through.
    cuts: dict[int, int]


def read_deaths(written: object, devices: int) -> list[Death]:
    try:
        deaths = msgspec.convert(written, list[Death], str_keys=True)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{error}; fabriclab writes this part, so restore it or remove it") from None
    if any(not 0 <= device < devices for death in deaths for device in death.devices):
        raise ConfigError("names a device that the topology lacks; use the topology that it was recorded on")
    return deaths


class CrashLog:
    def __init__(
        self, clock: Clock, devices: Devices, control_queue: ControlQueue, to_replay: Iterable[Death]
    ) -> None:
        self.log: list[Death] = []
        self._clock = clock
        self._devices = devices
        self._control_queue = control_queue
        self._round = -1
        self._to_replay: dict[int, list[Death]] = {}
        for death in to_replay:
            self._to_replay.setdefault(death.round, []).append(death)

    def start(self) -> None:
        """Sets the workers up, as round 0. No time passes in it, so a replay can silence devices after it."""
        self._clock.start()
        self.round(lambda: None)

    def round(self, action: Callable[[], T]) -> T:
        """Runs the action as one round, and then deals with any crash that it has brought to light."""
        self._begin_round()
        value = action()
        while self._clock.lost or self._round in self._to_replay:
            self._handle_crashes()
        return value

    def _begin_round(self) -> None:
        self._round += 1
        for death in self._to_replay.get(self._round, ()):
            self._clock.silence(Silence(death.devices, death.silent_since, death.cuts))

    def _handle_crashes(self) -> None:
        """Kills the devices of the workers that crashed in this round, whether just now or in the log."""
        fresh = self._take_fresh_crashes()
        replayed = self._to_replay.pop(self._round, [])
        deaths = [death for death in (*replayed, *fresh.values()) if death.devices]
        cause_of = {device: death.how for death in deaths for device in death.devices}
        for death in deaths:
            self._control_queue.note(EventKind.FAULT, death.how)
        self._begin_round()
        self._devices.kill(cause_of, cause_of.__getitem__)
        # The kill has made every neighbour take in what it could, so only now are the cuts complete.
        for worker, death in fresh.items():
            death.cuts = self._clock.cuts.pop(worker, {})
        self.log += deaths

    def _take_fresh_crashes(self) -> dict[int, Death]:
        """By worker. Their cuts are still to be filled in."""
        lost_workers = self._clock.lost
        self._clock.lost = []
        return {
            lost.worker: Death(
                round=self._round,
                time=self._control_queue.now,
                how=lost.how,
                devices=self._devices.hosted_by(lost.worker),
                silent_since=lost.reached,
                cuts={},
            )
            for lost in lost_workers
        }
