"""The orchestrator's side of one fabric: its devices, links, faults and manager, wired to each other."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.core.units import NEVER
from fabriclab.model.job import Job
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.crashes import Death, Deaths
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.ranks import Roster
from fabriclab.orchestrator.control.scheduler import Agenda
from fabriclab.orchestrator.faults.injector import FaultSchedule
from fabriclab.orchestrator.faults.link_state import Links
from fabriclab.orchestrator.manager.manager import Manager
from fabriclab.orchestrator.manager.shrink import Regrouping
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.orchestrator.workers.placement import Layout
from fabriclab.orchestrator.workers.pool import Pool


class Fabric:
    def __init__(
        self,
        pool: Pool,
        layout: Layout,
        topology: Topology,
        blueprint: Blueprint,
        job: Job,
        deaths: Iterable[Death],
    ) -> None:
        self.wiring = wiring = topology.wiring
        self.topology, self.plan, self.job = topology, blueprint.fabric, job
        self.tenancy = blueprint.fabric.tenancy
        self.give_up = blueprint.fabric.transport.give_up
        # Each with how it died.
        self.dead_switches: dict[int, str] = {}
        self.clock = clock = Clock(pool, layout)
        self.agenda = agenda = Agenda()
        self.roster = roster = Roster(job)
        self.devices = devices = Devices(clock, layout, wiring, agenda)
        self.links = links = Links(topology, agenda, devices)
        self.manager = manager = Manager(topology, blueprint.manager, agenda, links, devices)
        self.regrouping = Regrouping(manager, roster, agenda, devices, self._lasting_reach)
        self.faults = FaultSchedule(
            topology,
            blueprint.fabric.seed,
            agenda,
            links,
            devices,
            manager.knowing_already,
            self._quiet_until,
        )
        self.deaths = Deaths(clock, devices, agenda, deaths)
        devices.on_death, devices.on_restart = self._on_death, self._on_restart
        links.on_change, manager.on_node_lost = manager.beliefs.on_link_change, self.regrouping.review
        # How long a change to a link can still matter: in a switch's pipeline, and to the manager.
        pipeline = max((switch.latency for switch in topology.switches.values()), default=0)
        settings = blueprint.manager
        self._memory = pipeline + settings.detect + settings.converge + settings.damping

    @property
    def has_work(self) -> bool:
        """Faults are no work, or an endless one would keep a stuck job going."""
        return self.clock.has_work or self.manager.has_work or self.regrouping.answers_due > 0

    def broken_parts(self) -> list[str]:
        """What is known to be wrong with switches, and with links whose ports show nothing."""
        return [*self.dead_switches.values(), *self.manager.beliefs.bad_links()]

    def _lasting_reach(self) -> Reach:
        """An outage that the transport can still ride out is no reason to leave anyone out of a group."""
        return Reach(self.wiring, self.links.dead_since(self.agenda.now - self.give_up // 2))

    def _quiet_until(self) -> int:
        due = self.clock.next_due
        return self.agenda.now if due == NEVER else due - self._memory

    def _on_death(self, address: int, how: str) -> None:
        if address < self.wiring.xpus:
            self.roster.note_death(address, self.agenda.now, how)
        else:
            self.dead_switches[address] = how
        self.manager.on_life_change(address, how)
        self.links.on_death(address)

    def _on_restart(self, address: int) -> None:
        self.dead_switches.pop(address, None)
        self.links.on_restart(address)
        self.manager.on_life_change(address, None)
