"""Carries out firmware rollouts, one at a time, while a job runs.

Each batch is drained, rebooted into the new version, judged by the matrix and put back into service. The
jobs' steps are then held to the latency target. A batch that fails either check, or its reboot, ends the
rollout, which takes every device that it has upgraded back through the same steps, the latest batch first.

A rollout is written as a generator, so that it reads from top to bottom. Each `yield` is a wait in virtual
time: it hands over a function that arranges for the generator to be resumed.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import some
from fabriclab.model.management import MANAGEMENT_LATENCY
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.faults.drain_state import DrainStates
from fabriclab.orchestrator.faults.firmware_state import FirmwareState
from fabriclab.orchestrator.faults.latency_gauge import LatencyGauge, Measurement
from fabriclab.orchestrator.topology.faults.running_fabric import Action, RunningFabric
from fabriclab.orchestrator.topology.firmware.rollout_plan import (
    Batch,
    RolloutOutcome,
    RolloutPlan,
    quarantine_after,
    rehearse,
)
from fabriclab.orchestrator.topology.keys.firmware_keys import LatencyTarget

T = TypeVar("T")
Steps = Generator[Callable[[Action], None], None, T]

# Polls grow further apart, to this share of the wait so far, so that a long wait costs few of them.
_POLL_SHARE = 4


class DeviceProgress(enum.StrEnum):
    UNTOUCHED = "untouched"
    # It ran the version already.
    CURRENT = "current"
    # It was dead when its turn came.
    SKIPPED = "skipped"
    DRAINING = "draining"
    REBOOTING = "rebooting"
    # A fault killed or restarted it while it was rebooting, so it has kept the version that it had.
    INTERRUPTED = "interrupted"
    UPGRADED = "upgraded"
    QUARANTINED = "quarantined"
    ROLLED_BACK = "rolled back"


@dataclass(kw_only=True)
class Rollouts:
    """What the rollouts of one run share."""

    firmware: FirmwareState
    gauge: LatencyGauge
    devices: Devices
    drains: DrainStates
    control_queue: ControlQueue
    # How long after these devices restart all devices have heard that their links are up.
    time_to_hear: Callable[[Collection[int]], int]
    # Whether the routes in use take in all that is known and wanted of these devices' cables.
    are_routed: Callable[[Collection[int]], bool]
    # By the numbers of their faults, in the order in which they began.
    begun: dict[int, Rollout] = field(default_factory=dict)

    def begin(self, plan: RolloutPlan, fabric: RunningFabric) -> None:
        rollout = Rollout(plan, fabric, self, earlier=list(self.begun.values()))
        self.begun[fabric.fault_number] = rollout
        rollout.resume()


@dataclass(frozen=True)
class BatchCheck:
    batch: Batch
    time: int
    measurement: Measurement


class Rollout:
    def __init__(
        self, plan: RolloutPlan, fabric: RunningFabric, shared: Rollouts, earlier: list[Rollout]
    ) -> None:
        self.plan = plan
        self.outcome = RolloutOutcome.UNFINISHED
        # Why it ended as it did or, until it has ended, what it is doing.
        self.reason = "it waited for an earlier rollout"
        self.ended_at: int | None = None
        self.progress = dict.fromkeys(plan.addresses, DeviceProgress.UNTOUCHED)
        self.versions_before = shared.firmware.versions
        # The devices that it has upgraded, and not rolled back.
        self.installed: set[int] = set()
        self.checks: list[BatchCheck] = []
        self._fabric = fabric
        self._schedule = fabric.schedule
        self._wiring = fabric.wiring
        self._shared = shared
        self._firmware = shared.firmware
        # Why it is rolling back, once it is.
        self._failure: str | None = None
        # Whether an `undrain` has put back a batch that was draining.
        self._was_undrained = False
        self._steps = self._run(earlier)

    def resume(self) -> None:
        if not self._schedule.is_job_over and (wait := next(self._steps, None)):
            wait(self.resume)

    def _run(self, earlier: list[Rollout]) -> Steps[None]:
        yield from self._until(lambda: all(each.ended_at is not None for each in earlier))
        self.versions_before = self._firmware.versions
        self.outcome, self.reason = yield from self._roll_forward()
        self.ended_at = self._schedule.now
        self._note(EventKind.ROLLOUT, f"to {self.plan.firmware} {self.outcome}: {self.reason}")

    def _roll_forward(self) -> Steps[tuple[RolloutOutcome, str]]:
        plan = self.plan
        try:
            # An earlier rollout may have left other versions than those for which the plan was checked.
            rehearse(plan, self._firmware.fleet, self._firmware.versions)
        except ConfigError as refusal:
            return RolloutOutcome.STOPPED, str(refusal)
        batches = plan.batches(self._wiring, self._firmware.versions)
        due = {address for batch in batches for address in batch.addresses}
        self._mark(set(plan.addresses) - due, DeviceProgress.CURRENT)
        done: list[Batch] = []
        for batch in batches:
            ruling_before = self._firmware.ruling
            upgraded = yield from self._reboot_into(batch, dict.fromkeys(batch.addresses, plan.firmware))
            problem = None
            if interrupted := self._names_of(DeviceProgress.INTERRUPTED):
                problem = f"{some(interrupted)} had failed while rebooting"
            if upgraded:
                done.append(batch._replace(addresses=upgraded))
                ruling = self._firmware.ruling
                problem = problem or quarantine_after(upgraded, ruling_before, ruling, self._wiring)
                if plan.target and not problem:
                    problem = yield from self._hold_to(plan.target, done[-1], is_first=len(done) == 1)
            if problem:
                return (yield from self._give_up(done, f"after {batch.name}, {problem}"))
            is_complete = bool(upgraded) and batch is batches[-1] and not plan.target
            if self._is_called_off and not is_complete:
                return RolloutOutcome.STOPPED, f"it was called off at {batch.name}"
            if batch.is_canary and not upgraded:
                return RolloutOutcome.STOPPED, f"{batch.name} was dead, so it could prove nothing"
        return plan.completion(self._names_of(DeviceProgress.SKIPPED))

    def _give_up(self, done: list[Batch], problem: str) -> Steps[tuple[RolloutOutcome, str]]:
        if not (self.plan.may_roll_back and done):
            return RolloutOutcome.STOPPED, problem
        self._failure = problem
        for batch in reversed(done):
            old = {address: self.versions_before.get(address) for address in batch.addresses}
            yield from self._reboot_into(batch, old)
        if self.installed:
            return (
                RolloutOutcome.STOPPED,
                f"{problem}; but a device that was dead or undrained was not rolled back",
            )
        return RolloutOutcome.ROLLED_BACK, problem

    @property
    def _is_called_off(self) -> bool:
        """Only an `undrain` calls off a rollback, since that leaves a version which is known to be bad."""
        return self._was_undrained or (self._schedule.is_cancelled and not self._failure)

    # One batch.

    def _reboot_into(self, batch: Batch, versions: Mapping[int, str | None]) -> Steps[list[int]]:
        """Gives the addresses of those that it has rebooted, once they are back in service."""
        fabric = self._fabric
        yield from self._wait_until_spared(batch)
        if self._is_called_off:
            return []
        progress_before = dict(self.progress)
        addresses = self._skip_the_dead(batch.addresses)
        drained = self._numbers(addresses) if self.plan.drains else []
        if drained:
            self._mark(addresses, DeviceProgress.DRAINING)
            self._doing(f"{batch.name} was draining")
            yield partial(self._drain, drained)
            addresses = self._skip_the_dead(addresses)
        if self._is_called_off:
            self.progress.update((address, progress_before[address]) for address in addresses)
            addresses = []
        if not addresses:
            fabric.undrain((), drained)
            return []

        self._doing(f"{batch.name} was rebooting")
        addresses = yield from self._reboot(addresses, versions)
        fabric.undrain((), drained)
        if addresses:
            self._doing(f"{batch.name} was returning to service")
            yield self._after(self._shared.time_to_hear(addresses))
            yield from self._until(partial(self._shared.are_routed, addresses))
        return addresses

    def _reboot(self, addresses: list[int], versions: Mapping[int, str | None]) -> Steps[list[int]]:
        """Gives those that have started with these versions. Any other is left to the fault that hit it."""
        names = self._wiring.names
        rebooting = self._shared.devices.rebooting
        self._mark(addresses, DeviceProgress.REBOOTING)
        for address in addresses:
            into = versions[address] or "its old firmware"
            self._note(EventKind.REBOOTING, f"{names[address]} into {into}", address)
        self._fabric.kill(self._numbers(addresses))
        rebooting.update(self._numbers(addresses))
        yield self._after(self.plan.reboot)

        interrupted = [each for each in addresses if self._wiring.device_number(each) not in rebooting]
        self._mark(interrupted, DeviceProgress.INTERRUPTED)
        for address in interrupted:
            self._note(EventKind.INTERRUPTED, f"{names[address]}, which failed while rebooting", address)
        addresses = [address for address in addresses if address not in interrupted]
        for address in addresses:
            kind = EventKind.ROLLED_BACK if self._failure else EventKind.UPGRADED
            self._note(kind, f"{names[address]} to {versions[address] or 'its old firmware'}", address)
        self._firmware.install({address: versions[address] for address in addresses})
        if self._failure:
            self.installed.difference_update(addresses)
            self._mark(addresses, DeviceProgress.ROLLED_BACK)
        else:
            self.installed.update(addresses)
            self._mark(addresses, DeviceProgress.UPGRADED)
            self._mark(self._firmware.ruling.quarantined.keys() & addresses, DeviceProgress.QUARANTINED)
        self._fabric.restart(self._numbers(addresses))
        return addresses

    def _drain(self, devices: list[int], resume: Action) -> None:
        """Resumes once they are empty, or once that is no longer worth waiting for."""
        polls = self._polls()

        def on_empty() -> None:
            self._shared.control_queue.cancel(look)
            # A drain reports from inside the manager's own step, which must end before a device dies.
            self._after(0)(resume)

        def look() -> None:
            self._was_undrained = not self._shared.drains.is_awaited_by(self._fabric.fault_number)
            if self._is_called_off:
                resume()
            elif not self._schedule.is_job_over:
                next(polls)(look)

        self._fabric.drain((), devices, when_empty=on_empty)
        next(polls)(look)

    def _wait_until_spared(self, batch: Batch) -> Steps[None]:
        """Failures and other drains may have left the batch as the only way. It then waits for a repair."""
        why_not = partial(self._fabric.why_not_drain, (), self._numbers(batch.addresses))
        if problem := why_not():
            self._doing(f"{batch.name} was waiting, since {problem}")
            self._note(EventKind.WAITING, f"{batch.name}, since {problem}")
            yield from self._until(lambda: self._is_called_off or not why_not())

    def _skip_the_dead(self, addresses: list[int]) -> list[int]:
        """Gives the others. A rollout does not bring back a device that something else has killed."""
        dead = [each for each in addresses if self._wiring.device_number(each) in self._shared.devices.dead]
        self._mark(dead, DeviceProgress.SKIPPED)
        for address in dead:
            self._note(EventKind.SKIPPED, f"{self._wiring.names[address]}, which is dead", address)
        return [address for address in addresses if address not in dead]

    def _hold_to(self, target: LatencyTarget, batch: Batch, *, is_first: bool) -> Steps[str | None]:
        """Says how the target was missed, if it was.

        The first batch stands for all the others, so steps count for it only while it carries traffic.
        """
        since = self._schedule.now
        names = [self._wiring.names[address] for address in batch.addresses]
        read = partial(self._shared.gauge.read, target, since)
        sent_before = read(since).sent_bytes
        self._doing(f"{batch.name} was not measured yet: too few steps had ended since it was back")
        for wait in self._polls():
            yield wait
            if self._is_called_off:
                return None
            measurements, sent = read(self._schedule.now)
            missed = [each for each in measurements if not each.is_met]
            is_idle = all(sent.get(name, 0) <= sent_before.get(name, 0) for name in names)
            if missed or (measurements and not (is_first and is_idle)):
                break
            if measurements:
                self._doing(f"{batch.name} was not measured yet: no traffic had crossed it")
        for each in measurements:
            self.checks.append(BatchCheck(batch, self._schedule.now, each))
            self._note(EventKind.MET if each.is_met else EventKind.MISSED, f"after {batch.name}, {each}")
        return str(missed[0]) if missed else None

    # Waiting and bookkeeping.

    def _after(self, delay: int) -> Callable[[Action], None]:
        return partial(self._shared.control_queue.at, self._schedule.now + delay, Phase.FAULT_BEGINS)

    def _polls(self) -> Iterator[Callable[[Action], None]]:
        began = self._schedule.now
        while True:
            yield self._after(max(MANAGEMENT_LATENCY, (self._schedule.now - began) // _POLL_SHARE))

    def _until(self, condition: Callable[[], bool]) -> Steps[None]:
        polls = self._polls()
        while not condition():
            yield next(polls)

    def _numbers(self, addresses: list[int]) -> list[int]:
        return list(map(self._wiring.device_number, addresses))

    def _names_of(self, progress: DeviceProgress) -> list[str]:
        return [self._wiring.names[address] for address, each in self.progress.items() if each is progress]

    def _mark(self, addresses: Collection[int], progress: DeviceProgress) -> None:
        self.progress.update(dict.fromkeys(addresses, progress))

    def _doing(self, what: str) -> None:
        self.reason = f"it was rolling back ({self._failure}), and {what}" if self._failure else what

    def _note(self, kind: EventKind, what: str, address: int | None = None) -> None:
        self._shared.control_queue.note(
            kind, what, where="" if address is None else self._wiring.names[address]
        )
