"""Makes each fault act when its time or its step comes, repeats it, and ends it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from fabriclab.core.units import NEVER
from fabriclab.model.management import MANAGEMENT_LATENCY, WatchStep
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.faults.device_state import DeviceStates
from fabriclab.orchestrator.faults.drain_state import DrainStates
from fabriclab.orchestrator.faults.handle import FabricHandle
from fabriclab.orchestrator.faults.host_link_state import HostLinkStates
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.faults.rollout import Rollouts
from fabriclab.orchestrator.faults.schedule import FaultSchedule, Timetable
from fabriclab.orchestrator.topology.faults.fault import Trigger
from fabriclab.orchestrator.topology.loading.load import Topology


class FaultInjector:
    """A fault is known by its number, which is its index in the topology."""

    def __init__(
        self,
        topology: Topology,
        *,
        timetable: Timetable,
        links: LinkStates,
        host_links: HostLinkStates,
        drains: DrainStates,
        devices: Devices,
        device_states: DeviceStates,
        manager: ManagerLife,
        rollouts: Rollouts,
        already_known: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """The manager hears with no delay of whatever happens inside `already_known`."""
        # By fault: when its time or step first came, and when it first had an effect.
        self.armed = timetable.armed
        self.fired = timetable.fired
        self.refused = timetable.refused
        self._faults = topology.faults
        self._wiring = topology.wiring
        self._timetable = timetable
        self._control_queue = timetable.control_queue
        self._links = links
        self._host_links = host_links
        self._drains = drains
        self._devices = devices
        self._rollouts = rollouts
        self._device_states = device_states
        self._manager = manager
        self._already_known = already_known
        # By a count of steps, the faults that wait for the first rank to have ended that many.
        self._awaiting_step: dict[int, list[int]] = {}

    @property
    def is_over(self) -> bool:
        """Once the job is over no fault begins. Those that are under way still end."""
        return self._timetable.is_job_over

    @is_over.setter
    def is_over(self, is_over: bool) -> None:
        self._timetable.is_job_over = is_over

    def start(self) -> None:
        self._links.start()
        for number in range(len(self._faults)):
            self.plan(number)

    def plan(self, number: int) -> None:
        """Plans a fault's start and its `until`. A cluster also calls this for a fault that it has added."""
        entry = self._faults[number].entry
        if entry.until is not None:
            self.stop(number, entry.until)
        if entry.standing:
            with self._already_known():
                self._begin(number, repeat=0)
        elif entry.step:
            self._awaiting_step.setdefault(entry.step, []).append(number)
            for xpu in range(self._wiring.xpus):
                self._devices.order(xpu, WatchStep(entry.step))
        else:
            self._plan_first(number, entry.at + entry.after)

    def stop(self, number: int, time: int) -> None:
        """At that time the fault is undone if it has fired, and it never begins again."""
        self._control_queue.at(time, Phase.FAULT_ENDS, partial(self._stop, number))
        self._note_possible_restart(number, time)

    def _note_possible_restart(self, number: int, time: int) -> None:
        if self._faults[number].hits_manager:
            self._manager.expect_restart(time)

    def on_step(self, steps: int, time: int) -> None:
        for number in self._awaiting_step.pop(steps, ()):
            delay = max(self._faults[number].entry.after, MANAGEMENT_LATENCY)
            self._plan_first(number, time + delay)

    def note_fired(self, number: int, time: int) -> None:
        """For a fault that traffic triggers, when a device reports that it has."""
        FaultSchedule(self._timetable, number).note_fired(str(self._faults[number]), time)

    def wake(self) -> None:
        """Call this when a program has run, perhaps sooner than was forecast when repeats were skipped."""
        self._timetable.wake()

    def _handle(self, number: int) -> FabricHandle:
        return FabricHandle(
            wiring=self._wiring,
            fault_number=number,
            schedule=FaultSchedule(self._timetable, number),
            links=self._links,
            host_links=self._host_links,
            drains=self._drains,
            devices=self._devices,
            device_states=self._device_states,
            manager=self._manager,
            rollouts=self._rollouts,
            all_faults=self._faults,
        )

    def _plan_first(self, number: int, time: int) -> None:
        self._control_queue.at(time, Phase.FAULT_BEGINS, partial(self._begin, number, repeat=0))
        if self._faults[number].is_repair:
            self._note_possible_restart(number, time)

    def _begin(self, number: int, repeat: int) -> None:
        fault = self._faults[number]
        fabric = self._handle(number)
        schedule = fabric.schedule
        if schedule.is_cancelled:
            return
        self.armed.setdefault(number, schedule.now)
        if fault.entry.every:
            self._plan_repeat(number, after=repeat)
        if fault.trigger is Trigger.TIME:
            schedule.note_fired(str(fault))
        fault.act(fabric)
        if fault.undo_after:
            schedule.end_at(schedule.now + fault.undo_after, str(fault), partial(fault.undo, fabric))
            self._note_possible_restart(number, schedule.now + fault.undo_after)

    def _plan_repeat(self, number: int, after: int) -> None:
        """Repeats count from 0, and repeat n begins n periods after the fault was armed."""
        entry = self._faults[number].entry
        first_time = self.armed[number]
        last = (entry.times or NEVER) - 1
        periods_passed, rest = divmod(self._control_queue.now - first_time, entry.every)
        first_still_to_come = periods_passed + 1 if rest else periods_passed
        soonest = max(after + 1, first_still_to_come)
        # Of the repeats that fall while the fabric is quiet, only the last two can matter.
        last_but_one_in_the_quiet = (self._timetable.quiet_until() - first_time) // entry.every - 1
        may_skip = self._faults[number].may_skip_repeats
        chosen = max(soonest, min(last_but_one_in_the_quiet, last)) if may_skip else soonest
        if chosen > last:
            return
        plan_again = partial(self._plan_repeat, number, after) if chosen > soonest else None
        self._timetable.begin_at(
            first_time + chosen * entry.every, partial(self._begin, number, chosen), plan_again
        )

    def _stop(self, number: int) -> None:
        self._timetable.stopped.add(number)
        if number in self.fired:
            fault = self._faults[number]
            fabric = self._handle(number)
            fabric.schedule.end_now(str(fault), partial(fault.undo, fabric))
