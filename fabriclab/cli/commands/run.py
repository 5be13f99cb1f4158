"""What `fabriclab run`, `torchrun` and `submit` print of one job."""

from __future__ import annotations

import contextlib

from fabriclab.api.render.summary import summary_lines
from fabriclab.api.running import PlannedRun
from fabriclab.cli.shared.terminal import Terminal, exit_unless
from fabriclab.orchestrator.records.keeping import execute_and_keep
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome


def run_and_show(planned: PlannedRun, terminal: Terminal) -> None:
    # What a program prints stays on stdout, unless the JSON document has to be alone there.
    redirection = terminal.running_programs() if terminal.as_json else contextlib.nullcontext()
    with redirection, terminal.watching(planned.run.job_set) as observe:
        outcome = execute_and_keep(planned.run, planned.folder, observe)
    show_outcome(outcome, planned.run, terminal)


def show_outcome(outcome: Outcome, run: Run, terminal: Terminal) -> None:
    terminal.on_failures(outcome)
    for warning in outcome.result.warnings:
        terminal.on_warning(warning)
    if terminal.as_json:
        terminal.say_json(outcome.result.to_json())
    else:
        terminal.say("\n".join(summary_lines(outcome, run.topology, run.job_set)))
    exit_unless(outcome.result.ok)
