"""Shows what a function of the API does and returns, on stdout and stderr.

Every command imports this, so it imports the machinery only in the methods that are about a run.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import click

from fabriclab.api.listener import Listener
from fabriclab.api.render.text import printable
from fabriclab.cli.shared.long_work import saying_if_long
from fabriclab.cli.shared.streams import stdout_to_stderr
from fabriclab.model.job_options import flags_of

if TYPE_CHECKING:
    from fabriclab.api.result import CommandResult
    from fabriclab.nodes.job import JobSet
    from fabriclab.orchestrator.run.outcome import Outcome
    from fabriclab.orchestrator.run.progress import Observer
    from fabriclab.orchestrator.topology.loading.load import Topology

# The exit statuses beside 0.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

_NCCL_TESTS_FLAGS = {
    "minbytes": "-b",
    "maxbytes": "-e",
    "stepfactor": "-f",
    "stepbytes": "-i",
    "ngpus": "-g",
    "iters": "-n",
    "warmup_iters": "-w",
    "dtype": "-d",
    "op": "-o",
    "root": "-r",
    "check": "-c",
}


def exit_unless(ok: bool) -> None:
    if not ok:
        sys.exit(FAILED)


class Terminal(Listener):
    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self.has_shown_failures = False
        # Whether the result's text has come in parts, and so has been printed already.
        self._has_shown_text = False

    def say(self, text: object) -> None:
        click.echo(printable(str(text)))

    def say_json(self, document: dict[str, Any]) -> None:
        click.echo(json.dumps(document, allow_nan=False))

    def spell(self, keyword: str) -> str:
        # Users of PyTorch know this one by its short flag.
        return "-m" if keyword == "module" else flags_of(keyword)[0]

    def origin_of_fault(self, index: int) -> str:
        return "--fault"

    def on_topology(self, topology: Topology) -> None:
        from fabriclab.orchestrator.topology.analysis.advice import advice_on

        for advice in advice_on(topology):
            self.on_warning(advice)

    def on_warning(self, text: str) -> None:
        self.on_remark(f"warning: {text}")

    def on_remark(self, text: str) -> None:
        click.echo(printable(text), err=True)

    def on_progress(self, text: str) -> None:
        from fabriclab.cli.shared.progress import show_progress

        show_progress(text)

    def on_output(self, lines: Iterable[str]) -> None:
        self._has_shown_text = True
        if not self.as_json:
            for line in lines:
                self.say(line)

    def on_failures(self, outcome: Outcome) -> None:
        from fabriclab.api.render.summary import failure_lines

        for line in failure_lines(outcome):
            self.has_shown_failures = True
            self.on_remark(line)

    def on_printed(self, line: str, stream: str) -> None:
        click.echo(printable(line), err=self.as_json or stream == "stderr")

    def on_result(self, result: CommandResult) -> None:
        if self.as_json:
            self.say_json(result.to_json())
        elif not self._has_shown_text and (text := str(result)):
            click.echo(text)

    def long_work(self, activity: str) -> AbstractContextManager[None]:
        return saying_if_long(activity)

    def running_programs(self) -> AbstractContextManager[None]:
        return stdout_to_stderr()

    def watching(self, job_set: JobSet) -> AbstractContextManager[Observer]:
        from fabriclab.cli.shared.progress import progress_line

        return progress_line(job_set)


class NcclTerminal(Terminal):
    """For `bench` and `calibrate`, whose users know the options by the short flags of nccl-tests."""

    def spell(self, keyword: str) -> str:
        return _NCCL_TESTS_FLAGS.get(keyword) or super().spell(keyword)


class CsvTerminal(Terminal):
    """For `compare --csv`."""

    def on_result(self, result: CommandResult) -> None:
        from fabriclab.api.comparing import CompareResult

        assert isinstance(result, CompareResult)
        click.echo(result.to_csv(), nl=False)
