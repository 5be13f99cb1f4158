"""What a function tells its caller while it works."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from fabriclab.api.render.text import printable

if TYPE_CHECKING:
    from fabriclab.api.result import CommandResult
    from fabriclab.nodes.job import JobSet
    from fabriclab.orchestrator.run.outcome import Outcome
    from fabriclab.orchestrator.run.progress import Observer
    from fabriclab.orchestrator.topology.loading.load import Topology

_PACKAGE = Path(__file__).parents[1]


class Listener:
    """This one serves a call from Python: it shows no progress, and its warnings are Python's."""

    def spell(self, keyword: str) -> str:
        """How an error names an option."""
        return keyword

    def origin_of_fault(self, index: int) -> str:
        """How an error names one of the faults that were given."""
        return f"faults[{index}]"

    def on_topology(self, topology: Topology) -> None:
        for note in topology.notes:
            self.on_warning(note)

    def on_warning(self, text: str) -> None:
        warnings.warn(text, stacklevel=_depth_of_the_caller())

    def on_remark(self, text: str) -> None:
        """A line for a terminal. A caller from Python finds the same in the result, or in `check`'s."""

    def on_progress(self, text: str) -> None:
        """How far the work has got. An empty text says that it is over."""

    def on_output(self, lines: Iterable[str]) -> None:
        """The next part of the result's text, from a function that has some before it ends."""

    def on_failures(self, outcome: Outcome) -> None:
        """A run has ended. Its ranks' errors, if it has any, are not part of the result's text."""

    def on_printed(self, line: str, stream: str) -> None:
        """A program printed this on a cluster. It goes where it would have gone had the program run here."""
        print(printable(line), file=sys.stderr if stream == "stderr" else sys.stdout)

    def on_result(self, result: CommandResult) -> None:
        """From a function that may never return it: one that can be cut short, or that serves on."""

    def long_work(self, activity: str) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def running_programs(self) -> AbstractContextManager[None]:
        """Surrounds the runs of an experiment, in which a user's code may print."""
        return contextlib.nullcontext()

    def watching(self, job_set: JobSet) -> AbstractContextManager[Observer]:
        return contextlib.nullcontext(lambda *_: None)


PYTHON = Listener()


def _depth_of_the_caller() -> int:
    """The `stacklevel` of the first frame outside fabriclab, so that a warning points at the user's line."""
    depth = 1
    frame = sys._getframe(1)
    while frame.f_back and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
        frame = frame.f_back
        depth += 1
    return depth
