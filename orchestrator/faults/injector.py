"""Makes each fault act when its time or its step comes."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from fabriclab.core.rng import stream
from fabriclab.core.units import NEVER
from fabriclab.model.management import MANAGEMENT_LATENCY, DropFrame, Miscompute, Pause, WatchStep
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import FAULT_BEGINS, FAULT_ENDS, ControlQueue
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.topology.faults.entries import Fault
from fabriclab.orchestrator.topology.loading.load import Topology

# After this many mean cycles, a part that fails at random has forgotten how it started.
_CYCLES_TO_FORGET = 20


class FaultInjector:
    def __init__(
        self,
        topology: Topology,
        seed: int,
        control_queue: ControlQueue,
        links: LinkStates,
        devices: Devices,
        knowing_already: Callable[[], AbstractContextManager[None]],
        quiet_until: Callable[[], int],
    ) -> None:
        """`quiet_until` gives a time, before which no fault can matter to any frame."""
        # When each fault first acted, and when it was first due to.
        self.fired: dict[int, int] = {}
        self.armed: dict[int, int] = {}
        # Once the job is over no fault begins. Those that are under way still end.
        self.is_over = False
        self._faults = topology.faults
        self._wiring = topology.wiring
        self._seed = seed
        self._control_queue = control_queue
        self._links = links
        self._devices = devices
        self._knowing_already = knowing_already
        self._quiet_until = quiet_until
        self._stopped: set[int] = set()
        # What was put off because nothing was due, each with the way to plan it again.
        self._skips: dict[Callable[[], None], Callable[[], None]] = {}
        self._awaiting_step: dict[int, list[int]] = {}

    def start(self) -> None:
        self._links.start()
        for number in range(len(self._faults)):
            self.plan(number)

    def plan(self, number: int) -> None:
        """Also for a fault that is added to the topology while the job runs."""
        entry = self._faults[number].entry
        if entry.until is not None:
            self.stop(number, entry.until)
        if entry.standing:
            with self._knowing_already():
                self._begin(number, 0)
        elif entry.step:
            self._awaiting_step.setdefault(entry.step, []).append(number)
            for xpu in range(self._wiring.xpus):
                self._devices.order(xpu, WatchStep(entry.step))
        else:
            self._plan(entry.at + entry.after, number, 0)

    def stop(self, number: int, time: int) -> None:
        self._control_queue.at(time, FAULT_ENDS, partial(self._stop, number))

    def _stop(self, number: int) -> None:
        self._stopped.add(number)
        if number in self.fired:
            self._end(number, self._faults[number])

    def on_step(self, steps: int, time: int) -> None:
        for number in self._awaiting_step.pop(steps, ()):
            self._plan(time + max(self._faults[number].entry.after, MANAGEMENT_LATENCY), number, 0)

    def note_fired(self, number: int, time: int) -> None:
        self.fired.setdefault(number, time)
        self._control_queue.note("fault", str(self._faults[number]), time)

    def _plan(self, time: int, number: int, repeat: int) -> None:
        self._control_queue.at(time, FAULT_BEGINS, partial(self._begin, number, repeat))

    def _begin(self, number: int, repeat: int) -> None:
        if self.is_over or number in self._stopped:
            return
        fault = self._faults[number]
        now = self._control_queue.now
        self.armed.setdefault(number, now)
        if fault.kind == "fail":
            self._start_failing(number, fault)
            return
        if fault.entry.every:
            self._plan_next_flap(number, repeat)
        if fault.kind not in ("drop", "miscompute"):
            self.note_fired(number, now)
        self._act(number, fault)
        if fault.entry.duration:
            self._control_queue.at(now + fault.entry.duration, FAULT_ENDS, partial(self._end, number, fault))

    def wake(self) -> None:
        """A program has run, perhaps sooner than it seemed when repeats were skipped."""
        skips = self._skips
        self._skips = {}
        for action, plan_again in skips.items():
            self._control_queue.cancel(action)
            plan_again()

    def _plan_repeat(
        self, time: int, begin: Callable[[], None], plan_again: Callable[[], None] | None
    ) -> None:
        def action() -> None:
            self._skips.pop(action, None)
            begin()

        self._control_queue.at(time, FAULT_BEGINS, action)
        if plan_again:
            self._skips[action] = plan_again

    def _plan_next_flap(self, number: int, repeat: int) -> None:
        entry = self._faults[number].entry
        first = self.armed[number]
        last = (self._faults[number].entry.times or NEVER) - 1
        soonest = max(repeat + 1, -((first - self._control_queue.now) // entry.every))
        # Of the flaps that pass while nothing happens, only the last few can matter.
        chosen = max(soonest, min((self._quiet_until() - first) // entry.every - 1, last))
        if chosen <= last:
            plan_again = partial(self._plan_next_flap, number, repeat) if chosen > soonest else None
            self._plan_repeat(first + chosen * entry.every, partial(self._begin, number, chosen), plan_again)

    def _act(self, number: int, fault: Fault) -> None:
        links = self._links
        devices = self._devices
        for channel in fault.channels:
            if fault.kind == "drop":
                links.order(self._wiring.sender(channel), DropFrame(channel, fault.entry.nth, number))
            elif fault.changes:
                links.change(channel, number, fault.changes)
            elif fault.kind == "up":
                self._mend(channel)
            else:
                links.hold_down(channel, number)
        if fault.kind in ("kill", "restart"):
            self._kill(fault.devices)
        if fault.kind == "restart":
            # In a round of its own, so that a death which the kill brought to light is dealt with first.
            self._control_queue.at(
                self._control_queue.now, FAULT_ENDS, partial(devices.restart, fault.devices)
            )
        for device in fault.devices if fault.kind in ("pause", "miscompute") else ():
            devices.order(
                device, Pause(fault.entry.duration) if fault.kind == "pause" else Miscompute(number)
            )

    def _mend(self, channel: int) -> None:
        self._links.release(channel, None)
        for number, fault in enumerate(self._faults):
            if fault.kind == "blackhole":
                self._links.change(channel, number, None)

    def _kill(self, devices: list[int]) -> None:
        self._devices.kill(devices, lambda device: f"{self._wiring.device_name(device)} was killed")

    def _end(self, number: int, fault: Fault) -> None:
        self._control_queue.note("over", str(fault))
        for channel in fault.channels:
            if fault.changes:
                self._links.change(channel, number, None)
            else:
                self._links.release(channel, number)
        if fault.kind in ("kill", "fail") and not self.is_over:
            self._devices.restart(fault.devices)

    def _start_failing(self, number: int, fault: Fault) -> None:
        cables: dict[int, list[int]] = {}
        for channel in fault.channels:
            cables.setdefault(channel >> 1, []).append(channel)
        parts = [
            Fault("flap", self._wiring.cable_name(cable), each, [], fault.entry, {})
            for cable, each in cables.items()
        ]
        parts += [
            Fault("kill", self._wiring.device_name(each), [], [each], fault.entry, {})
            for each in fault.devices
        ]
        for part in parts:
            self._plan_failure(
                number, part, stream(self._seed, "failures", str(part)).random, self._control_queue.now
            )

    def _plan_failure(self, number: int, part: Fault, draw: Callable[[], float], sound_from: int) -> None:
        entry = part.entry
        start = max(sound_from, self._control_queue.now)
        end = self.armed[number] + (entry.duration or NEVER)
        skipped = start
        if entry.mttr and not part.devices:
            skipped = max(
                start, min(self._quiet_until(), end) - _CYCLES_TO_FORGET * (entry.mtbf + entry.mttr)
            )
        time = skipped + _exponential(entry.mtbf, draw)
        if time < end:
            plan_again = (
                partial(self._plan_failure, number, part, draw, sound_from) if skipped > start else None
            )
            self._plan_repeat(time, partial(self._fail, number, part, draw), plan_again)

    def _fail(self, number: int, part: Fault, draw: Callable[[], float]) -> None:
        if self.is_over or number in self._stopped:
            return
        now = self._control_queue.now
        self.fired.setdefault(number, now)
        self._control_queue.note("fault", str(part))
        if part.entry.mttr:
            repaired = now + _exponential(part.entry.mttr, draw)
            self._control_queue.at(repaired, FAULT_ENDS, partial(self._end, number, part))
            self._plan_failure(number, part, draw, repaired)
        self._act(number, part)


def _exponential(mean: int, draw: Callable[[], float]) -> int:
    return 1 + int(-mean * math.log(1 - draw()))
