"""`fail`: each link or device fails and is repaired at random, after exponentially distributed times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from fabriclab.core.rng import stream
from fabriclab.core.units import NEVER, US, format_time
from fabriclab.model.channels import cable_of
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import CableState, Effect, Fault, Target, Trigger
from fabriclab.orchestrator.topology.faults.keys import WrittenFault
from fabriclab.orchestrator.topology.faults.kinds.flap import Flap
from fabriclab.orchestrator.topology.faults.kinds.kill import Kill
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric

# After this many mean cycles of failure and repair, a part's state no longer depends on how it started.
_CYCLES_TO_FORGET = 20


class Fail(Fault):
    key = "fail"
    order = 13
    help = "Makes each of these links or devices fail at random, by `mtbf` and `mttr`."
    needs = ("mtbf",)
    takes = ("mttr", "duration")
    names = Target.LINKS_OR_DEVICES
    can_last = True
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    hits_host_links = True
    trigger = Trigger.CHANCE
    kills_devices = True
    cable_state = CableState.FAILING

    @classmethod
    def check_keys(cls, written: WrittenFault) -> None:
        super().check_keys(written)
        for key in ("mtbf", "mttr"):
            if written.entry.given().get(key, NEVER) < US:
                raise written.error(key, problem="must be 1us or more; try 50us")

    def act(self, fabric: RunningFabric) -> None:
        for failure in self._failure_of_each_part(fabric.wiring):
            _FailingPart(failure, fabric).plan(healthy_from=fabric.schedule.now)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.release(self.all_channels)
        if not fabric.schedule.is_job_over:
            fabric.restart(self.devices)

    @property
    def undo_after(self) -> None:
        """Here `duration` only limits the time in which failures start."""
        return None

    @property
    def may_skip_repeats(self) -> bool:
        """A failure can outlast the time in which it may start."""
        return False

    def longest_outage(self) -> int:
        return NEVER

    def why_never_fired(self, end: int) -> str:
        return f"nothing happened to fail in {format_time(end)}; shorten mtbf"

    def _failure_of_each_part(self, wiring: Wiring) -> Iterator[Fault]:
        """A cable's failure is a flap, and a device's is a kill."""
        channels_by_cable: dict[int, list[int]] = {}
        for channel in self.channels:
            channels_by_cable.setdefault(cable_of(channel), []).append(channel)
        for cable, channels in channels_by_cable.items():
            yield Flap(entry=self.entry, patterns=[wiring.cable_name(cable)], channels=channels, devices=[])
        named_host_channels = set(self.host_channels)
        for nic in dict.fromkeys(map(wiring.nic_at, self.host_channels)):
            own = sorted(named_host_channels.intersection(wiring.host_channels(nic)))
            name = wiring.host_link_name(nic)
            yield Flap(entry=self.entry, patterns=[name], channels=[], devices=[], host_channels=own)
        for device in self.devices:
            yield Kill(entry=self.entry, patterns=[wiring.device_name(device)], channels=[], devices=[device])


class _FailingPart:
    """One cable or device, which fails and is repaired by a random stream of its own."""

    def __init__(self, failure: Fault, fabric: RunningFabric) -> None:
        self._failure = failure
        self._entry = failure.entry
        self._fabric = fabric
        self._schedule = fabric.schedule
        self._end = fabric.schedule.now + (failure.entry.duration or NEVER)
        # Each repeat of the fault has a stream of its own.
        delay = fabric.schedule.now - fabric.schedule.armed_at
        repeat = [delay] if delay else []
        self._random = stream(fabric.schedule.seed, "failures", str(failure), *repeat).random

    def plan(self, healthy_from: int) -> None:
        """Plans the next failure."""
        entry = self._entry
        schedule = self._schedule
        earliest = max(healthy_from, schedule.now)
        end = self._end
        start = earliest
        if entry.mttr and not self._failure.devices:
            # A cable's failures leave no trace while the fabric is idle, so all but the last few are skipped.
            warm_up = _CYCLES_TO_FORGET * (entry.mtbf + entry.mttr)
            start = max(earliest, min(schedule.quiet_until(), end) - warm_up)
        time = start + self._exponential(entry.mtbf)
        if time < end:
            plan_again = partial(self.plan, healthy_from) if start > earliest else None
            schedule.begin_at(time, self._fail, plan_again)

    def _fail(self) -> None:
        schedule = self._schedule
        failure = self._failure
        if schedule.is_cancelled:
            return
        schedule.note_fired(str(failure))
        if self._entry.mttr:
            repaired_at = schedule.now + self._exponential(self._entry.mttr)
            schedule.end_at(repaired_at, str(failure), partial(failure.undo, self._fabric))
            self.plan(healthy_from=repaired_at)
        failure.act(self._fabric)

    def _exponential(self, mean: int) -> int:
        return 1 + int(-mean * math.log(1 - self._random()))
