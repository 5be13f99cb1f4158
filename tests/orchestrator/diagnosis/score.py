"""Scores the diagnosis.

`python -m tests.orchestrator.diagnosis.score [FIRST_SEED [RUNS]]` prints the manual's table."""

import math
import random
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fabriclab import ConfigError
from fabriclab.api.running import run_quietly
from fabriclab.model.channels import cable_of
from fabriclab.orchestrator.diagnosis.rules import diagnose
from fabriclab.orchestrator.records.folder import read_observation
from tests.orchestrator.diagnosis.causes import DRAWS
from tests.orchestrator.diagnosis.trials import FIRST_UNSEEN_SEED, SEEN, UNSEEN, Trial, Unfit

RUNS = 300
# One seed in this many is also run with a second fault.
_PAIRED = 5
PAIRS = RUNS // _PAIRED
# A fault has affected the job if that failed, or took this much longer.
SLOWER = 1.02
_AIMS = 4
_MOST_PLACES_OF_A_PART = 3
_IN_USE_BYTES = 64 * 2**10
_FABRICS_TRIED = 200


class Run(NamedTuple):
    ok: bool
    time_us: float
    # The time of all its steps, or else when each of its flows ended.
    parts_us: list
    have_all_faults_fired: bool
    cables_in_use: list
    findings: list

    def is_worse_than(self, clean):
        slower = (own > SLOWER * usual for own, usual in zip(self.parts_us, clean.parts_us, strict=False))
        return not self.ok or any(slower)


class Truth(NamedTuple):
    cause: str
    places: set

    def is_among(self, findings):
        return any(each.cause == self.cause and each.where in self.places for each in findings)


class Scored(NamedTuple):
    seed: int
    fabric: str
    trial: Trial
    truths: list
    # Of the run with the faults, and of the same without them.
    findings: list
    clean: Run
    healthy: Trial

    @property
    def is_right(self):
        """One fault must be the first finding, and two must be among the first three."""
        shown = self.findings[: 1 if len(self.truths) == 1 else 3]
        return all(truth.is_among(shown) for truth in self.truths)


