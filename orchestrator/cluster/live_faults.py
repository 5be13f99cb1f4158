"""Live faults: those injected into a standing cluster. A lasting one holds through job after job.

Every job gets new devices, so nothing that a fault did to the last job's is left. A lasting live fault is
kept here instead, and is written into each new job's topology as a standing fault. A fault that is
injected into a running job is written into that job's topology too, so `export` only has to print that.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.model.channels import cable_of
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.faults.drained_parts import DrainedPart, parts_of
from fabriclab.orchestrator.topology.faults.entries import kinds_named_in, read_live_fault
from fabriclab.orchestrator.topology.faults.fault import CableState, Fault, Trigger
from fabriclab.orchestrator.topology.faults.keys import START_KEYS
from fabriclab.orchestrator.topology.faults.stalls import require_stall_to_end
from fabriclab.orchestrator.topology.firmware.images import require_trusted
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.loading.load import Topology

_MAX_IN_FORCE = 1000


class _Parts(NamedTuple):
    channels: frozenset[int] = frozenset()
    devices: frozenset[int] = frozenset()
    has_manager: bool = False


_NOTHING = _Parts()


@dataclass(eq=False)
class LiveFault:
    written: dict[str, Any]
    fault: Fault
    # When `--wall` ends it, in seconds on the monotonic clock.
    ends_at: float = math.inf
    # Its index among the faults of the job that is running.
    number: int | None = None

    @property
    def waits_for_a_job(self) -> bool:
        rollout = self.fault.rollout
        needs_traffic = self.fault.trigger is Trigger.TRAFFIC or bool(rollout and rollout.target)
        return needs_traffic or any(key in self.written for key in START_KEYS)

    @property
    def lasts(self) -> bool:
        return self.fault.lasts_for_good


def read_live(document: Document, topology: Topology, wall_seconds: float | None) -> LiveFault:
    written = document.data
    if wall_seconds and isinstance(written, dict):
        for kind in kinds_named_in(written):
            kind.for_wall_time(written)
    fault = read_live_fault(document, topology.wiring, topology.switches)
    for key in ("standing", "until"):
        if key in written:
            raise document.error((key,), "is not for a live fault; use duration or --wall")
    if wall_seconds and not fault.lasts_for_good:
        problem = "is for a fault that would otherwise last for good"
        raise ConfigError(f"--wall: {problem}; {fault.instead_of_wall}")
    # A running job's lookahead and the rates of its host links were worked out from the links as they are.
    for channel in fault.channels:
        link = topology.links[channel]
        changed = amended(link, fault.changes)
        if changed.rate > link.rate or changed.flight < link.flight:
            raise document.error(("set",), "a live fault cannot make a link faster; use submit --set")
    with document.at(fault.key):
        require_stall_to_end(fault, (), topology.wiring)
        require_no_shorter_host_delay(fault, topology)
        topology.require_live_switch_changes(fault)
    if plan := fault.rollout:
        with document.at("image"):
            require_trusted(plan.image, plan.firmware, topology.keys.firmware.trusted_keys)
    return LiveFault(written, fault, ends_at=time.monotonic() + (wall_seconds or math.inf))


def require_no_shorter_host_delay(fault: Fault, topology: Topology) -> None:
    """A host link's lookahead follows from its delay alone, so a live fault may give it any rate."""
    wiring = topology.wiring
    for channel in fault.host_channels:
        usual = topology.keys_of(wiring.network_of(wiring.nic_at(channel))).host.latency
        delay = topology.host_overrides.get(channel, {}).get("delay", usual)
        if fault.changes.get("delay", delay) < delay:
            raise ConfigError("a live fault cannot shorten a host link's delay; use submit --set")


