"""One job through a period of outages, and where its time goes.

The job trains, and pauses for a checkpoint at a fixed interval. A failure that takes one of its xPUs stops
it, and the work since its last checkpoint is lost. It then waits until it has enough usable xPUs, and
restarts. Another failure during the restart makes that start again. A failure that leaves all its xPUs joined
only changes the time of a step, which the `StateTimer` gives. A slow job moves after a checkpoint if that
pays: off the servers that a `Cordon` names, or back from its spares once a repair lets it.

Nothing happens between two failures or repairs but checkpoints, which are counted by division. So the cost
grows with the outages, and not with the days. Every picosecond is booked once, as useful or as lost.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fabriclab.orchestrator.experiments.availability.cordon import Cordon
from fabriclab.orchestrator.experiments.availability.outages import Cause, Outage
from fabriclab.orchestrator.experiments.availability.parts import Part, xpus_lost_with
from fabriclab.orchestrator.experiments.availability.states import Placement, StateTimer

# A job restarts of its own accord only if that wins back this share of its full speed.
_LEAST_GAIN_OF_A_MOVE = 0.02


@dataclass(frozen=True, kw_only=True)
class Policy:
    """How the job is run. Its numbers are times."""

    # The training between two checkpoints, and the pause for one.
    checkpoint_every: int
    checkpoint_cost: int
    restart: int
    # How long the job's calls wait for an xPU that is cut off, before they fail.
    timeout: int
    # Whether a server that only slows the job is swapped for a spare one.
    cordon: bool


class Loss(enum.StrEnum):
    CHECKPOINTS = "checkpoints"
    LOST_WORK = "lost_work"
    RESTARTS = "restarts"
    WAITING = "waiting"
    SLOWDOWN = "slowdown"
    STALLS = "stalls"


class Effect(enum.StrEnum):
    """What a failure did to the job at the moment at which it came."""

    NONE = "none"
    SLOWED = "slowed"
    STALLED = "stalled"
    STOPPED = "stopped"
    # It took an xPU from a job that was restarting or waiting.
    STOPPED_AGAIN = "stopped again"


@dataclass(eq=False)
class Incident:
    outage: Outage
    # The parts that were broken already, and where the job was.
    broken_before: frozenset[Part] = frozenset()
    placement: Placement = ()
    effect: Effect = Effect.NONE
    # The time that was lost on its account.
    lost: int = 0


@dataclass
class History:
    period: int
    incidents: list[Incident]
    useful: int = 0
    lost: Counter[Loss] = field(default_factory=Counter)
    stops: int = 0
    # Those of the stops that came during a restart or a wait.
    stops_while_down: int = 0
    checkpoints: int = 0
    # The restarts that it made of its own accord, to leave slow servers or spares.
    moves: int = 0
    most_spares_used: int = 0
    # Pairs of a time and all that had been lost by then.
    curve: list[tuple[int, int]] = field(default_factory=lambda: [(0, 0)])

    @property
    def goodput(self) -> float:
        return self.useful / self.period


class _Change(enum.IntEnum):
    """Failures come first in an instant, so that an outage that takes no time is still seen."""

    FAILURE = enum.auto()
    REPAIR = enum.auto()


def live_through(
    outages: Sequence[Outage], period: int, timer: StateTimer, policy: Policy, on_time: Callable[[int], None]
) -> History:
    """The job starts at time 0 with every part working. `on_time` is told how far it has got."""
    history = History(period, [Incident(outage) for outage in outages])
    changes = [(each.outage.start, _Change.FAILURE, each) for each in history.incidents]
    for incident in history.incidents:
        end = incident.outage.end
        if end is not None and end < period:
            changes.append((end, _Change.REPAIR, incident))
    changes.sort(key=lambda change: change[:2])
    job = _Job(timer, policy, history)
    for (time, kind), together in itertools.groupby(changes, key=lambda change: change[:2]):
        job.go_on_until(time)
        incidents = [incident for _, _, incident in together]
        if kind is _Change.FAILURE:
            job.suffer(incidents)
        else:
            job.have_repaired(incidents)
        on_time(time)
    job.go_on_until(period)
    return history


class _Job:
    def __init__(self, timer: StateTimer, policy: Policy, history: History) -> None:
        self._timer = timer
        self._policy = policy
        self._history = history
        self._now = 0
        self._placement = timer.home
        # The incidents that are not over, oldest first, each with whether it is too brief to fail a call.
        self._open: dict[Incident, bool] = {}
        # The crashes of software that have not been dealt with.
        self._crashes: list[Incident] = []
        # Those of the placement's xPUs that the job has lost. While there are any, it waits.
        self._missing: frozenset[int] = frozenset()
        self._is_waiting = False
        self._restart_left = 0
        # The time since the last checkpoint ended, and the useful work in it.
        self._since_checkpoint = 0
        self._unsaved = 0
        # The failures that came last, until it is known whether they have slowed the job.
        self._fresh: list[Incident] = []
        self._step = timer.healthy_step
        self._stoppers: list[Incident] = []
        # The failure that is blamed for the latest restart, once there has been one.
        self._restarted_for: list[Incident] = []
        # The failures that slowed servers which the job has since left.
        self._left_behind: set[Incident] = set()
        # How long the job has been slow enough to think of moving, since its latest restart.
        self._slow_for = 0
        self._cordon = Cordon(timer) if policy.cordon and timer.spares else None

    def suffer(self, incidents: list[Incident]) -> None:
        """Failures of one instant are one stop."""
        broken_before = self._broken(with_brief=True)
        for incident in incidents:
            incident.broken_before = broken_before
            incident.placement = self._placement
        crashes = [each for each in incidents if each.outage.cause is Cause.SOFTWARE]
        self._fresh = [each for each in incidents if each.outage.cause is not Cause.SOFTWARE]
        self._open |= {each: self._is_brief(each.outage) for each in self._fresh}
        # Software that is not running cannot crash.
        culprits = [] if self._is_waiting else crashes
        self._crashes += culprits
        lasting = [each for each in self._fresh if not self._open[each]]
        if lasting and (newly_missing := self._count_missing()):
            wiring = self._timer.topology.wiring
            killers = [each for each in lasting if newly_missing & xpus_lost_with(wiring, [each.outage.part])]
            culprits = [*culprits, *(killers or lasting)]
        if culprits:
            self._stop(culprits)

    def have_repaired(self, incidents: list[Incident]) -> None:
        for incident in incidents:
            self._open.pop(incident, None)
        self._crashes = [each for each in self._crashes if each not in incidents]
        self._fresh = [each for each in self._fresh if each in self._open]
        if self._missing:
            self._count_missing()

    def go_on_until(self, time: int) -> None:
        while self._now < time:
            if self._is_waiting:
                self._try_to_restart()
            span = time - self._now
            if self._is_waiting:
                self._lose(Loss.WAITING, span, self._awaited())
            elif self._restart_left:
                span = min(span, self._restart_left)
                self._restart_left -= span
                self._lose(Loss.RESTARTS, span, self._restarted_for[-1])
            else:
                span = self._run(span)
            self._fresh = []
            self._now += span
            self._mark()

    def _is_brief(self, outage: Outage) -> bool:
        """An xPU that dies loses its state, however soon it is back."""
        is_short = outage.end is not None and outage.end - outage.start <= self._policy.timeout
        return is_short and not xpus_lost_with(self._timer.topology.wiring, [outage.part])

    def _broken(self, *, with_brief: bool) -> frozenset[Part]:
        return frozenset(
            each.outage.part for each, is_brief in self._open.items() if with_brief or not is_brief
        )

    def _count_missing(self) -> frozenset[int]:
        """Returns the xPUs that were not missing before."""
        before = self._missing
        self._missing = self._timer.unusable(self._broken(with_brief=False)).intersection(self._placement)
        return self._missing - before

    def _stop(self, culprits: list[Incident]) -> None:
        history = self._history
        was_down = self._is_waiting or self._restart_left > 0
        history.stops += 1
        if was_down:
            history.stops_while_down += 1
        for incident in culprits:
            incident.effect = Effect.STOPPED_AGAIN if was_down else Effect.STOPPED
        self._stoppers = [*(each for each in self._stoppers if each in self._open), *culprits]
        history.useful -= self._unsaved
        self._lose(Loss.LOST_WORK, self._unsaved, culprits[-1])
        self._mark()
        self._unsaved = 0
        self._since_checkpoint = 0
        self._is_waiting = True
        self._fresh = []

    def _try_to_restart(self) -> None:
        if not self._crashes and (placement := self._best_placement(self._broken(with_brief=False))):
            self._restart_on(placement, self._stoppers[-1])

    def _best_placement(self, broken: frozenset[Part]) -> Placement | None:
        """Where the job would start now. None if there are too few spares."""
        usual = self._timer.place(broken)
        if usual is None or self._cordon is None or not (slow := self._cordon.hosts_to_leave(broken)):
            return usual
        cordoned = self._timer.place(broken | slow)
        return cordoned if cordoned and self._gain_of(cordoned, usual, broken) > 0 else usual

    def _gain_of(self, new: Placement, old: Placement, broken: frozenset[Part]) -> float:
        """The share of its full speed that the job would win back."""
        healthy = self._timer.healthy_step
        steps = (self._timer.state(broken, placement).step for placement in (new, old))
        new_speed, old_speed = (min(1, healthy / step) if step else 0 for step in steps)
        return new_speed - old_speed

    def _restart_on(self, placement: Placement, blamed: Incident) -> None:
        self._placement = placement
        self._restarted_for = [blamed]
        self._slow_for = 0
        self._left_behind = {each for each in self._open if self._is_left_behind(each)}
        self._missing = frozenset()
        self._is_waiting = False
        self._restart_left = self._policy.restart
        spares_used = len(set(placement).intersection(self._timer.spares))
        self._history.most_spares_used = max(self._history.most_spares_used, spares_used)

    def _is_left_behind(self, incident: Incident) -> bool:
        if incident.effect is not Effect.SLOWED:
            return False
        xpus = self._timer.with_bad_cables([incident.outage.part])
        return bool(xpus) and xpus.isdisjoint(self._placement)

    def _awaited(self) -> Incident:
        """The failure that is blamed for a wait: the latest that stopped the job and is not over."""
        unrepaired = (
            each for each in reversed(self._stoppers) if each in self._open or each in self._crashes
        )
        return next(unrepaired, self._stoppers[-1])

    def _run(self, span: int) -> int:
        """Returns how long it ran, which is less than `span` if it then moved to faster xPUs."""
        step = self._timer.state(self._broken(with_brief=True), self._placement).step
        if step is None:
            for incident in self._fresh:
                incident.effect = Effect.STALLED
            self._lose(Loss.STALLS, span, self._latest(Effect.STALLED))
            return span
        # A failure may happen to spread the flows better, but that is not counted as a gain.
        step = max(step, self._timer.healthy_step)
        if step > self._step:
            for incident in self._fresh:
                incident.effect = Effect.SLOWED
        self._step = step
        move = self._move_within(span)
        if move is None:
            self._train(span)
            return span
        until_move, faster = move
        self._train(until_move)
        self._history.moves += 1
        self._restart_on(faster, self._latest(Effect.SLOWED))
        return until_move

    def _is_slow(self) -> bool:
        return self._timer.healthy_step <= (1 - _LEAST_GAIN_OF_A_MOVE) * self._step

    def _move_within(self, span: int) -> tuple[int, Placement] | None:
        """How soon the job moves to faster xPUs, and to which. It does so only as a checkpoint ends.

        Nobody knows when a repair will end. So the job stays until the move would have paid for its restart,
        had it been made when the job became slow. That loses at most twice as much as foresight would.
        """
        cycle = self._policy.checkpoint_every + self._policy.checkpoint_cost
        until_saved = cycle - self._since_checkpoint
        if until_saved > span or not self._is_slow():
            return None
        broken = self._broken(with_brief=False)
        placement = self._best_placement(broken)
        if placement is None or placement == self._placement:
            return None
        gain = self._gain_of(placement, self._placement, broken)
        if gain < _LEAST_GAIN_OF_A_MOVE:
            return None
        until_it_pays = self._policy.restart / gain - self._slow_for
        until_move = until_saved + cycle * max(0, math.ceil((until_it_pays - until_saved) / cycle))
        return (until_move, placement) if until_move <= span else None

    def _train(self, span: int) -> None:
        history = self._history
        interval = self._policy.checkpoint_every
        before = self._since_checkpoint
        checkpoints, after = divmod(before + span, interval + self._policy.checkpoint_cost)
        training = checkpoints * interval + min(after, interval) - min(before, interval)
        useful = self._work_in(training)
        history.checkpoints += checkpoints
        history.useful += useful
        history.lost[Loss.CHECKPOINTS] += span - training
        if useful < training:
            self._lose(Loss.SLOWDOWN, training - useful, self._latest(Effect.SLOWED))
        self._slow_for = self._slow_for + span if self._is_slow() else 0
        self._since_checkpoint = after
        self._unsaved = self._work_in(min(after, interval)) if checkpoints else self._unsaved + useful

    def _work_in(self, training: int) -> int:
        """How long the healthy job would take for what this one does in that time."""
        return training * self._timer.healthy_step // self._step

    def _latest(self, effect: Effect) -> Incident:
        """The failure that is blamed for a slow or stalled job.

        If none that is still open had that effect, the job is on a worse spare since its last stop, or else
        it meets a failure that came while it was down.
        """
        alike = [each for each in self._open if each.effect is effect and each not in self._left_behind]
        # A crash of software restarts the job, but it is never open, and is not why the job needs spares.
        on_spares = self._placement != self._timer.home
        stoppers = [each for each in self._stoppers if on_spares and each in self._open]
        return (alike or stoppers or list(self._open) or self._restarted_for)[-1]

    def _lose(self, loss: Loss, time: int, blamed: Incident) -> None:
        self._history.lost[loss] += time
        blamed.lost += time

    def _mark(self) -> None:
        self._history.curve.append((self._now, self._history.lost.total()))
