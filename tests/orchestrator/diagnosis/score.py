"""Scores the diagnosis.

`python -m tests.orchestrator.diagnosis.score [FIRST_SEED [RUNS]]` prints the manual's table."""

import itertools
import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fabriclab import ConfigError
from fabriclab.api.running import run_quietly
from fabriclab.orchestrator.diagnosis.rules import diagnose
from fabriclab.orchestrator.records.folder import read_observation
from tests.orchestrator.diagnosis.trials import CAUSES, FABRICS, SEEN, Trial, Unfit

FIRST_UNSEEN_SEED = 2000
# A fault has affected the job if that failed, or took this much longer.
SLOWER = 1.02
_AIMS = 4


class Scored(NamedTuple):
    seed: int
    fabric: str
    cause: str
    is_busy: bool
    places: set
    # Of the run with the fault, and of the same without it.
    findings: list
    clean_findings: list
    trial: Trial

    @property
    def is_right(self):
        return any(each.cause == self.cause and each.where in self.places for each in self.findings[:1])


def _run(trial, seed):
    with tempfile.TemporaryDirectory() as folder:
        result = run_quietly(program=None, **trial.arguments(), seed=seed, workers=0, check=False, out=folder)
        return result.jobs[0], diagnose(read_observation(Path(folder)))


def score(seed):
    """Causes take turns, and each has background traffic in every other run."""
    rng, cause = random.Random(seed), list(CAUSES)[seed % len(CAUSES)]
    prepare, strike = CAUSES[cause]
    while True:
        fabric = rng.choice(list(SEEN if seed < FIRST_UNSEEN_SEED else FABRICS))
        healthy = Trial.draw(rng, fabric, is_busy=seed // len(CAUSES) % 2)
        try:
            prepare and prepare(healthy)
        except Unfit:
            continue
        clean, clean_findings = _run(healthy, seed)
        assert clean.ok, healthy
        healthy.took_us = clean.time_us
        for _ in range(_AIMS):
            places = strike(trial := healthy.copy())
            try:
                job, findings = _run(trial, seed)
            except ConfigError:
                # It left an xPU of the job with no path, so nothing ran.
                continue
            if not job.ok or _time(job) > SLOWER * _time(clean):
                is_busy = bool(trial.background)
                return Scored(seed, fabric, cause, is_busy, places, findings, clean_findings, trial)


def _time(job):
    return sum(job.steps_us)


def table(runs):
    groups = defaultdict(list)
    for key in (
        lambda run: f"`{run.cause}`",
        lambda run: "Fabrics seen" if run.fabric in SEEN else "Fabrics not seen",
        lambda run: "With background traffic" if run.is_busy else "Without",
        lambda run: "All",
    ):
        for run in sorted(runs, key=key):
            groups[key(run)].append(run)
    for name, group in groups.items():
        right, quiet = sum(run.is_right for run in group), sum(not run.clean_findings for run in group)
        yield f"| {name} | {len(group)} | {right} | {quiet} |"


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], *(FIRST_UNSEEN_SEED, 208)[len(sys.argv) - 1 :]])
    runs = []
    for run in map(score, itertools.islice(itertools.count(first), count)):
        runs.append(run)
        if not run.is_right:
            print(f"seed {run.seed}, {run.fabric}: {run.cause} {run.trial.faults or sorted(run.places)}")
            print("  found", *run.findings[:2] or ["nothing"], sep="\n    ", flush=True)
        for finding in run.clean_findings[:1]:
            print(f"seed {run.seed}, {run.fabric}: healthy, but found\n    {finding}", flush=True)
    print("| | Runs | First finding right | No finding without the fault |", *table(runs), sep="\n")
