"""Admits what jobs reserve, and turns it into classes, weights, slot quotas and partition keys."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.units import format_rate
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.job import Job, SharedProgram, Tenant
from fabriclab.model.tenancy import FIRST_KEY, Tenancy
from fabriclab.model.trees import trees_for
from fabriclab.orchestrator.jobs.schema import normal_name
from fabriclab.orchestrator.topology.keys.schema import MAX_CLASSES, ClassEntry
from fabriclab.orchestrator.topology.loading.load import Topology

_WHOLE_CABLE = 10**6


class Refused(ConfigError):
    """What job number `job` asks for under `key` is not free."""

    def __init__(self, job: int, key: str, reason: str) -> None:
        super().__init__(reason)
        self.job = job
        self.key = key


def reserve(topology: Topology, job: Job) -> tuple[Topology, Tenancy]:
    """The topology with the classes that the jobs need, and what every device is to be told of them."""
    if not isinstance(job.program, SharedProgram):
        return topology, Tenancy()
    tenants = job.program.tenants
    amended = copy.copy(topology)
    classes, amended.class_of = _classes(topology, tenants)
    classes = _weighted(amended, classes, tenants)
    qos = topology.keys.qos.model_copy(update={"classes": classes})
    amended.keys = topology.keys.model_copy(update={"qos": qos})
    keyed = dict(enumerate(tenants, FIRST_KEY))
    return amended, Tenancy(
        {xpu: key for key, tenant in keyed.items() for xpu in tenant.xpus},
        {key: _class_of(amended, tenant) for key, tenant in keyed.items()},
        _slots(topology, tenants),
        job.program.isolated,
    )


def _class_of(topology: Topology, tenant: Tenant) -> int:
    return min(topology.class_of.get(xpu, DATA_CLASS) for xpu in tenant.xpus)


def _classes(topology: Topology, tenants: Sequence[Tenant]) -> tuple[list[ClassEntry], dict[int, int]]:
    classes = list(topology.keys.qos.classes) or [ClassEntry()]
    class_of = dict(topology.class_of)
    names = [normal_name(entry.name or "").lower() for entry in classes]
    for number, tenant in enumerate(tenants):
        wanted = tenant.reservation
        if wanted.traffic_class is not None:
            if wanted.priority is not None:
                raise Refused(number, "priority", "the traffic_class has its own; leave one out")
            if not (name := wanted.traffic_class.lower()) or name not in names:
                mend = suggest(name, filter(None, names)) if any(names) else "reserve a priority instead"
                raise Refused(number, "traffic_class", f"qos.classes has no '{name}'; {mend}")
            class_of |= dict.fromkeys(tenant.xpus, DATA_CLASS + names.index(name))
        elif wanted.priority is not None or wanted.bandwidth:
            if len(classes) >= MAX_CLASSES:
                key = "bandwidth" if wanted.priority is None else "priority"
                problem = f"'{tenant.name}' needs a class of its own, and all {MAX_CLASSES} are in use"
                raise Refused(number, key, f"{problem}; reserve for fewer jobs")
            class_of |= dict.fromkeys(tenant.xpus, DATA_CLASS + len(classes))
            priority = classes[0].priority if wanted.priority is None else wanted.priority
            classes.append(ClassEntry(name=tenant.name, priority=priority))
    # From the last, so that of two jobs which reserve one class, the later is refused.
    for number, tenant in reversed(list(enumerate(tenants))):
        for other in tenants if tenant.reservation.traffic_class else ():
            used = {class_of.get(xpu, DATA_CLASS) for xpu in other.xpus}
            if other is not tenant and class_of[tenant.xpus[0]] in used:
                problem = f"'{tenant.reservation.traffic_class}' is not free: '{other.name}' is in it"
                raise Refused(number, "traffic_class", f"{problem}; name another, or reserve a priority")
    return classes, class_of


def _weighted(topology: Topology, classes: list[ClassEntry], tenants: Sequence[Tenant]) -> list[ClassEntry]:
    """A job has its NICs' cables to itself, so only those between switches need sharing out."""
    wiring = topology.wiring
    trunks = (c for switch in wiring.switches for c in wiring.channels_from(switch))
    rate = min(
        (topology.links[c].usable_rate for c in trunks if wiring.receiver(c) >= wiring.xpus), default=0
    )
    crossing = [each for each in tenants if rate and not _share_a_switch(topology, each)]
    unreserved = next((each for each in crossing if not each.reservation.bandwidth), None)
    free = rate
    shares = dict[int, int]()
    for number, tenant in enumerate(tenants):
        if not (wanted := tenant.reservation.bandwidth):
            continue
        asks = f"'{tenant.name}' asks for {format_rate(wanted)}"
        for xpu in tenant.xpus:
            if wanted > (own := sum(topology.links[c].usable_rate for c in wiring.channels_from(xpu))):
                raise Refused(
                    number, "bandwidth", f"{asks}, and nic{xpu} has {format_rate(own)}; ask for less"
                )
        if tenant not in crossing:
            continue
        if wanted > free or (wanted == free and unreserved):
            why = f", some of which '{unreserved.name}' needs" if wanted == free and unreserved else ""
            problem = f"{asks}, and of the {format_rate(rate)} of a cable between switches"
            raise Refused(number, "bandwidth", f"{problem} {format_rate(free)} is free{why}; ask for less")
        free -= wanted
        shares[_class_of(topology, tenant) - DATA_CLASS] = wanted * _WHOLE_CABLE // rate
    for priority in {classes[index].priority for index in shares}:
        level = {index: each.weight for index, each in enumerate(classes) if each.priority == priority}
        rest = {index: weight for index, weight in level.items() if index not in shares}
        left = _WHOLE_CABLE - sum(shares.get(index, 0) for index in level)
        shares |= {index: left * weight // sum(rest.values()) for index, weight in rest.items()}
    return [
        entry.model_copy(update={"weight": max(1, shares.get(index, entry.weight))})
        for index, entry in enumerate(classes)
    ]


def _share_a_switch(topology: Topology, tenant: Tenant) -> bool:
    return bool(set.intersection(*(set(topology.wiring.neighbours[xpu]) for xpu in tenant.xpus)))


def _slots(topology: Topology, tenants: Sequence[Tenant]) -> dict[int, dict[int, int]]:
    quotas: dict[int, dict[int, int]] = {}
    # For each engine, a job that depends on its unreserved slots.
    sharers = {
        engine: tenant.name
        for tenant in tenants
        if not tenant.reservation.reduce_slots
        for engine in _engines_of(topology, tenant)
    }
    for number, tenant in enumerate(tenants):
        if not (wanted := tenant.reservation.reduce_slots):
            continue
        if not trees_for(topology.engines, tenant.members):
            problem = f"no switch can reduce for the xPUs of '{tenant.name}'"
            raise Refused(number, "reduce_slots", f"{problem}; set switch.reduce_slots, or leave it out")
        for engine in _engines_of(topology, tenant):
            total = topology.switches[engine].reduce_slots
            taken = quotas.setdefault(engine, {})
            if wanted > (free := total - sum(taken.values()) - (engine in sharers)):
                problem = f"'{tenant.name}' asks for {wanted}, and {topology.wiring.names[engine]} has {free}"
                why = f", since '{sharers[engine]}' needs one" if engine in sharers else ""
                raise Refused(number, "reduce_slots", f"{problem} of its {total} free{why}; ask for fewer")
            taken[FIRST_KEY + number] = wanted
    return quotas


def _engines_of(topology: Topology, tenant: Tenant) -> list[int]:
    """Those that could serve the job, or a group of its ranks."""
    near = [set(topology.engines.of_nic[xpu]) for xpu in tenant.xpus]
    spines = () if set.intersection(*near) else topology.engines.below_spine
    return sorted(set[int]().union(*near, spines))
