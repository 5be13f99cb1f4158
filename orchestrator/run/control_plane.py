"""The orchestrator's side of one fabric: its devices, links, faults and manager, wired to each other."""

from __future__ import annotations

from collections.abc import Iterable

from fabriclab.core.units import NEVER
from fabriclab.model.reach import Reach
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.crashes import CrashLog, Death
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.faults.injector import FaultInjector
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.faults.schedule import Timetable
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
        job_set: JobSet,
        deaths: Iterable[Death],
    ) -> None:
        """`deaths` are the crashes of an earlier run, which this one is to replay."""
        self.topology = topology
        self.wiring = topology.wiring
        self.plan = blueprint.fabric
        self.tenancy = blueprint.fabric.tenancy
        self.give_up = blueprint.fabric.transport.give_up
        # The dead switches by address, each with how it died.
        self.dead_switches: dict[int, str] = {}

        self.clock = Clock(pool, layout)
        self.control_queue = ControlQueue()
        self.rank_table = RankTable(job_set)
        self.devices = Devices(self.clock, layout, self.wiring, self.control_queue)
        self.crash_log = CrashLog(self.clock, self.devices, self.control_queue, to_replay=deaths)
        self.links = LinkStates(topology, self.control_queue, self.devices)
        self.manager = Manager(
            topology,
            blueprint.manager,
            control_queue=self.control_queue,
            links=self.links,
            devices=self.devices,
        )
        self.shrink_arbiter = ShrinkArbiter(
            self.manager,
            rank_table=self.rank_table,
            control_queue=self.control_queue,
            devices=self.devices,
            lasting_reach=self._lasting_reach,
        )
        self.faults = FaultInjector(
            topology,
            timetable=Timetable(self.control_queue, self.plan.seed, self._quiet_until),
            links=self.links,
            devices=self.devices,
            already_known=self.manager.already_known,
        )

        self.devices.on_death = self._on_death
        self.devices.on_restart = self._on_restart
        self.links.on_change = self.manager.link_view.on_link_change
        self.manager.on_node_lost = self.shrink_arbiter.review
        # How long a change to a link can still matter: in a switch's pipeline, and to the manager.
        pipeline = max((switch.latency for switch in topology.switches.values()), default=0)
        settings = blueprint.manager
        self._settling_time = pipeline + settings.detect + settings.converge + settings.damping

    @property
    def has_work(self) -> bool:
        """Whether anything is due. Faults do not count, or an endless one would keep a stuck job going."""
        return self.clock.has_work or self.manager.has_work or self.shrink_arbiter.answers_due > 0

    def broken_parts(self) -> list[str]:
        """Names the dead switches, and the links that are known to be bad though their ports are up."""
        return [*self.dead_switches.values(), *self.manager.link_view.bad_links()]

    def _lasting_reach(self) -> Reach:
        """Which xPUs can reach which, if only the links that have been down for long count as down.

        An outage that the transport can still ride out is no reason for a shrink to leave a rank out.
        """
        return Reach(self.wiring, self.links.dead_since(self.control_queue.now - self.give_up // 2))

    def _quiet_until(self) -> int:
        """A link that changes before this time has settled by the next event, so no frame can notice."""
        due = self.clock.next_due
        return self.control_queue.now if due == NEVER else due - self._settling_time

    def _on_death(self, address: int, how: str) -> None:
        if self.wiring.is_nic(address):
            self.rank_table.note_death(address, self.control_queue.now, how)
        else:
            self.dead_switches[address] = how
        self.manager.on_death(address, how)
        self.links.on_death(address)

    def _on_restart(self, address: int) -> None:
        self.dead_switches.pop(address, None)
        self.links.on_restart(address)
        self.manager.on_restart(address)
