"""One run from start to finish: checks the input, launches the workers, runs the jobs and cleans up."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import SECOND, parse_time
from fabriclab.flow.network import FlowNetwork
from fabriclab.model.fidelity import Fidelity, parse_fidelity
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.control.crashes import Death
from fabriclab.orchestrator.jobs.reservations import reserve
from fabriclab.orchestrator.jobs.script_runs import on_this_machine
from fabriclab.orchestrator.results.capture import Capture, channels_to_capture
from fabriclab.orchestrator.run.control_plane import ControlPlane
from fabriclab.orchestrator.run.coordinator import Coordinator
from fabriclab.orchestrator.run.exhaustion import (
    is_exhaustion,
    out_of_memory,
    require_no_exhaustion,
    reserving_memory,
)
from fabriclab.orchestrator.run.modelled import require_modelled
from fabriclab.orchestrator.run.outcome import Outcome, add_races, conclude
from fabriclab.orchestrator.run.progress import Observer, Progress, ProgressGauge
from fabriclab.orchestrator.run.rollout_log import require_measurable
from fabriclab.orchestrator.run.room import require_fit
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.admission import require_admitted
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.orchestrator.workers.placement import Layout, fastest_workers, place, worker_names
from fabriclab.orchestrator.workers.pool import Flows, InProcess, Pool, WorkerFailed
from fabriclab.runtime.flow_process.process import FlowProcess
from fabriclab.runtime.gc_tuning import collecting_rarely

AUTO = "auto"


@dataclass
class RunOptions:
    seed: int | str | None = 0
    # None for a process per device, and `AUTO` for the fastest placement.
    workers: int | str | None = None
    time_limit: str | None = None
    # Whether even flows fail if they have not ended by then, as in a drill or a comparison.
    is_deadline: bool = False
    # None for the one that the jobs were made for.
    fidelity: str | None = None
    stall_limit: str | None = None
    verbosity: int = 0
    # Patterns of links.
    capture: str | Sequence[str] = ()


class Run:
    """The constructor checks all input, and launches nothing."""

    def __init__(self, topology: Topology, job_set: JobSet, options: RunOptions, spell: Spelling) -> None:
        self.topology = topology
        self.job_set = job_set
        self.options = options
        self.spell = spell
        # What repeats this run, for the report of a race. Whoever knows how it was asked for sets it.
        self.command: str | None = None
        with option(spell("verbose")):
            verbosity = 1 if options.verbosity is True else options.verbosity
            self._verbosity = whole_number(verbosity or 0, 0, 100)
        with option(spell("seed")):
            self.seed = whole_number(0 if options.seed is None else options.seed, 0, 2**64 - 1)
        with option(spell("fidelity")):
            self.fidelity = job_set.fidelity if options.fidelity is None else parse_fidelity(options.fidelity)
        has_programs = any(job.program.runs_user_code and not job.runs_script for job in job_set.jobs)
        assert self.fidelity.has_bytes or not has_programs, "build_job_set refuses this"
        require_modelled(topology, self.fidelity, spell)
        for number, fault in enumerate(topology.faults):
            with option(topology.layers.document.origin(("faults", number))):
                require_measurable(fault, job_set)
        with option(spell("workers")):
            devices = topology.wiring.devices
            if str(options.workers).lower() == AUTO:
                wanted = fastest_workers(topology, job_set)
            else:
                wanted = devices if options.workers is None else whole_number(options.workers, 0, 10**9)
            # The ranks of a job share its race checker.
            is_one_process = self.fidelity is Fidelity.FLOW or job_set.checks_races
            self.processes = 0 if is_one_process else min(wanted, devices)
        with option(spell("time_limit")):
            self._time_limit = None if options.time_limit is None else _positive_time(options.time_limit)
        with option(spell("stall_limit")):
            # Ten minutes is PyTorch's default timeout for NCCL.
            default = "10min" if job_set.runs_scripts else "30s"
            stall_limit = default if options.stall_limit is None else options.stall_limit
            self.stall_seconds = _positive_time(stall_limit) / SECOND
        with option(spell("capture")):
            self.captured = channels_to_capture(topology, options.capture or ())
            if self.captured and not self.fidelity.has_bytes:
                raise ConfigError(self.fidelity.refusal("a capture", Fidelity.FULL, spell))
        for job in job_set.jobs:
            with option(f"job '{job.name}'") if job_set.is_job_file else contextlib.nullcontext():
                require_admitted(topology, job.members, barred=job_set.xpus_of_others(job.xpus[0]))
        require_fit(
            topology,
            job_set,
            self.fidelity,
            processes=self.processes,
            has_time_limit=self._time_limit is not None,
            spell=spell,
        )

    def execute(
        self,
        observe: Observer = lambda *_: None,
        *,
        keep_logs: bool = False,
        deaths: Iterable[Death] = (),
        capture: Capture | None = None,
    ) -> Outcome:
        """Launches workers for this run alone. `deaths` are those of an earlier run, to be replayed."""
        started = time.perf_counter()
        now = 0
        progress = Progress(steps=0)
        gauge = ProgressGauge(self.job_set, self._time_limit)

        def on_round(coordinator: Coordinator) -> None:
            nonlocal now, progress
            now = coordinator.control_plane.control_queue.now
            progress = gauge.read(now, coordinator.steps, coordinator.payload)
            observe(now, progress)
            if capture:
                capture.write_before(now)

        try:
            with (
                collecting_rarely(),
                on_this_machine(self.job_set, self.stall_seconds) as job_set,
                self._pool(on_idle=lambda: observe(now, progress)) as pool,
                reserving_memory(),
            ):
                outcome = self.execute_on(
                    pool, on_round, keep_logs=keep_logs, deaths=deaths, capture=capture, job_set=job_set
                )
        except WorkerFailed as lost:
            raise lost.failure.exception() from None
        except (MemoryError, SystemError, FabricError) as error:
            if not is_exhaustion(error):
                raise
            raise out_of_memory() from None
        require_no_exhaustion(outcome, self.job_set, replays_deaths=bool(deaths))
        outcome.result["wall_s"] = round(time.perf_counter() - started, 3)
        return outcome

    def execute_on(
        self,
        pool: Pool,
        on_round: Callable[[Coordinator], None],
        *,
        keep_logs: bool,
        deaths: Iterable[Death],
        standing: bool = False,
        capture: Capture | None = None,
        job_set: JobSet | None = None,
    ) -> Outcome:
        """Runs on workers that are up. `on_round` is called whenever they all stand at the same time."""
        started = time.perf_counter()
        reserved, tenancy = reserve(self.topology, self.job_set)
        blueprint = Blueprint(reserved, self.seed, self.job_set, self.fidelity)
        blueprint.fabric = replace(blueprint.fabric, tenancy=tenancy)
        groups = place(self.topology.wiring, self.processes)
        layout = Layout(
            groups,
            blueprint,
            job_set or self.job_set,
            verbosity=self._verbosity,
            keep_logs=keep_logs,
            standing=standing,
        )
        if self.fidelity is Fidelity.FLOW:
            pool = self._flows(blueprint, next_action=lambda: control_plane.control_queue.next_due)
        control_plane: ControlPlane = ControlPlane(
            pool, layout, topology=self.topology, blueprint=blueprint, job_set=self.job_set, deaths=deaths
        )
        if capture:
            control_plane.clock.on_tapped = capture.add
            for setup in layout.setups:
                setup.tapped = self.captured
        coordinator = Coordinator(control_plane, self._time_limit, flows_may_outlast=self._flows_may_outlast)
        coordinator.run(partial(on_round, coordinator))
        outcome = conclude(
            coordinator,
            self.topology,
            self.job_set,
            seed=self.seed,
            processes=self.processes,
            wall_seconds=time.perf_counter() - started,
        )
        raised = pool.exceptions() if isinstance(pool, InProcess) else {}
        outcome.originals = {control_plane.rank_table.place_of(xpu): error for xpu, error in raised.items()}
        if self.job_set.checks_races:
            assert isinstance(pool, InProcess)
            add_races(outcome, self.job_set, pool.findings(), self.command)
        return outcome

    @property
    def _flows_may_outlast(self) -> bool:
        """A full run proves every byte, which it cannot do for a flow that has not ended."""
        has_limit = self._time_limit is not None and not self.options.is_deadline
        return has_limit and not self.fidelity.has_bytes

    def _flows(self, blueprint: Blueprint, next_action: Callable[[], int]) -> Flows:
        network = flow_network_of(self.topology, blueprint)
        host_links = {channel: blueprint.host_links.plan(channel) for channel in network.host_links}
        return Flows(FlowProcess(network, self.job_set, host_links=host_links, next_action=next_action))

    @contextlib.contextmanager
    def _pool(self, on_idle: Callable[[], None]) -> Iterator[Pool]:
        if not self.processes:
            with contextlib.closing(InProcess()) as in_process:
                yield in_process
            return
        # Imported here so that a run in one process never loads ZeroMQ.
        from fabriclab.orchestrator.workers.local import LocalWorkers
        from fabriclab.orchestrator.workers.processes import WorkerProcesses

        names = worker_names(self.topology.wiring, place(self.topology.wiring, self.processes))
        complain = partial(print, "warning:", file=sys.stderr)
        with contextlib.closing(LocalWorkers(names)) as workers:
            preload = {name for job in self.job_set.jobs for name in job.program.slow_imports()}
            workers.open(sorted(preload), complain)
            pool = WorkerProcesses(workers, names, self.stall_seconds, complain)
            pool.on_idle = on_idle
            pool.start(range(len(names)))
            yield pool


def _positive_time(value: object) -> int:
    duration = parse_time(value)
    if not duration:
        raise ConfigError("must be longer than 0; leave it out for the default")
    return duration


def flow_network_of(topology: Topology, blueprint: Blueprint) -> FlowNetwork:
    wiring = topology.wiring
    host_channels = [channel for nic in wiring.nics for channel in wiring.host_channels(nic)]
    return FlowNetwork(
        wiring,
        blueprint.fabric,
        links=topology.links,
        switches=topology.switches,
        host_links={channel: blueprint.host_links.plan(channel).settings for channel in host_channels},
        routing=blueprint.routing,
        link_layer_of=blueprint.link_layer_of,
    )
