"""The orchestrator's side of one fabric: its devices, links, faults and manager, wired to each other."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.core.units import NEVER
from fabriclab.model.job import Job
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.crashes import CrashLog, Death
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.faults.injector import FaultInjector
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.manager.manager import Manager
from fabriclab.orchestrator.manager.shrink import ShrinkArbiter
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.orchestrator.workers.placement import Layout
from fabriclab.orchestrator.workers.pool import Pool


class ControlPlane:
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
        self.topology = topology
        self.plan = blueprint.fabric
        self.job = job
        self.tenancy = blueprint.fabric.tenancy
        self.give_up = blueprint.fabric.transport.give_up
        # Each with how it died.
        self.dead_switches: dict[int, str] = {}
        self.clock = clock = Clock(pool, layout)
        self.control_queue = control_queue = ControlQueue()
        self.rank_table = rank_table = RankTable(job)
        self.devices = devices = Devices(clock, layout, wiring, control_queue)
        self.links = links = LinkStates(topology, control_queue, devices)
        self.manager = manager = Manager(topology, blueprint.manager, control_queue, links, devices)
        self.regrouping = ShrinkArbiter(manager, rank_table, control_queue, devices, self._lasting_reach)
        self.faults = FaultInjector(
            topology,
            blueprint.fabric.seed,
            control_queue,
            links,
            devices,
            manager.knowing_already,
            self._quiet_until,
        )
        self.deaths = CrashLog(clock, devices, control_queue, deaths)
        devices.on_death = self._on_death
        devices.on_restart = self._on_restart
        links.on_change = manager.link_view.on_link_change
        manager.on_node_lost = self.regrouping.review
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
        return [*self.dead_switches.values(), *self.manager.link_view.bad_links()]

    def _lasting_reach(self) -> Reach:
        """An outage that the transport can still ride out is no reason to leave anyone out of a group."""
        return Reach(self.wiring, self.links.dead_since(self.control_queue.now - self.give_up // 2))

    def _quiet_until(self) -> int:
        due = self.clock.next_due
        return self.control_queue.now if due == NEVER else due - self._memory

    def _on_death(self, address: int, how: str) -> None:
        if address < self.wiring.xpus:
            self.rank_table.note_death(address, self.control_queue.now, how)
        else:
            self.dead_switches[address] = how
        self.manager.on_life_change(address, how)
        self.links.on_death(address)

    def _on_restart(self, address: int) -> None:
        self.dead_switches.pop(address, None)
        self.links.on_restart(address)
        self.manager.on_life_change(address, None)
