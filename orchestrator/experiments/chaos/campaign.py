"""A chaos campaign: random jobs on random settings, under random faults.

Run number i follows from the seed and i alone, so shards and cores change nothing. Each scenario runs twice.
The first run has no faults, and shows in which microseconds traffic flows. The faults of the second are drawn
in those, since a fault on an idle fabric tests nothing. Both runs are held to `drill.invariants`.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fabriclab.core.units import MAX_TIME, NS, US
from fabriclab.model.job import SourceFile
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.experiments.chaos.draws import Dice, FaultDraws, RelayFaultDraws, draw_settings
from fabriclab.orchestrator.experiments.chaos.gray_draws import GrayDraws
from fabriclab.orchestrator.experiments.chaos.job_draws import collectives_for, draw_job, perhaps_a_workload
from fabriclab.orchestrator.experiments.chaos.shrink import shrink
from fabriclab.orchestrator.experiments.chaos.trial import Scenario, load, try_out
from fabriclab.orchestrator.experiments.drill.invariants import Violation
from fabriclab.orchestrator.experiments.drill.schema import VERSION
from fabriclab.orchestrator.experiments.drill.script_results import compare_calls
from fabriclab.orchestrator.experiments.repeated_scripts import NOTHING_CHECKED, why_nothing_was_checked
from fabriclab.orchestrator.files.writing import as_yaml, unused_like, whole_folder
from fabriclab.orchestrator.records.jobs import save_source, save_topology
from fabriclab.orchestrator.results.result import Result, as_json
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.faults.entries import changes_cabling
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.runtime.ipc.handshake import own_version


def _counter(name: str) -> Callable[[Result], bool]:
    return lambda result: result.counters.get(name, 0) > 0


def _event(kind: EventKind, words: str = "") -> Callable[[Result], bool]:
    return lambda result: any(each.event == kind and words in each.what for each in result.timeline)


# Each way in which the fabric recovers, with a test of whether a run took it.
RECOVERY_PATHS = {
    "frame resent": _counter("retransmitted"),
    "probe after a timeout": _counter("timeouts"),
    "damaged frame dropped": _counter("crc_drops"),
    "duplicate dropped": _counter("duplicate_drops"),
    "stale epoch refused": _counter("stale_drops"),
    "link replayed": _counter("link_replays"),
    "frame trimmed": _counter("trimmed"),
    "port paused": _counter("pauses"),
    "watchdog tripped": _counter("watchdog_trips"),
    "NIC left a port": _counter("port_failovers"),
    "NIC left a path": _counter("path_failovers"),
    "rerouted": _event(EventKind.REROUTED),
    "trees moved": _event(EventKind.REROUTED, "trees"),
    "finished on the hosts": _counter("host_fallbacks"),
    "black hole found": _event(EventKind.DETECTED, "every frame"),
    "link damped": _event(EventKind.DAMPED),
    "loss of full frames found": _event(EventKind.DETECTED, "full frames"),
    "wrong MTU found": _event(EventKind.DETECTED, "MTU"),
    "part taken back": _event(EventKind.MENDED),
    "peer given up": _event(EventKind.GAVE_UP),
    "group shrunk": _event(EventKind.SHRUNK),
    "spare taken in": _event(EventKind.REPLACED),
    "manager caught up": _event(EventKind.OVER, "kill manager"),
    "traffic moved off a part": _event(EventKind.EMPTY),
    "relayed": _counter("relayed_bytes"),
    "xPU changed its way": _counter("network_failovers"),
}


@dataclass
class RunReport:
    number: int
    scenario: Scenario
    violation: Violation | None
    # False for a job that ended with a typed error, as it may.
    succeeded: bool
    paths: list[str]
    # The calls of a script whose results were held to those of the run without faults.
    calls_compared: int = 0


@dataclass
class Campaign:
    topology: Topology
    # How a drill names that topology, and the user's changes to it.
    source: str | dict[str, Any]
    settings: dict[str, Any]
    seed: int
    options: RunOptions
    job: dict[str, Any] = field(default_factory=dict)
    same_results: bool = False
    # One of its runs, made ready and never launched.
    sample: Run | None = None

    def __post_init__(self) -> None:
        self.collectives = collectives_for(self.job)
        self._started = time.time_ns()

    def run(self, number: int) -> RunReport:
        dice = Dice(self.seed, number)
        topology = self.topology
        scenario: Scenario = {
            "version": VERSION,
            "topology": self.source,
            "set": draw_settings(dice, topology) | self.settings,
            "seed": dice.below(2**31),
            "job": draw_job(dice, topology, self.job, self.collectives),
            # Faults are drawn on the cables as they lie.
            "faults": [each for each in topology.written.get("faults") or () if changes_cabling(each)],
            "expect": {"invariants": True, **({"same_results": True} if self.same_results else {})},
        }
        if not self.job:
            scenario["job"] = perhaps_a_workload(Dice(self.seed, number, "workload"), scenario["job"])
        trial = try_out(scenario, self.options, since=self._started)
        clean = trial.outcome
        if clean and not trial.violation and (reason := why_nothing_was_checked(trial.drill.run, clean)):
            trial.violation = Violation(NOTHING_CHECKED, reason)
        calls_compared = 0
        if clean and not trial.violation:
            end = round(clean.result.time_us * US)
            busy_ticks = sorted({min(tick, end) for tick in trial.ticks})
            scenario = self._with_faults(scenario, dice, trial.drill.run, busy_ticks)
            trial = try_out(scenario, self.options, clean=clean, since=self._started)
            calls_compared = compare_calls(trial.outcome, clean).compared if trial.outcome else 0
        result = trial.outcome and trial.outcome.result
        paths = [name for name, taken in RECOVERY_PATHS.items() if result and taken(result)]
        return RunReport(
            number=number,
            scenario=scenario,
            violation=trial.violation,
            succeeded=bool(result and result.ok),
            paths=paths,
            calls_compared=calls_compared,
        )

    def _with_faults(self, scenario: Scenario, dice: Dice, run: Run, ticks: list[int]) -> Scenario:
        give_up = Blueprint(run.topology, seed=0, job_set=run.job_set).fabric.give_up
        has_relays = run.topology.wiring.has_relays
        xpus = _ranks_and_neighbours(run) if has_relays else range(run.job_set.ranks)
        draws = (RelayFaultDraws if has_relays else FaultDraws)(dice, run.topology, xpus, ticks, give_up)
        file = _source_file_of(run)
        loses_ranks = file is not None and "shrink(" in file.source
        drawn = GrayDraws(dice, run.topology, xpus, ticks, give_up).added_to(
            draws.draw(loses_ranks), checks_results=not run.job_set.runs_user_code
        )
        faults = [*(self.topology.written.get("faults") or ()), *drawn]
        # Each fault can cost an outage of three give_ups, and a slow link forty times the job's time.
        limit = 8 * give_up * (len(faults) + 1) + 500 * ticks[-1]
        if isinstance(program := run.job_set.lone_program, ScriptProgram):
            limit += program.max_restarts * (limit + program.restart_time)
        return {**scenario, "faults": faults, "time_limit": f"{min(limit, MAX_TIME) // NS}ns"}

    def shrunk(self, report: RunReport) -> RunReport:
        assert report.violation
        scenario, violation = shrink(
            report.scenario, report.violation, {*self.settings, *self.job}, self.options, self._started
        )
        return replace(report, scenario=scenario, violation=violation)

    def save(self, report: RunReport, out: Path) -> Path:
        """Writes a drill that fails until the bug is fixed, in a folder with the code that it runs."""
        folder = unused_like(out / f"run{report.number}")
        run = load(report.scenario, self.options).run
        drill = {**report.scenario, "job": dict(report.scenario["job"])}
        if not drill["faults"]:
            # There is then no second run to compare with.
            drill["expect"] = {"invariants": True}
        with whole_folder(folder, last="") as draft:
            if file := _source_file_of(run):
                key = next(each for each in ("program", "script", "algo") if each in drill["job"])
                drill["job"][key] = save_source(file, draft)
            if run.topology.controller or "profile" in drill["set"]:
                # The drill must need none of the user's files.
                drill["topology"] = save_topology(run.topology.recorded(), draft)
                drill["topology"].pop("faults", None)
                drill["set"] = {}
            heading = (
                f"# Run {report.number} of the chaos campaign with seed {self.seed}, shrunk, "
                f"by fabriclab {own_version()}.\n"
            )
            (draft / "drill.yaml").write_text(heading + as_yaml(as_json(drill)), encoding="utf-8")
        return folder / "drill.yaml"


def _ranks_and_neighbours(run: Run) -> list[int]:
    """The xPUs of the domains that have a rank. Those with none of their own may still relay."""
    domain_of = run.topology.wiring.domain_of
    in_use = {domain_of[xpu] for job in run.job_set.jobs for xpu in job.members}
    return [xpu for xpu, domain in enumerate(domain_of) if domain in in_use]


def _source_file_of(run: Run) -> SourceFile | None:
    program = run.job_set.lone_program
    return program.source_file if program else None
