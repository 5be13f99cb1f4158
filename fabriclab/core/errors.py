"""The errors that a run can end with."""

from __future__ import annotations

import difflib
import signal
from collections.abc import Iterable, Sequence
from typing import Any

_CHOICES_SHOWN = 12


class FabricError(Exception):
    """The base of every error that fabriclab raises."""


class ConfigError(FabricError, ValueError):
    """Bad input: a file, a flag or the arguments of a call."""


class DoesNotDivide(ConfigError):
    """A job's work cannot be split over its ranks as asked. A sweep leaves such a row out, and goes on."""


class PeerUnreachable(FabricError):
    """A call depends on ranks that cannot be reached; `ranks` lists them."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class CollectiveMismatch(FabricError):
    """The ranks of a group made different collective calls."""


class AccessError(FabricError):
    """A window refused an access, and nothing was changed."""


class Deadlock(FabricError):
    """A rank waits for something that nothing will ever bring."""


class TimeLimit(FabricError):
    """The job ran out of virtual time, or stopped making progress."""


class CallTimeout(FabricError):
    """A script's call did not end within its group's timeout."""


class WrongResult(FabricError):
    """A built-in job got other bits than it expected."""


class DataRace(FabricError):
    """Nothing orders two accesses to the same bytes. `races` lists them, as the result does."""

    races: Sequence[Any] = ()


class Aborted(FabricError):
    """The rank was stopped because another one failed."""


class ProgramError(FabricError):
    """A program raised an exception of its own. The instance is also of that exception's class."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The advice for a word that is not among `choices`."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    if len(choices) > _CHOICES_SHOWN:
        choices[_CHOICES_SHOWN:] = ["..."]
    return "choose from " + ", ".join(choices)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0-2, 7'."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    words = []
    for run in runs:
        if len(run) > 2:
            words.append(f"{run[0]}-{run[-1]}")
        else:
            words.extend(map(str, run))
    text = ", ".join(words)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def how_it_ended(status: int) -> str:
    """A process's exit status in words. A negative one is a signal, as in `subprocess`."""
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names[status]}" if status in names else f"exited with status {status}"
