"""The orchestrator's side of one fabric: its devices, links, faults and manager, wired to each other."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fabriclab.core.errors import Deadlock, FabricError, PeerUnreachable
from fabriclab.core.units import NEVER
from fabriclab.model.channels import channels_of
from fabriclab.model.reach import Reach
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.crashes import CrashLog, Death
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.faults.device_state import DeviceStates
from fabriclab.orchestrator.faults.drain_state import DrainStates
from fabriclab.orchestrator.faults.firmware_state import FirmwareState
from fabriclab.orchestrator.faults.host_link_state import HostLinkStates
from fabriclab.orchestrator.faults.injector import FaultInjector
from fabriclab.orchestrator.faults.latency_gauge import LatencyGauge
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.faults.rollout import Rollouts
from fabriclab.orchestrator.faults.schedule import Timetable
from fabriclab.orchestrator.manager.draining import Draining
from fabriclab.orchestrator.manager.managers import Managers
from fabriclab.orchestrator.manager.meetings import Meetings
from fabriclab.orchestrator.manager.shrink import ShrinkArbiter
from fabriclab.orchestrator.topology.faults.drained_parts import cables_in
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
        self.give_up = blueprint.fabric.give_up
        # By address, how each dead switch died, and each dead NIC whose xPU lives on.
        self._dead_parts: dict[int, str] = {}
        # The NICs that have died, even if they have restarted since.
        self._dead_nics: set[int] = set()

        self.clock = Clock(pool, layout)
        self.control_queue = ControlQueue()
        self.rank_table = RankTable(job_set)
        self.devices = Devices(self.clock, layout, self.wiring, self.control_queue)
        self.crash_log = CrashLog(self.clock, self.devices, self.control_queue, to_replay=deaths)
        self.links = LinkStates(topology, self.control_queue, self.devices)
        self.host_links = HostLinkStates(self.wiring, blueprint.host_links, self.devices)
        self.device_states = DeviceStates(topology, blueprint, self.devices)
        self.manager_life = ManagerLife(self.control_queue)
        self.managers = Managers(
            topology,
            blueprint.managers,
            control_queue=self.manager_life,
            links=self.links,
            devices=self.devices,
        )
        self.drains = DrainStates(self.wiring, self._reach_without)
        self._drainings = [
            Draining(
                manager,
                self.drains,
                wiring=self.wiring,
                round_trip=network.transport.rtt_ps,
                control_queue=self.manager_life,
                links=self.links,
                devices=self.devices,
            )
            for manager, network in zip(self.managers, self.plan.networks, strict=True)
        ]
        self.shrink_arbiter = ShrinkArbiter(
            self.managers,
            wiring=self.wiring,
            rank_table=self.rank_table,
            control_queue=self.control_queue,
            manager=self.manager_life,
            devices=self.devices,
            lasting_reach=self._lasting_reach,
        )
        self.meetings = Meetings(
            self.rank_table, self.control_queue, self.devices, self.managers.know_death_of
        )
        self.firmware = FirmwareState(topology, self.control_queue, self.links, self.device_states)
        self.rollouts = Rollouts(
            firmware=self.firmware,
            gauge=LatencyGauge(self.clock, self.rank_table),
            drains=self.drains,
            devices=self.devices,
            control_queue=self.control_queue,
            time_to_hear=self._time_to_hear,
            are_routed=self._are_routed,
        )
        self.faults = FaultInjector(
            topology,
            timetable=Timetable(self.control_queue, self.plan.seed, self._quiet_until),
            links=self.links,
            host_links=self.host_links,
            drains=self.drains,
            devices=self.devices,
            device_states=self.device_states,
            manager=self.manager_life,
            rollouts=self.rollouts,
            already_known=self.managers.already_known,
        )

        self.devices.on_xpu_death = self._on_xpu_death
        self.devices.on_death = self._on_death
        self.devices.on_restart = self._on_restart
        self.firmware.on_engines_barred = self.managers.on_engines_barred
        self.links.on_change = self.managers.on_link_change
        self.drains.on_change = self._on_drain_request
        self.manager_life.on_death = self._on_manager_death
        self.manager_life.on_restart = self.review_regroupings
        for manager in self.managers:
            manager.on_node_lost = self.review_regroupings
            manager.on_routes = self._on_routes
        # How long a change to a link can still matter: in a switch's pipeline, and to the manager.
        pipeline = max(map(max, topology.switch_latencies().values()), default=0)
        reaction = max(each.detect + each.converge + each.damping for each in blueprint.managers)
        self._settling_time = pipeline + reaction

    @property
    def has_work(self) -> bool:
        """Whether anything is due. Faults do not count, or an endless one would keep a stuck job going."""
        if self.manager_life.is_dead:
            return self._has_work_without_manager()
        if self.clock.has_work or self.managers.has_work or self.shrink_arbiter.answers_due > 0:
            return True
        return any(draining.has_work for draining in self._drainings)

    def _has_work_without_manager(self) -> bool:
        will_restart = self.manager_life.next_restart < NEVER
        if self.shrink_arbiter.clean_ends_due or (will_restart and self.is_manager_waited_for):
            return True
        # A run of flows always claims to have work, in case a host link that is stalled comes back.
        may_go_on = will_restart or self.clock.next_due < NEVER or self.host_links.has_stalls
        return self.clock.has_work and may_go_on

    @property
    def is_manager_waited_for(self) -> bool:
        return self.managers.has_work or self.shrink_arbiter.is_waited_for

    def why_nothing_is_left(self) -> FabricError:
        """The error for ranks that still wait when nothing is due, and no verdict explains it."""
        if self.manager_life.is_dead and self.is_manager_waited_for:
            return PeerUnreachable(self.with_managers_absence("the job cannot recover"))
        return Deadlock("nothing is left that could end the wait")

    def with_managers_absence(self, problem: str) -> str:
        """Adds to an error's message that the manager was dead, if that may be why nothing was mended."""
        absence = self.manager_life.absence(since=self.control_queue.now - self.give_up)
        return f"{problem}; {absence}" if absence else problem

    def review_regroupings(self) -> None:
        """Call it when a rank asks for a new group, ends or dies."""
        self.shrink_arbiter.review()
        self.meetings.review()

    def broken_parts(self) -> list[str]:
        """Names the dead switches and NICs, and the links that are known to be bad though they are up."""
        return [*self._dead_parts.values(), *self.managers.bad_links()]

    def _lasting_reach(self) -> Reach:
        """Which xPUs can reach which, if only the links that have been down for long count as down.

        An outage that the transport can still ride out is no reason for a shrink to leave a rank out. A NIC
        that has died counts at once, since it never comes back into the job.
        """
        wiring = self.wiring
        lasting = [
            channel
            for network in self.plan.networks
            for channel in self.links.dead_since(self.control_queue.now - network.transport.give_up // 2)
            if wiring.network_of(wiring.sender(channel)) is network.id
        ]
        return Reach(wiring, lasting, dead_nics=self._dead_nics)

    def _reach_without(self, channels: Collection[int]) -> Reach:
        """Routes prefer a drained cable to a silent one, and relays do not prefer a damped one to it."""
        bad_cables = set(self.links.silent_cables())
        if self.wiring.has_relays:
            bad_cables.update(*(manager.link_view.damped for manager in self.managers))
        out = self.links.dead_channels().union(channels, *map(channels_of, bad_cables))
        return Reach(self.wiring, out, self._dead_nics, [job.xpus for job in self.rank_table.job_set.jobs])

    def useless_channels(self) -> frozenset[int]:
        """Those that let nothing through, and those of a NIC that xPUs go round since it has restarted."""
        nics = self._dead_nics if self.wiring.has_relays else ()
        return self.links.dead_channels().union(*map(self.wiring.channels_from, nics))

    def _quiet_until(self) -> int:
        """A link that changes before this time has settled by the next event, so no frame can notice."""
        due = min(self.clock.next_due, self.manager_life.next_restart)
        if due == NEVER or self.clock.has_moving_flows:
            return self.control_queue.now
        return due - self._settling_time

    def _on_manager_death(self) -> None:
        for draining in self._drainings:
            draining.on_manager_death()

    def _time_to_hear(self, restarted: Collection[int]) -> int:
        now = self.control_queue.now
        lit_at = [self.links.lit_at(cable) for each in restarted for cable in self.wiring.cables_at(each)]
        settings = [self.managers.of(address).settings for address in restarted]
        return max([now, *lit_at]) - now + max(each.detect + each.converge for each in settings) + 1

    def _are_routed(self, addresses: Collection[int]) -> bool:
        drained = cables_in(self.drains.parts)
        return not self.manager_life.is_dead and all(
            self.managers.of(address).has_told_of(self.wiring.cables_at(address), drained)
            for address in addresses
        )

    def _on_drain_request(self) -> None:
        for draining in self._drainings:
            draining.on_request()

    def _on_routes(self) -> None:
        """A failure in one network can leave a drained part of the other as the only way."""
        for draining in self._drainings:
            draining.on_routes()

    def _on_xpu_death(self, xpu: int, how: str) -> None:
        self.rank_table.note_death(xpu, self.control_queue.now, how)
        for manager in self.managers:
            manager.on_xpu_death(xpu, how)

    def _on_death(self, address: int, how: str) -> None:
        if self.wiring.is_nic(address):
            self._dead_nics.add(address)
        went_with_its_xpu = self.wiring.is_nic(address) and self.wiring.xpu_of(address) in self.devices.dead
        if not went_with_its_xpu:
            self._dead_parts[address] = how
            self.managers.of(address).on_death(address)
        self.links.on_death(address)

    def _on_restart(self, address: int) -> None:
        # A NIC that has restarted takes no part in the job, so its death still explains errors.
        if self.wiring.is_switch(address):
            self._dead_parts.pop(address, None)
        self.links.on_restart(address)
        self.device_states.on_restart(address)
        if self.wiring.is_nic(address):
            self.host_links.on_restart(address)
        self.managers.of(address).on_restart(address)
