"""Starts and ends the jobs of a run of flows. Each is one coroutine, so its ranks end together."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fabriclab.core.errors import FabricError, PeerUnreachable, TimeLimit, name_ranks
from fabriclab.core.events import EventQueue, Timer
from fabriclab.core.failure import Failure
from fabriclab.flow.fluid import Fluid
from fabriclab.model.counters import Activity
from fabriclab.model.management import Notice, RankEnded, Report, Stepped
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.numerics import values

CAUSES_SHOWN = 3


class RunningJob:
    def __init__(self, job: Job, ranks: AllRanks) -> None:
        self.job = job
        self.ranks = ranks
        self.task: asyncio.Task[None] | None = None
        self.has_ended = False
        self.rank_of = {xpu: rank for rank, xpu in enumerate(job.members)}
        # The others have nothing to do, and so end at once.
        self.in_use = set(job.program.xpus_in_use(job.xpus)).intersection(job.members)


class Jobs:
    def __init__(
        self,
        fluid: Fluid,
        job_set: JobSet,
        *,
        queue: EventQueue,
        make_timer: Callable[[Callable[[], None]], Timer],
        activity: Activity,
        report: Callable[[Report], None],
        undisturbed_until: Callable[[], int],
    ) -> None:
        self._fluid = fluid
        self._job_set = job_set
        self._queue = queue
        self._activity = activity
        self._report = report
        self._undisturbed_until = undisturbed_until
        self._loop = VirtualLoop(queue, make_timer(lambda: None))  # type: ignore[abstract]
        # By xPU, how each one died that the managers have announced.
        self._dead_nodes: dict[int, str] = {}
        # The counts of steps that a fault waits for.
        self.watched_steps: set[int] = set()
        self.running = [RunningJob(job, self._ranks_of(job)) for job in job_set.jobs]
        self.job_on = {xpu: running for running in self.running for xpu in running.job.members}

    def _ranks_of(self, job: Job) -> AllRanks:
        def on_step(steps: int) -> None:
            if job.background:
                return
            self._activity.steps += job.ranks
            if steps in self.watched_steps:
                self.watched_steps.remove(steps)
                self._report(Stepped(self._queue.now, job.members[0], steps))

        traffic = Traffic(self._fluid, barred=self._job_set.xpus_of_others(job.xpus[0]))
        return AllRanks(traffic, job.members, on_step=on_step, undisturbed_until=self._undisturbed_until)

    def start(self, _: None) -> None:
        for running in self.running:
            running.task = self._loop.create_task(self._run(running))
            idle = [xpu for xpu in running.job.members if xpu not in running.in_use]
            self._end_ranks(idle, [None] * len(idle), failure=None)
        self._fail_jobs_with_dead_ranks()

    async def _run(self, running: RunningJob) -> None:
        try:
            returned = await running.job.program.flow_main(running.ranks)
        except TimeLimit as error:
            self.fail(running, error)
        else:
            self._end(running, returned or [None] * running.job.ranks, failure=None)

    @property
    def are_ready(self) -> bool:
        return self._loop.has_ready()

    def run(self) -> None:
        """Runs the coroutines until all of them wait."""
        if not self._loop.has_ready():
            return
        with self._loop.as_running_loop():
            while self._loop.has_ready():
                self._loop.run_round()
        # No code of a user's runs here, so an error is fabriclab's own.
        for error in self._loop.unnoticed_errors():
            raise error

    def learn(self, notice: Notice) -> None:
        if notice.generation is not None:
            for running in self.running:
                running.ranks.traffic.on_new_generation(notice.network)
        self._dead_nodes |= notice.dead_nodes
        self._fail_jobs_with_dead_ranks()

    def _fail_jobs_with_dead_ranks(self) -> None:
        for running in self.running:
            if dead := [xpu for xpu in self._dead_nodes if xpu in running.in_use]:
                ranks = [running.rank_of[xpu] for xpu in dead]
                causes = "; ".join(dict.fromkeys(self._dead_nodes[xpu] for xpu in dead[:CAUSES_SHOWN]))
                self.fail(
                    running, PeerUnreachable(f"the job depends on {name_ranks(ranks)}, but {causes}", ranks)
                )

    def fail(self, running: RunningJob, error: FabricError) -> None:
        if running.task and not running.has_ended:
            running.task.cancel()
            self._end(running, [None] * running.job.ranks, Failure.of(error))

    def hold(self, xpu: int) -> None:
        """The orchestrator has stopped this xPU's job, and has ended its ranks itself."""
        running = self.job_on[xpu]
        running.has_ended = True
        if running.task:
            running.task.cancel()

    def _end(self, running: RunningJob, returned: Sequence[Any], failure: Failure | None) -> None:
        running.has_ended = True
        xpus = [xpu for xpu in running.job.members if xpu in running.in_use]
        self._end_ranks(xpus, [returned[running.rank_of[xpu]] for xpu in xpus], failure)

    def _end_ranks(self, xpus: Iterable[int], returned: Sequence[Any], failure: Failure | None) -> None:
        # Most jobs give all their ranks one object, which is then packed once.
        packed = {id(value): values.pack(value) for value in {id(each): each for each in returned}.values()}
        for xpu, value in zip(xpus, returned, strict=True):
            if xpu not in self._fluid.network.dead:
                self._report(RankEnded(self._queue.now, xpu, packed[id(value)], failure))

    def stop(self) -> None:
        self._loop.cancel_tasks()
        self.run()
        self._loop.close()
