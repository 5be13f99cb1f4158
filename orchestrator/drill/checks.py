"""Holds a drill's outcome against what it expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.diagnosis.finding import Finding
from fabriclab.orchestrator.diagnosis.rules import diagnose
from fabriclab.orchestrator.drill.invariants import broken_invariant, changed_results
from fabriclab.orchestrator.drill.load import Drill
from fabriclab.orchestrator.drill.schema import HEALTHY, Bounds, TimeBounds
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.run.result import percentiles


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
        faulty, clean = self.outcome.result, self.clean.result
        return faulty.time_us / clean.time_us if faulty.ok and clean.ok and clean.time_us else None

    @property
    def recovery(self) -> int | None:
        """The longest of any fault's; None if no step ended after one of them."""
        recoveries = self.outcome.recoveries
        return None if None in recoveries else max(filter(None, recoveries), default=None)

    @cached_property
    def first_finding(self) -> Finding | None:
        return next(iter(diagnose(self.outcome.observation)), None)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks())

    def checks(self) -> Iterator[Check]:
        expect, result = self.drill.expect, self.outcome.result
        if expect.all_faults_fire:
            # The warnings of faults come first.
            for warning in result.warnings[: sum(fault.fired_us is None for fault in result.faults)]:
                yield Check("fault", False, warning, "every fault fires")
        yield from self._verdicts()
        steps = percentiles(result.steps_us, 50, 95, 99) if result.steps_us else {}
        times = {key.removesuffix("_us"): round(time * US) for key, time in steps.items()}
        times |= {"time": round(result.time_us * US)}
        for key in ("time", "p50", "p95", "p99", "recovery"):
            if bounds := getattr(expect, key):
                got = self.recovery if key == "recovery" else times.get(key)
                yield _within(
                    key, got, bounds, format_time, "no step ended" + " after a fault" * (key == "recovery")
                )
        yield from self._job_checks()
        if expect.diagnosis:
            yield self._diagnosis_check()
        if expect.slowdown:
            yield _within(
                "slowdown", self.slowdown, expect.slowdown, "{:.3g}".format, "a run failed or took no time"
            )
        for key, bounds in expect.counters.given().items() if expect.counters else ():  # type: ignore[attr-defined]
            yield _within(key, result.counters.get(key), bounds, "{:,.0f}".format, "the workers were lost")

    def _diagnosis_check(self) -> Check:
        wanted, first = self.drill.expect.diagnosis, self.first_finding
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
        for name, expect in self.drill.expect.jobs.items():
            job, words = jobs[name.lower()], {True: "success", False: "a failure"}
            if expect.ok is not None:
                yield Check(f"{name} ok", job.ok == expect.ok, words[job.ok], words[expect.ok])
            for key in ("time", "p50", "p95", "p99"):
                if bounds := getattr(expect, key):
                    got = job[f"{key}_us"]
                    yield _within(
                        f"{name} {key}", got and round(got * US), bounds, format_time, "no step ended"
                    )

    def _verdicts(self) -> Iterator[Check]:
        expect, failure = self.drill.expect, self.outcome.first_failure()
        got = f"{failure.kind}: {failure.message}" if failure else "the job succeeded"
        if expect.error:
            yield Check("error", failure is not None and failure.kind == expect.error, got, expect.error)
        elif expect.ok is not None or not expect.invariants:
            wanted = expect.ok is not False
            yield Check("ok", (failure is None) == wanted, got, "success" if wanted else "a failure")
        if expect.invariants:
            broken = broken_invariant(self.drill.run, self.outcome)
            yield Check("invariants", broken is None, str(broken or "all hold"), "right or loud, and no leak")
        if expect.same_results:
            changed = changed_results(self.outcome, self.clean)
            yield Check(
                "same_results",
                changed is None,
                changed.message if changed else "the same",
                "those without faults",
            )


def _within(
    name: str, got: float | None, bounds: Bounds | TimeBounds, show: Callable[[float], str], why_none: str
) -> Check:
    least, most = bounds.min, bounds.max
    wanted = [
        f"at {word} {show(bound)}" for word, bound in (("least", least), ("most", most)) if bound is not None
    ]
    ok = got is not None and (least is None or got >= least) and (most is None or got <= most)
    return Check(name, ok, f"unknown: {why_none}" if got is None else show(got), " and ".join(wanted))
