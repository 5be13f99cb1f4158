"""Which xPU runs which rank, and how each has ended."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from fabriclab.core.errors import PeerUnreachable
from fabriclab.core.failure import Failure
from fabriclab.model.management import RankEnded
from fabriclab.nodes.job import JobSet
from fabriclab.numerics import values


class RankTable:
    """Every dictionary here is keyed by xPU, and every set holds xPUs, since ranks repeat from job to job."""

    def __init__(self, job_set: JobSet) -> None:
        jobs = job_set.jobs
        self.job_set = job_set
        self.job_of = {xpu: number for number, job in enumerate(jobs) for xpu in job.xpus}
        self.rank_of = {xpu: rank for job in jobs for rank, xpu in enumerate(job.members)}
        self.spares = [xpu for xpu in self.job_of if xpu not in self.rank_of]
        self.background = {xpu for job in jobs if job.background for xpu in job.xpus}
        # For each job, the indices of its ranks in a list of the ranks of all jobs.
        edges = itertools.accumulate((job.ranks for job in jobs), initial=0)
        self.places = list(itertools.starmap(range, itertools.pairwise(edges)))
        self.ended: dict[int, RankEnded] = {}
        # Those whose ranks did not end by themselves.
        self.stopped: set[int] = set()
        # Those that have died, even if they have been restarted since.
        self.died: set[int] = set()
        # Those that died before their ranks had ended.
        self.killed: set[int] = set()
        # Those of the killed that the others have gone on without, after a `shrink`.
        self.excused: set[int] = set()
        # Those whose script has ended, and that wait to hear whether it starts again.
        self.between_attempts: set[int] = set()

    @property
    def all_ended(self) -> bool:
        return len(self.ended) == len(self.rank_of)

    def running(self) -> list[int]:
        return [xpu for xpu in self.rank_of if xpu not in self.ended]

    def ranks(self, xpus: Iterable[int]) -> list[int]:
        return [self.rank_of[xpu] for xpu in xpus]

    def in_job(self, number: int, xpus: Iterable[int]) -> list[int]:
        return [xpu for xpu in xpus if self.job_of[xpu] == number]

    def place_of(self, xpu: int) -> int:
        """The index of this xPU's rank in a list of the ranks of all jobs."""
        return self.places[self.job_of[xpu]][self.rank_of[xpu]]

    def last_holders(self) -> list[int]:
        """The xPU that ran each rank in the end."""
        return list({self.place_of(xpu): xpu for xpu in self.rank_of}.values())

    def end(self, xpu: int, time: int, failure: Failure | None) -> None:
        """Ends a rank from outside."""
        self.stopped.add(xpu)
        self.ended[xpu] = RankEnded(time=time, address=xpu, value=values.pack(None), failure=failure)

    def note_death(self, xpu: int, time: int, how: str) -> None:
        self.died.add(xpu)
        if xpu in self.spares:
            self.spares.remove(xpu)
        if xpu in self.rank_of and xpu not in self.ended:
            rank = self.rank_of[xpu]
            self.killed.add(xpu)
            self.end(xpu, time, Failure.of(PeerUnreachable(f"{how}, and with it rank {rank}", [rank])))
