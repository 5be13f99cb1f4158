"""A standing cluster's workers: which devices each runs, and which of them should be running."""

from __future__ import annotations

import contextlib
import select
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.workers.placement import place, worker_names
from fabriclab.orchestrator.workers.pool import InProcess, Pool
from fabriclab.orchestrator.workers.processes import WorkerProcesses
from fabriclab.orchestrator.workers.supervisor import Died, Supervisor

_NAMES_SHOWN = 12


class ClusterWorkers:
    """With no processes, the devices run in the orchestrator's own, and most methods here do nothing."""

    def __init__(self, wiring: Wiring, processes: int) -> None:
        self.processes = processes
        self.groups = place(wiring, processes) if processes else []
        self.names = worker_names(wiring, self.groups)
        self.pool: WorkerProcesses | None = None
        self.supervisor: Supervisor | None = None
        self._wiring = wiring
        self._lost: list[Died] = []

    def attach(self, supervisor: Supervisor, stall_seconds: float, complain: Callable[[str], None]) -> None:
        """Takes the supervisor that starts and kills the processes: a local launcher, or remote agents."""
        self.supervisor = supervisor
        self.pool = WorkerProcesses(supervisor, self.names, stall_seconds, complain)
        self.pool.on_death = self._on_death

    def _on_death(self, death: Died) -> None:
        # A process that its own job brought down is simply started again for the next.
        if death.from_outside:
            self._lost.append(death)

    def absent(self) -> list[int]:
        """The workers whose agent has not joined, or has left."""
        if not self.supervisor:
            return []
        return [worker for worker in range(self.processes) if not self.supervisor.host_of(worker)]

    def wait_and_start(
        self, sleep: Callable[[float], None], seconds: float, check_stop: Callable[[], None]
    ) -> None:
        """Waits up to `seconds` for every worker to join, and then starts their processes."""
        deadline = time.monotonic() + seconds
        while absent := self.absent():
            if time.monotonic() > deadline:
                raise FabricError(
                    f"{self.name(absent)} did not join in {seconds:g} s; start it or raise --join-timeout"
                )
            sleep(max(0.001, deadline - time.monotonic()))
            check_stop()
        if self.pool and self.supervisor:
            self.supervisor.rejoined.clear()
            self.pool.on_idle = check_stop
            self.pool.start(range(self.processes))

    def name(self, workers: Collection[int]) -> str:
        names = [self.names[worker] for worker in sorted(workers)]
        shown = ", ".join(names[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            shown += f" and {len(names) - _NAMES_SHOWN} more"
        return shown

    def idle(self, wakeup: int, seconds: float | None) -> None:
        """Sleeps until the descriptor `wakeup` is readable, a worker comes or goes, or `seconds` pass."""
        if self.pool:
            self.pool.idle(wakeup, seconds)
        else:
            select.select([wakeup], [], [], seconds)

    @property
    def has_changes(self) -> bool:
        """Whether `take_lost` or `take_rejoined` has anything to give."""
        return bool(self._lost or (self.supervisor and self.supervisor.rejoined))

    def take_lost(self) -> list[tuple[list[str], str]]:
        """The devices of each worker that was lost, and how it ended."""
        lost = self._lost
        self._lost = []
        return [
            (self._devices_of(each.worker), f"the process of {self.names[each.worker]} {each.how}")
            for each in lost
        ]

    def take_rejoined(self) -> list[list[str]]:
        """The devices of each worker that has come back."""
        assert self.supervisor
        back = self.supervisor.rejoined.difference(self.absent())
        self.supervisor.rejoined = set()
        return list(map(self._devices_of, sorted(back)))

    def _devices_of(self, worker: int) -> list[str]:
        return list(map(self._wiring.device_name, self.groups[worker]))

    def _absent_among(self, devices: Iterable[int]) -> list[int]:
        wanted = self._wiring.with_partners(devices)
        return [worker for worker in self.absent() if not wanted.isdisjoint(self.groups[worker])]

    def has_workers_for(self, devices: Iterable[int]) -> bool:
        return not self._absent_among(devices)

    def require_workers_for(self, devices: Iterable[int]) -> None:
        if absent := self._absent_among(devices):
            raise ConfigError(f"restart: the worker {self.name(absent)} is away; start its container or task")

    def keep_dead_only(self, killed: set[int]) -> None:
        """Between jobs: kills each process that hosts only killed devices, and starts every other."""
        if self.pool:
            to_kill = {worker for worker, group in enumerate(self.groups) if killed.issuperset(group)}
            self.pool.kill(to_kill)
            to_start = set(range(self.processes)).difference(to_kill, self.absent())
            self.pool.start(sorted(to_start))

    def missing(self, killed: set[int]) -> list[tuple[list[str], str]]:
        """The devices of each worker that is not listening though it should be, and why not."""
        absent = self.absent()
        missing = []
        for worker, group in enumerate(self.groups):
            if self.pool and not self.pool.is_alive(worker) and not killed.issuperset(group):
                why = "is away" if worker in absent else "did not start"
                missing.append((self._devices_of(worker), f"the worker {self.names[worker]} {why}"))
        return missing

    def kill_all(self) -> None:
        """For when a job has left the workers in an unknown state."""
        if self.pool:
            self.pool.kill(range(self.processes))

    def kill_after_user_code(self, job_set: JobSet) -> None:
        """Ends the processes that ran a user's code, which may have changed anything in them."""
        if self.pool and job_set.runs_user_code:
            xpus = {xpu for job in job_set.jobs for xpu in job.xpus}
            self.pool.kill([worker for worker, group in enumerate(self.groups) if xpus.intersection(group)])

    @contextlib.contextmanager
    def pool_for(self, processes: int) -> Iterator[Pool]:
        if self.pool and processes:
            # Deaths between jobs are not this job's: those workers were restarted, or count as live faults.
            self.pool.take_deaths()
            yield self.pool
        else:
            with contextlib.closing(InProcess()) as pool:
                yield pool
