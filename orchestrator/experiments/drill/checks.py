"""Holds a drill's outcome against what it expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fabriclab.core.units import US, format_time
from fabriclab.numerics import values
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.rules import diagnose
from fabriclab.orchestrator.experiments.drill.invariants import violated_invariant, wrong_call
from fabriclab.orchestrator.experiments.drill.likeness import Unequal, unequal_steps
from fabriclab.orchestrator.experiments.drill.load import Drill
from fabriclab.orchestrator.experiments.drill.rollout_checks import rollout_checks
from fabriclab.orchestrator.experiments.drill.schema import HEALTHY, Bounds, TimeBounds
from fabriclab.orchestrator.experiments.drill.script_results import compare_calls
from fabriclab.orchestrator.jobs.script_runs import STALE_CHECKPOINT
from fabriclab.orchestrator.results.result import of_job, percentiles
from fabriclab.orchestrator.run.outcome import Outcome

# The keys of `expect` that bound the time of a job, or of its steps.
_TIME_KEYS = ("time", "p50", "p95", "p99")


class Check(NamedTuple):
    name: str
    ok: bool
    got: str
    wanted: str


@dataclass
class DrillReport:
    drill: Drill
    outcome: Outcome
    # The same job with no faults.
    clean: Outcome

    @property
    def slowdown(self) -> float | None:
        faulty = self.outcome.result
        clean = self.clean.result
        if not (faulty.ok and clean.ok and clean.time_us) or self._unequal_steps(may_end_early=False):
            return None
        return faulty.time_us / clean.time_us

    @property
    def has_two_runs(self) -> bool:
        """False if there was no fault to leave out."""
        return self.clean is not self.outcome and bool(self.outcome.result.faults)

    @property
    def recovery(self) -> int | None:
        """The longest of any fault's; None if the job did not recover from one of them."""
        recoveries = self.outcome.recoveries
        return None if None in recoveries else max(filter(None, recoveries), default=None)

    @cached_property
    def first_finding(self) -> Finding | None:
        return next(iter(diagnose(self.outcome.observation)), None)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks())

    @property
    def warnings(self) -> list[str]:
        """Those of the run, less the ones that `checks` deals with."""
        return self.outcome.result.warnings[self._unfired_faults :]

    @property
    def _unfired_faults(self) -> int:
        """How many faults never fired. Each has a warning, and those come first in the result."""
        return len([fault for fault in self.outcome.result.faults if fault.fired_us is None])

    def checks(self) -> Iterator[Check]:
        expect = self.drill.expect
        result = self.outcome.result
        if expect.all_faults_fire:
            for warning in result.warnings[: self._unfired_faults]:
                yield Check("fault", False, warning, "every fault fires")
        yield from self._verdicts()
        yield from self._steps_check()
        steps = percentiles(result.steps_us, 50, 95, 99) if result.steps_us else {}
        times = {key.removesuffix("_us"): round(time * US) for key, time in steps.items()}
        times |= {"time": round(result.time_us * US)}
        for key in _TIME_KEYS:
            if bounds := getattr(expect, key):
                yield _within(key, times.get(key), bounds, format_time, "no step ended")
        if expect.recovery:
            yield _within("recovery", self.recovery, expect.recovery, format_time, self._why_no_recovery())
        yield from self._job_checks()
        if expect.diagnosis:
            yield self._diagnosis_check()
        if expect.rollout:
            checks = rollout_checks(expect.rollout, self.outcome, self.drill.run.topology.wiring)
            yield from map(Check._make, checks)
        if expect.slowdown:
            why_none = self._why_not_comparable() or "a run failed or took no time"
            slowdown = self.slowdown if result.faults else None
            yield _within("slowdown", slowdown, expect.slowdown, "{:.3g}".format, why_none)
        for key, bounds in expect.counters.given().items() if expect.counters else ():  # type: ignore[attr-defined]
            yield _within(key, result.counters.get(key), bounds, "{:,.0f}".format, "the workers were lost")

    def _diagnosis_check(self) -> Check:
        wanted = self.drill.expect.diagnosis
        first = self.first_finding
        if wanted.cause == HEALTHY or first is None:
            ok = wanted.cause == HEALTHY and first is None
        else:
            ok = wanted.cause in (None, first.cause) and (
                not wanted.where or first.where in self.drill.places
            )
        words = (wanted.cause or "a finding") + (f" at {' or '.join(wanted.where)}" if wanted.where else "")
        return Check("diagnosis", ok, f"{first.cause} at {first.where}" if first else HEALTHY, words)

    def _job_checks(self) -> Iterator[Check]:
        jobs = {job.name.lower(): job for job in self.outcome.result.jobs}
        failing_anyway = {job.name for job in self.clean.result.jobs if job.ok is False}
        words = {True: "success", False: "a failure", None: "nothing was checked"}
        for name, expect in self.drill.expect.jobs.items():
            job = jobs[name.lower()]
            if expect.ok is False and job.ok is False and job.name in failing_anyway and self._blames_faults:
                yield Check(f"{name} ok", False, "it fails without faults too", "a failure from the faults")
            elif expect.ok is not None:
                yield Check(f"{name} ok", job.ok == expect.ok, words[job.ok], words[expect.ok])
            for key in _TIME_KEYS:
                if bounds := getattr(expect, key):
                    got = job[f"{key}_us"]
                    yield _within(
                        f"{name} {key}", got and round(got * US), bounds, format_time, "no step ended"
                    )

    @property
    def _blames_faults(self) -> bool:
        """Whether a failure that is expected has to come from the faults."""
        return self.has_two_runs and self.drill.expect.succeeds_without_faults

    def _verdicts(self) -> Iterator[Check]:
        expect = self.drill.expect
        if expect.error or expect.ok is not None or not expect.invariants:
            yield self._ending_check()
        if expect.invariants:
            violation = violated_invariant(self.drill.run, self.outcome)
            violation = violation or wrong_call(self.outcome, self.clean)
            wanted = "right or loud, and no leak"
            if not self.drill.run.fidelity.has_bytes:
                wanted = "success, or a typed error that the faults explain"
            yield Check("invariants", violation is None, str(violation or "all hold"), wanted)
        # The invariants let the faults end a job with a typed error, and it then has no results to compare.
        may_lack_results = expect.invariants and self.clean.result.ok and not self.outcome.result.ok
        if expect.same_results and not may_lack_results:
            yield self._results_check()

    def _ending_check(self) -> Check:
        expect = self.drill.expect
        failure = self.outcome.first_failure()
        got = f"{failure.kind}: {failure.message}" if failure else "the job succeeded"
        if not expect.error and expect.ok is not False:
            return Check("ok", failure is None, got, "success")
        name = "error" if expect.error else "ok"
        wanted = expect.error or "a failure"
        is_as_wanted = failure is not None and expect.error in (None, failure.kind)
        if is_as_wanted and self._blames_faults and (own := self.clean.first_failure()):
            got = f"the job fails without faults too ({own.kind}: {own.message})"
            return Check(name, False, got, f"{wanted} from the faults")
        return Check(name, is_as_wanted, got, wanted)

    def _results_check(self) -> Check:
        def check(ok: bool, got: str) -> Check:
            return Check("same_results", ok, got, "those without faults")

        if reason := self._why_not_comparable():
            return check(False, f"unknown: {reason}")
        faulty = self.outcome.result
        # A job that failed has no results, and a killed rank that the others went on without has none.
        succeeded = {job.name for job in faulty.jobs if job.ok}
        pairs = [
            (got, expected)
            for got, expected in zip(faulty.ranks, self.clean.result.ranks, strict=True)
            if got.ok and got.get("job", faulty.jobs[0].name) in succeeded
        ]
        if not pairs:
            return check(False, "unknown: the job failed, and has no results")
        for got, expected in pairs:
            if values.pack(got.result) != values.pack(expected.result):
                returned = f"{got.result!r:.80}, but {expected.result!r:.80} without faults"
                return check(False, f"rank {got.rank}{of_job(got)} returned {returned}")
        calls = compare_calls(self.outcome, self.clean)
        if problem := calls.wrong or calls.different:
            return check(False, problem)
        program = self.drill.run.job_set.lone_program
        if program and calls.compared:
            return check(True, f"the same in {calls.compared:,} calls, counted on each rank")
        if program and program.marks_own_steps and all(got.result is None for got, _ in pairs):
            return check(True, "no rank returns a value, with the faults or without")
        if len(pairs) < len(faulty.ranks):
            return check(True, f"the same on the {len(pairs)} of {len(faulty.ranks)} ranks that have results")
        return check(True, "the same")

    def _steps_check(self) -> Iterator[Check]:
        stale = [each for each in self.clean.failures.values() if each.kind == STALE_CHECKPOINT]
        if stale:
            yield Check("steps", False, stale[0].message, "two runs that both start afresh")
        elif self.outcome.untrained and not self.outcome.result.steps_us:
            got = (
                "the script never stepped its optimiser, as when it resumes from an earlier run's checkpoint"
            )
            yield Check("steps", False, got, "training from the start: keep checkpoints in {checkpoints}")
        expect = self.drill.expect
        compares_runs = bool(expect.slowdown) or expect.same_results
        if unequal := self._unequal_steps(may_end_early=not compares_runs):
            whose = f" of {unequal.job}" if len(self.outcome.result.jobs) > 1 else ""
            got = f"{unequal.with_faults:,}{whose} with the faults and {unequal.without_faults:,} without"
            if unequal.without_faults < unequal.with_faults:
                got += ", as when the second run resumes from a checkpoint or other file that the first left"
                if self.drill.run.job_set.runs_scripts:
                    got += " (keep those in the run's own folder, {checkpoints} in args)"
            yield Check("steps", False, got, "the same number, restarts aside")

    def _unequal_steps(self, *, may_end_early: bool) -> Unequal | None:
        if not self.has_two_runs:
            return None
        return unequal_steps(self.drill.run.job_set, self.outcome, self.clean, may_end_early=may_end_early)

    def _why_not_comparable(self) -> str | None:
        if not self.outcome.result.faults:
            return "there was no fault"
        if failure := self.clean.first_failure():
            return f"the job fails without faults ({failure.kind})"
        if self._unequal_steps(may_end_early=False):
            return "the two runs took different numbers of steps"
        return None

    def _why_no_recovery(self) -> str:
        if not self.outcome.recoveries:
            return "no fault fired"
        return (
            "no step ended after a fault" if self.outcome.result.ok else "the job failed before it recovered"
        )


def _within(
    name: str, got: float | None, bounds: Bounds | TimeBounds, show: Callable[[float], str], why_none: str
) -> Check:
    least = bounds.min
    most = bounds.max
    wanted = [
        f"at {word} {show(bound)}" for word, bound in (("least", least), ("most", most)) if bound is not None
    ]
    ok = got is not None and (least is None or got >= least) and (most is None or got <= most)
    return Check(name, ok, f"unknown: {why_none}" if got is None else show(got), " and ".join(wanted))
