"""One job while it runs on a standing cluster, and the live faults that are injected into it."""

from __future__ import annotations

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_time
from fabriclab.model.management import MANAGEMENT_LATENCY
from fabriclab.orchestrator.cluster.jobs import ClusterJob
from fabriclab.orchestrator.cluster.live_faults import (
    LiveFault,
    LiveFaults,
    read_live,
    require_no_shorter_host_delay,
)
from fabriclab.orchestrator.cluster.live_rollouts import ClusterFirmware
from fabriclab.orchestrator.files.access import only_bundled_files
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.run.coordinator import Coordinator
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.run.rollout_log import require_measurable
from fabriclab.orchestrator.topology.firmware.fleet import Versions
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import load_topology


class RunningJob:
    """Whatever is done to the job is also written into its topology, so that the topology repeats the run."""

    coordinator: Coordinator

    def __init__(
        self, record: ClusterJob, live: LiveFaults, firmware: ClusterFirmware, name: str, processes: int
    ) -> None:
        submitted = record.submitted
        carried = list(live.for_next_job())
        recorded = Recorded(
            Document.of(firmware.laid_over(submitted.topology), "topology"), submitted.controller
        )
        with only_bundled_files():
            faults = [Document.of(written, "fault") for _, written in carried]
            topology = load_topology(recorded, faults=faults, name=name)
        # The live faults come after the topology's own.
        self._first_live = len(topology.faults) - len(carried)
        for number, (fault, _) in enumerate(carried, start=self._first_live):
            fault.number = number
        self.record = record
        options = RunOptions(seed=submitted.seed, workers=0, time_limit=submitted.time_limit)
        self.run = Run(topology, submitted.job_set, options, spell=str)
        self.run.processes = processes
        self.was_cut_short = False
        # How much of the run's timeline, and of its devices' logs, is in the cluster's log already.
        self.events_logged = 0
        self.lines_logged = 0
        record.view.ran = replace(submitted, topology=topology.written)

    @property
    def control_plane(self) -> ControlPlane:
        return self.coordinator.control_plane

    @property
    def _steps_done(self) -> int:
        """The coordinator counts the steps of all ranks together."""
        return self.coordinator.steps // self.run.job_set.ranks

    @property
    def next_tick(self) -> int:
        """Later than anything that has happened, so a drill with a fault at this time is the same run."""
        now = self.control_plane.control_queue.now
        return now - now % MANAGEMENT_LATENCY + MANAGEMENT_LATENCY

    def inject(self, live: LiveFault) -> None:
        topology = self.run.topology
        written = dict(live.written)
        entry = live.fault.entry
        if "at" in written and entry.at < self.next_tick:
            raise ConfigError(
                f"at: the job is already at {format_time(self.next_tick)}; leave it out for now"
            )
        if entry.step is not None and entry.step <= self._steps_done + 1:
            raise ConfigError(f"step: the job is already in step {self.record.view.steps}; name a later one")
        if entry.step is None:
            written.setdefault("at", f"{self.next_tick}ps")
        # The job's own settings may differ from the cluster's, against which the fault was read.
        require_no_shorter_host_delay(live.fault, topology)
        topology.require_live_switch_changes(live.fault)
        require_measurable(live.fault, self.run.job_set)
        live.number = topology.add_live_fault(written)
        if live.fault.changes or live.fault.switch_changes or live.fault.rollout:
            # The default `give_up` follows from the slowest link that any fault makes. This run derived it
            # without the new fault, so a repeat must be told the value.
            sections = [topology.written, topology.written.get("scale_up", {})]
            for section, network in zip(sections, self.control_plane.plan.networks, strict=False):
                section["transport"]["give_up"] = f"{network.transport.give_up}ps"
        self.control_plane.faults.plan(live.number)

    def end(self, live: LiveFault) -> None:
        topology = self.run.topology
        if live.number is None:
            # A death from outside is none of the job's faults, so there is none to end.
            # Its devices are restarted instead.
            still_dead = [each for each in live.fault.devices if each in self.control_plane.devices.dead]
            if still_dead:
                names = [topology.wiring.device_name(each) for each in still_dead]
                self.inject(read_live(Document.of({"restart": names}, "fault"), topology, None))
            return
        written = topology.written["faults"][live.number]
        if live.waits_for_a_job and live.number not in self.control_plane.faults.armed:
            self.control_plane.faults.stop(live.number, self.control_plane.control_queue.now)
            # It keeps its place, at a time that never comes, since settings may have been derived from it.
            for key in ("step", "after"):
                written.pop(key, None)
            written["at"] = "1y"
        elif live.fault.can_last or live.fault.entry.every:
            until = max(self.next_tick, topology.faults[live.number].entry.at + 1)
            written["until"] = f"{until}ps"
            self.control_plane.faults.stop(live.number, until)

    def has_fired(self, live: LiveFault) -> bool:
        """A rollout counts only once it has ended, so that until then it is listed, and can be cleared."""
        if live.number is not None and (rollout := self.control_plane.rollouts.begun.get(live.number)):
            return rollout.ended_at is not None
        return live.number in self.control_plane.faults.fired

    def installed(self) -> Versions:
        """The versions that live rollouts have left so far. Those of the job's own end with it."""
        return {
            address: rollout.plan.firmware
            for number, rollout in self.control_plane.rollouts.begun.items()
            if number >= self._first_live
            for address in rollout.installed
        }

    def note_progress(self) -> None:
        view = self.record.view
        assert view.ran
        view.steps = self._steps_done
        view.ran.deaths = self.control_plane.crash_log.log
        view.time = self.control_plane.control_queue.now
        self.was_cut_short = self.coordinator.cancelled and not self.control_plane.rank_table.all_ended