def _run(trial, seed):
    """None if the faults leave an xPU of the job with no path, or do not suit the fabric."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = run_quietly(
                program=None, **trial.arguments(), seed=seed, workers=0, check=False, out=folder
            )
        except ConfigError:
            return None
        job = result.jobs[0]
        parts_us = (
            [flow.end_us or math.inf for flow in result.flows if flow.job == job.name]
            if "flows" in trial.job
            else [sum(job.steps_us)]
        )
        have_fired = not any("never fired" in warning for warning in result.warnings)
        observation = read_observation(Path(folder))
    ports = (port for life in observation.lives for port in life.reading.ports)
    in_use = {
        observation.plan.cables[cable_of(port.channel)].name
        for port in ports
        if port.sent_bytes > _IN_USE_BYTES
    }
    return Run(job.ok, job.time_us, parts_us, have_fired, sorted(in_use), diagnose(observation))


def _shows(draw, run, clean):
    return run and run.have_all_faults_fired and (run.is_worse_than(clean) or not draw.must_harm)


def score(seed):
    """Causes take turns, and each has background traffic in every other run."""
    rng, draw = random.Random(seed), DRAWS[seed % len(DRAWS)]
    fabrics = list(SEEN if seed < FIRST_UNSEEN_SEED else UNSEEN)
    for fabric in rng.choices(fabrics, k=_FABRICS_TRIED):
        healthy = Trial.draw(rng, fabric, is_busy=seed // len(DRAWS) % 2)
        try:
            draw.prepare and draw.prepare(healthy)
        except Unfit:
            continue
        if not (clean := _run(healthy, seed)):
            continue  # The fabric refuses what the cause needs, as copper does long cables.
        assert clean.ok, healthy
        healthy.took_us = clean.time_us
        healthy.cables_in_use = clean.cables_in_use
        for _ in range(_AIMS):
            places = draw.strike(trial := healthy.copy())
            if _shows(draw, run := _run(trial, seed), clean):
                return Scored(seed, fabric, trial, [Truth(draw.cause, places)], run.findings, clean, healthy)
    raise AssertionError(f"no fault of {draw.cause} affects a job")


def _touch(places, others):
    """Whether two faults are at one part, or at a device and a cable of it, where one may hide the other.

    A fault of a setting has many right places, and touches none.
    """
    if len(others) > _MOST_PLACES_OF_A_PART:
        return False
    ends, other_ends = (
        {end for place in each for end in re.split("[-:]", place)} for each in (places, others)
    )
    return not (places.isdisjoint(others | other_ends) and others.isdisjoint(ends))


def with_a_second_fault(first):
    """Adds a fault elsewhere that would affect the job by itself. None if a few draws find none."""
    rng, seed = first.trial.rng, first.seed
    (truth,) = first.truths
    for draw in rng.choices([each for each in DRAWS if not each.prepare], k=3 * _AIMS):
        alone, together = first.healthy.copy(), first.trial.copy()
        state = rng.getstate()
        places = draw.strike(alone)
        rng.setstate(state)
        is_the_same_fault = draw.strike(together) == places
        # Two settings of firmware would replace each other.
        is_another = not _touch(places, truth.places) and not draw.cause == truth.cause == "firmware-mismatch"
        if not (is_the_same_fault and is_another and _shows(draw, _run(alone, seed), first.clean)):
            continue
        if (run := _run(together, seed)) and run.have_all_faults_fired:
            truths = [truth, Truth(draw.cause, places)]
            return first._replace(trial=together, truths=truths, findings=run.findings)
    return None


def score_all(first_seed=FIRST_UNSEEN_SEED, runs=RUNS):
    """Each run with one fault, and after some of them the same with a second."""
    for seed in range(first_seed, first_seed + runs):
        yield (single := score(seed))
        if seed % _PAIRED == 0 and (pair := with_a_second_fault(single)):
            yield pair


def table(runs):
    groups = defaultdict(list)
    singles = [run for run in runs if len(run.truths) == 1]
    for key in (
        lambda run: f"`{run.truths[0].cause}`",
        lambda run: "Two networks" if "scale_up" in run.trial.topology else "One network",
        lambda run: "With background traffic" if run.trial.background else "Without",
        lambda run: "All",
    ):
        for run in sorted(singles, key=key):
            groups[key(run)].append(run)
    yield "| | Runs | First finding right | It is the only one | No finding without the fault |"
    for name, group in groups.items():
        right = [run for run in group if run.is_right]
        only, quiet = (
            sum(len(run.findings) == 1 for run in right),
            sum(not run.clean.findings for run in group),
        )
        yield f"| {name} | {len(group)} | {len(right)} | {only} | {quiet} |"
    pairs = [run for run in runs if len(run.truths) == 2]
    right = sum(run.is_right for run in pairs)
    yield f"Two faults: both are among the first three findings in {right} of {len(pairs)} runs"


def _tell_of_misses(run):
    if not run.is_right:
        print(f"seed {run.seed}, {run.fabric}:", *(truth.cause for truth in run.truths), run.trial.faults)
        print("  found", *run.findings[:3] or ["nothing"], sep="\n    ", flush=True)
    if run.clean.findings and len(run.truths) == 1:
        print(f"seed {run.seed}, {run.fabric}: healthy, but found\n    {run.clean.findings[0]}", flush=True)


def score_aloud(first_seed=FIRST_UNSEEN_SEED, runs=RUNS):
    """Prints each miss as it comes, and then the table."""
    scored = []
    for each in score_all(first_seed, runs):
        scored.append(each)
        _tell_of_misses(each)
    print(*table(scored), sep="\n")
    return scored


if __name__ == "__main__":
    score_aloud(*map(int, sys.argv[1:]))
