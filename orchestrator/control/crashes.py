"""Deaths that nobody scheduled: each is logged so exactly that a replay comes to the same digest.

A run is a series of rounds, the same in every placement. A dead worker counts as having run up to the last
time that it answered for, and each of its channels as cut after the last item that got through. Its devices
are removed, as by a `kill`, in a round of their own right after.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.runtime.protocol import Silence

T = TypeVar("T")


class Death(msgspec.Struct, forbid_unknown_fields=True):
    round: int
    time: int
    how: str
    devices: list[int]
    silent_since: int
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
        """Round 0. Nothing can be silenced before it exists, but no time passes in it."""
        self._clock.start()
        self.round(lambda: None)

    def round(self, action: Callable[[], T]) -> T:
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
        clock = self._clock
        devices = self._devices
        now = self._control_queue.now
        lost = clock.lost
        clock.lost = []
        fresh = {
            each.worker: Death(self._round, now, each.how, devices.hosted_by(each.worker), each.reached, {})
            for each in lost
        }
        deaths = [
            death for death in (*self._to_replay.pop(self._round, ()), *fresh.values()) if death.devices
        ]
        causes = {number: death.how for death in deaths for number in death.devices}
        for death in deaths:
            self._control_queue.note("fault", death.how)
        self._begin_round()
        devices.kill(causes, causes.__getitem__)
        for worker, death in fresh.items():
            death.cuts = clock.cuts.pop(worker, {})
        self.log += deaths
