"""One run from start to finish: check everything, launch, conduct, clean up."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import SECOND, parse_time
from fabriclab.nodes.jobs.spec import Job
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.run.conductor import Conductor
from fabriclab.orchestrator.run.deaths import Death
from fabriclab.orchestrator.run.fabric import Fabric
from fabriclab.orchestrator.run.job import Spelling, option
from fabriclab.orchestrator.run.limits import require_room
from fabriclab.orchestrator.run.outcome import Outcome, conclude
from fabriclab.orchestrator.run.placement import Layout, place
from fabriclab.orchestrator.run.pool import InProcess, Pool
from fabriclab.orchestrator.topology.load import Topology
from fabriclab.orchestrator.topology.plan import Blueprint

# Hears the virtual time and the steps that all ranks together have ended. It may raise to stop the run.
Observer = Callable[[int, int], None]


@dataclass
class RunOptions:
    seed: int | str | None = 0
    # None for a process per device.
    workers: int | str | None = None
    time_limit: str | None = None
    stall_limit: str | None = None
    verbosity: int = 0


class Run:
    """Making one checks all input, and launches nothing."""

    def __init__(self, topology: Topology, job: Job, options: RunOptions, spell: Spelling) -> None:
        self.topology = topology
        self.job = job
        self.options = options
        with option(spell("verbose")):
            self._verbosity = whole_number(int(options.verbosity is True) or options.verbosity or 0, 0, 100)
        with option(spell("seed")):
            self.seed = whole_number(0 if options.seed is None else options.seed, 0, 2**64 - 1)
        with option(spell("workers")):
            devices = topology.wiring.devices
            wanted = devices if options.workers is None else whole_number(options.workers, 0, 10**9)
            self.processes = min(wanted, devices)
        with option(spell("time_limit")):
            self._time_limit = None if options.time_limit is None else _duration(options.time_limit)
        with option(spell("stall_limit")):
            self.stall_seconds = (
                _duration("30s" if options.stall_limit is None else options.stall_limit) / SECOND
            )
        require_room(topology.wiring, self.job, self.processes, spell("workers"))

    def execute(
        self, observe: Observer = lambda *_: None, *, keep_logs: bool = False, deaths: Iterable[Death] = ()
    ) -> Outcome:
        """`deaths` are those of an earlier run, to be replayed."""
        started = time.perf_counter()
        blueprint, groups = Blueprint(self.topology, self.seed), place(self.topology.wiring, self.processes)
        layout = Layout(groups, blueprint, self.job, self._verbosity, keep_logs)

        def show_progress() -> None:
            observe(conductor.fabric.agenda.now, conductor.steps)

        with _beside_program(self.job), contextlib.closing(self._pool(layout, show_progress)) as pool:
            fabric = Fabric(pool, layout, self.topology, blueprint, self.job, deaths)
            conductor = Conductor(fabric, self._time_limit)
            conductor.run(show_progress)
        wall = time.perf_counter() - started
        outcome = conclude(conductor, self.topology, self.job, self.seed, self.processes, wall)
        raised = pool.exceptions() if isinstance(pool, InProcess) else {}
        outcome.originals = {fabric.roster.rank_of[xpu]: error for xpu, error in raised.items()}
        return outcome

    def _pool(self, layout: Layout, on_idle: Callable[[], None]) -> Pool:
        if not self.processes:
            return InProcess()
        # Imported here so that a run in one process never loads ZeroMQ.
        from fabriclab.orchestrator.run.processes import WorkerProcesses

        return WorkerProcesses(layout.setups, self.stall_seconds, on_idle)


def _duration(value: object) -> int:
    duration = parse_time(value)
    if not duration:
        raise ConfigError("must be longer than 0; leave it out for the default")
    return duration


@contextlib.contextmanager
def _beside_program(job: Job) -> Iterator[None]:
    """Lets a program import the files next to it, as a script can."""
    if job.file is None:
        yield
        return
    folder, before = Path(job.file.path).parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        # The next run may have other files of the same names, and a worker would start afresh too.
        added = set(sys.modules) - before
        for package in [name for name in added if "." not in name and _lives_in(folder, name)]:
            for name in [name for name in added if name.partition(".")[0] == package]:
                sys.modules.pop(name, None)


def _lives_in(folder: Path, name: str) -> bool:
    module = sys.modules.get(name)
    places = [*getattr(module, "__path__", ()), getattr(module, "__file__", None)]
    return any(place and Path(place).parent == folder for place in places)
