"""An MSCCL file that has been read and checked, with its races and with what it gets wrong."""

from __future__ import annotations

from functools import lru_cache

from fabriclab.core.units import format_size
from fabriclab.core.wording import count
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.msccl.dataflow import Verdict, judge
from fabriclab.nodes.collectives.msccl.memory import Memory, memories_of
from fabriclab.nodes.collectives.msccl.order import Order
from fabriclab.nodes.collectives.msccl.races import MAX_RACES, StepRace, find_races
from fabriclab.nodes.collectives.msccl.reading import read_schedule
from fabriclab.nodes.collectives.msccl.schedule import Step

# The search for the order that a racy file's author meant follows this many steps at most.
_STEPS_TO_SEARCH = 500_000
_ORDERS_TO_TRY = 16


class MscclFile:
    """It never changes, so the ranks of a process share one."""

    def __init__(self, path: str, text: str | bytes) -> None:
        self.schedule, self.warnings = read_schedule(path, text)
        self._order = Order(self.schedule)
        self.warnings += self._order.warnings()
        self.races: list[StepRace] = []
        # By rank, what is wrong with its output. A racy file has no one result, so only a run can tell.
        self.problems: dict[int, str] = {}
        # A file that is for both kinds of call runs out of place, and must be right for both.
        for is_in_place in reversed(self.schedule.placings):
            self.memories = memories_of(self.schedule, is_in_place=is_in_place)
            races, verdict = self._examine(self.memories)
            self.root = verdict.root
            self.races = races or self.races
            if not races:
                call = " in a call in place" if is_in_place and len(self.schedule.placings) > 1 else ""
                self.problems |= {rank: problem + call for rank, problem in verdict.problems.items()}

    def _examine(self, memories: list[Memory]) -> tuple[list[StepRace], Verdict]:
        """Which of two racing steps should wait is settled by the order that comes nearest to being right."""
        schedule = self.schedule
        order = self._order
        best = order.steps
        verdict = judge(schedule, order, best, memories)
        races = find_races(schedule, order, best, memories)
        for late in _suspects(races)[: min(_ORDERS_TO_TRY, _STEPS_TO_SEARCH // max(1, len(best)))]:
            if not verdict.wrong_chunks:
                break
            steps = order.delaying(late.holds)
            tried = judge(schedule, order, steps, memories)
            if tried.wrong_chunks < verdict.wrong_chunks:
                best = steps
                verdict = tried
        if best is not order.steps:
            races = find_races(schedule, order, best, memories)
        return races, verdict

    def misfit(self, collective: Collective, ranks: int) -> str | None:
        """Why the file cannot serve such a call, without a remedy."""
        schedule = self.schedule
        where = f"{schedule.path}:{schedule.line}"
        if collective is not schedule.collective:
            return f"{where}: coll: the file has {schedule.collective.name}, and no {collective.name}"
        if ranks != schedule.ranks:
            return f"{where}: ngpus: the file is for {count(schedule.ranks, 'rank')}, and not for {ranks}"
        return None

    @property
    def buffers_per_rank(self) -> float:
        """The memory that a rank's input, output and scratch take on average, in whole buffers."""
        return sum(memory.length for memory in self.memories) / (self.schedule.ranks * self.schedule.chunks)

    def wrong_root(self, root: int) -> str:
        where = f"{self.schedule.path}:{self.schedule.line}"
        return f"{where}: the file's steps make rank {self.root} the root, and not rank {root}"

    def usual_size(self, preferred: int, item_size: int) -> int:
        """The nearest size for which MSCCL would choose the file."""
        schedule = self.schedule
        unit = schedule.chunks * item_size
        size = min(preferred, schedule.max_bytes or preferred)
        size -= size % unit
        least = max(unit, schedule.min_bytes + -schedule.min_bytes % unit)
        return max(size, least)

    def size_warnings(self, size: int, item_size: int) -> list[str]:
        """For a call on a whole buffer of `size` bytes. They do not name it, so a sweep has each once."""
        schedule = self.schedule
        where = f"{schedule.path}:{schedule.line}"
        warnings = []
        if not schedule.min_bytes <= size <= (schedule.max_bytes or size):
            most = format_size(schedule.max_bytes) if schedule.max_bytes else "any size"
            sizes = f"from {format_size(schedule.min_bytes)} to {most}"
            warnings.append(f"{where}: by minBytes and maxBytes, MSCCL would use this file only {sizes}")
        if size % (unit := schedule.chunks * item_size):
            warnings.append(
                f"{where}: the data was padded to fill {schedule.chunks} equal chunks; MSCCL would use this "
                f"file only for a multiple of {unit} bytes"
            )
        return warnings

    def describe_races(self) -> str:
        others = len(self.races) - 1
        more = f" (and {'at least ' if others + 1 == MAX_RACES else ''}{count(others, 'more race')})"
        return self.races[0].describe(self.schedule) + (more if others else "")


class _Blocks:
    """The thread block of one number, on one rank or on all."""

    def __init__(self, number: int, rank: int | None) -> None:
        self._number = number
        self._rank = rank

    def holds(self, step: Step) -> bool:
        return step.block == self._number and self._rank in (None, step.rank)


def _suspects(races: list[StepRace]) -> list[_Blocks]:
    """Those that may lack a dependency. A generator's mistake is on every rank, and an editor's on one."""
    steps = [access.step for race in races for access in race]
    keys = [key for step in steps for key in ((step.block, None), (step.block, step.rank))]
    return [_Blocks(*key) for key in dict.fromkeys(keys)]


@lru_cache(maxsize=4)
def checked_file(path: str, text: str | bytes) -> MscclFile:
    return MscclFile(path, text)
