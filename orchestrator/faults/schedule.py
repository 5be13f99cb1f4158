"""The progress of a run's faults, and the actions that they have planned for later."""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.topology.faults.running_fabric import Action


class Timetable:
    """What the schedules of all faults share. Faults are known by their numbers.

    A fault that repeats without end would cost an event each time, even while every program sleeps for an
    hour. So it may skip the repeats before `quiet_until`. That time is only a forecast, since a death can end
    a sleep early, and `wake` then has the skipped repeats planned again.
    """

    def __init__(self, control_queue: ControlQueue, seed: int, quiet_until: Callable[[], int]) -> None:
        self.control_queue = control_queue
        self.seed = seed
        self.quiet_until = quiet_until
        # When each fault's time or step first came, and when it first had an effect.
        self.armed: dict[int, int] = {}
        self.fired: dict[int, int] = {}
        # Why each fault was last refused, if it was.
        self.refused: dict[int, str] = {}
        self.stopped: set[int] = set()
        self.is_job_over = False
        # The queued actions that follow a skip, each with the way to plan it again.
        self._after_skips: dict[Action, Action] = {}

    def begin_at(self, time: int, begin: Action, plan_again: Action | None) -> None:
        def action() -> None:
            self._after_skips.pop(action, None)
            begin()

        self.control_queue.at(time, Phase.FAULT_BEGINS, action)
        if plan_again:
            self._after_skips[action] = plan_again

    def wake(self) -> None:
        after_skips = self._after_skips
        self._after_skips = {}
        for action, plan_again in after_skips.items():
            self.control_queue.cancel(action)
            plan_again()


class FaultSchedule:
    """One fault's view of the timetable. It implements `running_fabric.Schedule`, which documents it."""

    def __init__(self, timetable: Timetable, number: int) -> None:
        self.seed = timetable.seed
        self._timetable = timetable
        self._control_queue = timetable.control_queue
        self._number = number

    @property
    def now(self) -> int:
        return self._control_queue.now

    @property
    def armed_at(self) -> int:
        return self._timetable.armed[self._number]

    @property
    def is_job_over(self) -> bool:
        return self._timetable.is_job_over

    @property
    def is_cancelled(self) -> bool:
        return self.is_job_over or self._number in self._timetable.stopped

    def quiet_until(self) -> int:
        return self._timetable.quiet_until()

    def note_fired(self, what: str, time: int | None = None) -> None:
        self._timetable.fired.setdefault(self._number, self.now if time is None else time)
        self._control_queue.note(EventKind.FAULT, what, time)

    def note_refused(self, problem: str) -> None:
        self._timetable.refused[self._number] = problem
        self._control_queue.note(EventKind.REFUSED, problem)

    def begin_at(self, time: int, begin: Action, plan_again: Action | None) -> None:
        self._timetable.begin_at(time, begin, plan_again)

    def end_at(self, time: int, what: str, undo: Action) -> None:
        self._control_queue.at(time, Phase.FAULT_ENDS, lambda: self.end_now(what, undo))

    def end_now(self, what: str, undo: Action) -> None:
        self._control_queue.note(EventKind.OVER, what)
        undo()

    def in_next_round(self, action: Action) -> None:
        self._control_queue.at(self.now, Phase.FAULT_ENDS, action)