class LiveFaults:
    def __init__(self, topology: Topology) -> None:
        self.in_force: list[LiveFault] = []
        # Those that wait for their time, step or traffic in the running job, or else in the next.
        self.armed: list[LiveFault] = []
        # The faults of the cluster's own topology that hold from the start of every job to its end.
        self.built_in = [fault for fault in topology.faults if _holds_throughout(fault)]
        self._topology = topology
        self._wiring = topology.wiring

    def require_room_for(self, live: LiveFault) -> None:
        others = [each.fault for each in self.in_force + self.armed] + self.built_in
        require_stall_to_end(live.fault, others, self._wiring)
        if len(self.in_force) + len(self.armed) >= _MAX_IN_FORCE:
            problem = f"{_MAX_IN_FORCE:,} live faults are in force already"
            raise ConfigError(f"{problem}; end them with fault --clear")

    def built_in_against(self, repair: Fault) -> Fault | None:
        """If this is a repair, the built-in fault that would undo it as the next job starts."""
        if repair.is_repair:
            returning = self.returning_with(repair.restarted_devices)
            for fault in self.built_in:
                if _ended_parts(fault, repair, returning) != _NOTHING:
                    return fault
        return None

    def take_effect(self, live: LiveFault) -> None:
        returning = self.returning_with(live.fault.restarted_devices)
        for earlier in list(self.in_force):
            self._end_in_part(earlier, live.fault, returning)
        if live.lasts:
            self.in_force.append(live)

    def returning_with(self, restarted: Collection[int]) -> set[int]:
        """These devices, and those that their restart brings back. A NIC brings back a dead xPU."""
        wiring = self._wiring
        xpus = {
            wiring.xpu_of(address) for address in wiring.addresses_of(restarted) if wiring.is_nic(address)
        }
        return wiring.with_partners({*restarted, *xpus.intersection(self.dead())})

    def _end_in_part(self, live: LiveFault, by: Fault, returning: set[int]) -> None:
        """Replaces a fault in force with what is left of it, or removes it if nothing is."""
        fault = live.fault
        wiring = self._wiring
        ended = _ended_parts(fault, by, returning)
        if ended == _NOTHING:
            return
        channels, devices, has_manager = ended
        left = [wiring.channel_name(each, exactly=True) for each in fault.channels if each not in channels]
        if fault.drains:
            cables = sorted({cable_of(each) for each in fault.channels if each not in channels})
            left = [wiring.cable_name(cable, exactly=True) for cable in cables]
        left += [wiring.device_name(each) for each in fault.devices if each not in devices]
        if fault.hits_manager and not has_manager:
            left.append("manager")
        if not left:
            self.in_force.remove(live)
            return
        written: dict[str, Any] = {fault.key_of_remainder: left}
        if fault.drains:
            written |= {key: live.written[key] for key in ("duration", "every") if key in live.written}
        rest = read_live(Document.of(written, "fault"), self._topology, None)
        live.written = rest.written
        live.fault = rest.fault

    def for_next_job(self) -> Iterator[tuple[LiveFault, dict[str, Any]]]:
        """Each fault, with the keys by which it enters the job's topology."""
        for live in self.in_force:
            timeless = {key: value for key, value in live.written.items() if key not in START_KEYS}
            yield live, {**timeless, "standing": True}
        for live in self.armed:
            yield live, dict(live.written)

    def remove(self, live: LiveFault) -> None:
        if live in self.in_force:
            self.in_force.remove(live)
        else:
            self.armed.remove(live)

    @property
    def next_end(self) -> float:
        return min((live.ends_at for live in self.in_force + self.armed), default=math.inf)

    def killed(self) -> set[int]:
        """The devices that live faults keep dead, as they were named, without their partners."""
        return {device for fault in self._faults_in_force() for device in _kept_dead(fault)}

    def dead(self) -> set[int]:
        """The devices that the next job will find dead."""
        built_in = {device for fault in self.built_in for device in _kept_dead(fault)}
        return self._wiring.with_partners(self.killed() | built_in)

    def is_manager_dead(self) -> bool:
        """Whether the next job will start without it."""
        return any(fault.hits_manager and not fault.entry.every for fault in self._in_next_job())

    def degraded(self) -> set[int]:
        """The devices that the next job will find degraded."""
        degrading = (fault for fault in self._in_next_job() if fault.cable_state is CableState.DEGRADED)
        return {device for fault in degrading for device in fault.devices}

    def drained_parts(self) -> list[DrainedPart]:
        drains = (fault for fault in self._in_next_job() if fault.drains)
        return [part for fault in drains for part in parts_of(self._wiring, fault.channels, fault.devices)]

    def _in_next_job(self) -> list[Fault]:
        return self.built_in + self._faults_in_force()

    def cable_states(self, *, with_built_in: bool) -> dict[int, str]:
        """The `CableState` of each cable that is not simply up, by the latest fault on it but a drain."""
        faults = self._in_next_job() if with_built_in else self._faults_in_force()
        faults = [fault for fault in faults if not fault.drains]
        states = {cable_of(each): fault.cable_state.value for fault in faults for each in fault.channels}
        return dict(sorted(states.items()))

    def host_link_states(self, *, with_built_in: bool) -> dict[int, str]:
        """The same for host links, by their NICs."""
        faults = self._in_next_job() if with_built_in else self._faults_in_force()
        nic_at = self._wiring.nic_at
        return {nic_at(each): fault.cable_state.value for fault in faults for each in fault.host_channels}

    def _faults_in_force(self) -> list[Fault]:
        # Status is asked for from another thread, so the list is copied in one step before it is read.
        return [live.fault for live in list(self.in_force)]


def _ended_parts(fault: Fault, by: Fault, returning: set[int]) -> _Parts:
    """Where a later fault, such as `up`, `restart` or `undrain`, ends this one."""
    channels = frozenset(fault.channels)
    if fault.drains and by.undrains:
        return _Parts(channels.intersection(by.channels), frozenset(fault.devices).intersection(by.devices))
    # A kill with a duration brings back what it names, as a restart does.
    revives_manager = by.hits_manager and (by.is_repair or bool(by.entry.duration))
    return _Parts(
        channels.intersection(by.repaired_channels if fault.is_ended_by_up else ()),
        frozenset(returning.intersection(_kept_dead(fault))),
        has_manager=revives_manager and fault.hits_manager and not fault.entry.every,
    )


def _kept_dead(fault: Fault) -> list[int]:
    """A kill that repeats leaves its devices alive between jobs."""
    return [] if fault.entry.every else fault.dead_devices


def _holds_throughout(fault: Fault) -> bool:
    entry = fault.entry
    return fault.lasts_for_good and not any((entry.at, entry.step, entry.after, entry.until))
