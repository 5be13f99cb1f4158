"""Admits what jobs reserve, and turns it into classes, weights, slot quotas and partition keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.units import format_rate
from fabriclab.model.addresses import NetworkId
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.tenancy import FIRST_KEY, Tenancy
from fabriclab.nodes.job import Job, JobSet
from fabriclab.orchestrator.jobs.schema import normal_name
from fabriclab.orchestrator.topology.keys.sections import MAX_CLASSES, ClassEntry
from fabriclab.orchestrator.topology.loading.load import Topology

# The weights of the classes that share a priority with a reservation add up to this.
_WHOLE_CABLE = 10**6


class Refused(ConfigError):
    """What job number `job` asks for under `key` is not free."""

    def __init__(self, job: int, key: str, reason: str) -> None:
        super().__init__(reason)
        self.job = job
        self.key = key


def reserve(topology: Topology, job_set: JobSet) -> tuple[Topology, Tenancy]:
    """The topology with the classes that the jobs need, and what every device is to be told of them."""
    if not job_set.is_job_file:
        return topology, Tenancy()
    jobs = job_set.jobs
    classes, class_of = _assign_classes(topology, jobs)
    _require_classes_unshared(jobs, class_of)
    classes = _with_weights(classes, _reserved_weights(topology, jobs, class_of))
    qos = topology.keys.qos.model_copy(update={"classes": classes})
    amended = dataclasses.replace(
        topology, keys=topology.keys.model_copy(update={"qos": qos}), class_of=class_of
    )
    by_key = dict(enumerate(jobs, FIRST_KEY))
    return amended, Tenancy(
        key_of={xpu: key for key, job in by_key.items() for xpu in job.xpus},
        class_of={key: _class_of(job, class_of) for key, job in by_key.items()},
        reserved_slots=_slot_quotas(topology, jobs),
        isolated=job_set.isolated,
    )


def _class_of(job: Job, class_of: dict[int, int]) -> int:
    return min(class_of.get(xpu, DATA_CLASS) for xpu in job.xpus)


def _assign_classes(topology: Topology, jobs: Sequence[Job]) -> tuple[list[ClassEntry], dict[int, int]]:
    """The classes, and the class of each xPU.

    A job that reserves a priority or bandwidth gets a new class of its own.
    """
    classes = list(topology.keys.qos.classes) or [ClassEntry()]
    class_of = dict(topology.class_of)
    names = [normal_name(entry.name or "").lower() for entry in classes]
    for number, job in enumerate(jobs):
        wanted = job.reservation
        if wanted.traffic_class is not None:
            if wanted.priority is not None:
                raise Refused(number, "priority", "the traffic_class has its own; leave one out")
            name = wanted.traffic_class.lower()
            if not name or name not in names:
                remedy = suggest(name, filter(None, names)) if any(names) else "reserve a priority instead"
                raise Refused(number, "traffic_class", f"qos.classes has no '{name}'; {remedy}")
            class_of |= dict.fromkeys(job.xpus, DATA_CLASS + names.index(name))
        elif wanted.priority is not None or wanted.bandwidth:
            if len(classes) >= MAX_CLASSES:
                key = "bandwidth" if wanted.priority is None else "priority"
                problem = f"'{job.name}' needs a class of its own, and all {MAX_CLASSES} are in use"
                raise Refused(number, key, f"{problem}; reserve for fewer jobs")
            class_of |= dict.fromkeys(job.xpus, DATA_CLASS + len(classes))
            priority = classes[0].priority if wanted.priority is None else wanted.priority
            classes.append(ClassEntry(name=job.name, priority=priority))
    return classes, class_of


def _require_classes_unshared(jobs: Sequence[Job], class_of: dict[int, int]) -> None:
    # The last job is looked at first, so that of two jobs which reserve one class, the later is refused.
    for number, job in reversed(list(enumerate(jobs))):
        if not job.reservation.traffic_class:
            continue
        for other in jobs:
            used = {class_of.get(xpu, DATA_CLASS) for xpu in other.xpus}
            if other is not job and class_of[job.xpus[0]] in used:
                problem = f"'{job.reservation.traffic_class}' is not free: '{other.name}' is in it"
                raise Refused(number, "traffic_class", f"{problem}; name another, or reserve a priority")


def _reserved_weights(topology: Topology, jobs: Sequence[Job], class_of: dict[int, int]) -> dict[int, int]:
    """Each reservation's share of the slowest cable between switches, by the index of its class.

    A job has its NICs' cables to itself, so only the cables between switches need sharing out.
    """
    trunk_rate = _slowest_trunk_rate(topology)
    crossing = [job for job in jobs if trunk_rate and not _shares_a_switch(topology, job)]
    unreserved = next((job for job in crossing if not job.reservation.bandwidth), None)
    free = trunk_rate
    weights: dict[int, int] = {}
    for number, job in enumerate(jobs):
        wanted = job.reservation.bandwidth
        if not wanted:
            continue
        asks = f"'{job.name}' asks for {format_rate(wanted)}"
        for xpu in job.xpus:
            channels = topology.wiring.channels_from(xpu)
            nic_rate = sum(topology.links[channel].usable_rate for channel in channels)
            if wanted > nic_rate:
                problem = f"{asks}, and nic{xpu} has {format_rate(nic_rate)}"
                raise Refused(number, "bandwidth", f"{problem}; ask for less")
        if job not in crossing:
            continue
        # Taking all that is free would starve a job that crosses the trunks without a reservation.
        starved = unreserved if wanted == free else None
        if wanted > free or starved:
            why = f", some of which '{starved.name}' needs" if starved else ""
            problem = f"{asks}, and of the {format_rate(trunk_rate)} of a cable between switches"
            raise Refused(number, "bandwidth", f"{problem} {format_rate(free)} is free{why}; ask for less")
        free -= wanted
        weights[_class_of(job, class_of) - DATA_CLASS] = wanted * _WHOLE_CABLE // trunk_rate
    return weights


def _slowest_trunk_rate(topology: Topology) -> int:
    """0 if no cable joins two switches. Bandwidth is reserved on the scale-out network."""
    wiring = topology.wiring
    switches = wiring.switches_in(NetworkId.SCALE_OUT)
    channels = (channel for switch in switches for channel in wiring.channels_from(switch))
    trunks = (channel for channel in channels if wiring.is_switch(wiring.receiver(channel)))
    return min((topology.links[channel].usable_rate for channel in trunks), default=0)


def _shares_a_switch(topology: Topology, job: Job) -> bool:
    """Whether one switch is cabled to all the job's NICs, so that its traffic needs no other."""
    if topology.wiring.network_among(job.xpus) is NetworkId.SCALE_UP:
        return True
    return bool(set.intersection(*(set(topology.wiring.neighbours[xpu]) for xpu in job.xpus)))


def _with_weights(classes: list[ClassEntry], reserved: dict[int, int]) -> list[ClassEntry]:
    """The other classes of a reservation's priority share what is left, in the ratio of their weights."""
    weights = dict(reserved)
    for priority in {classes[index].priority for index in reserved}:
        peers = [index for index, entry in enumerate(classes) if entry.priority == priority]
        left = _WHOLE_CABLE - sum(reserved.get(index, 0) for index in peers)
        unreserved = {index: classes[index].weight for index in peers if index not in reserved}
        for index, weight in unreserved.items():
            weights[index] = left * weight // sum(unreserved.values())
    return [
        entry.model_copy(update={"weight": max(1, weights.get(index, entry.weight))})
        for index, entry in enumerate(classes)
    ]


def _slot_quotas(topology: Topology, jobs: Sequence[Job]) -> dict[int, dict[int, int]]:
    """The reserved slots by engine, and then by partition key."""
    quotas: dict[int, dict[int, int]] = {}
    # For each engine, the name of a job that depends on its unreserved slots.
    sharers = {
        engine: job.name
        for job in jobs
        if not job.reservation.reduce_slots
        for engine in _engines_of(topology, job)
    }
    for number, job in enumerate(jobs):
        wanted = job.reservation.reduce_slots
        if not wanted:
            continue
        if not topology.trees_among(job.members):
            problem = f"no switch can reduce for the xPUs of '{job.name}'"
            raise Refused(number, "reduce_slots", f"{problem}; set switch.reduce_slots, or leave it out")
        for engine in _engines_of(topology, job):
            total = topology.switches[engine].reduce_slots
            taken = quotas.setdefault(engine, {})
            free = total - sum(taken.values())
            why = ""
            if engine in sharers:
                free -= 1
                why = f", since '{sharers[engine]}' needs one"
            if wanted > free:
                problem = f"'{job.name}' asks for {wanted}, and {topology.wiring.names[engine]} has {free}"
                raise Refused(number, "reduce_slots", f"{problem} of its {total} free{why}; ask for fewer")
            taken[FIRST_KEY + number] = wanted
    return quotas


def _engines_of(topology: Topology, job: Job) -> list[int]:
    """The engines that could serve the job, or a group of its ranks."""
    wiring = topology.wiring
    engines: set[int] = set()
    for network in wiring.network_ids:
        of_each_nic = [set(topology.engines.of_nic[wiring.nic_of(xpu, network)]) for xpu in job.xpus]
        engines.update(*of_each_nic)
        if not set.intersection(*of_each_nic):
            engines.update(
                each for each in topology.engines.below_spine if wiring.network_of(each) is network
            )
    return sorted(engines)
