"""The keywords that several functions share, and the check that a call has no others.

Each means what the flag of the same name does. A job's own are declared in `model.job_options`.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypedDict, TypeVar

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.model.job_options import PathName

P = ParamSpec("P")
T = TypeVar("T")

# A number, or the text that its flag takes.
Number = int | str
# A dict, or the `KEY=VALUE` of each time that the flag is given.
Assignments = Mapping[str, Any] | str | Sequence[str]
Faults = str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]]

# Where a flag and its usual keyword differ, either is taken.
_KEYWORD_OF_FLAG = {"fault": "faults", "param": "params", "datatype": "dtype"}


class TopologyKeywords(TypedDict, total=False):
    set: Assignments | None
    faults: Faults | None


class SubmitKeywords(TopologyKeywords, total=False):
    """What any job is run with, also on a cluster."""

    seed: Number | None
    time_limit: str | None


class LaunchKeywords(SubmitKeywords, total=False):
    """What a job is run with where the function starts its processes itself."""

    workers: Number | None
    stall_limit: str | None
    verbose: int


class FidelityKeywords(LaunchKeywords, total=False):
    """For the functions that can also run without real bytes."""

    fidelity: str | None


class RecordKeywords(TypedDict, total=False):
    out: PathName | None
    capture: str | Sequence[str] | None


class ClusterKeywords(TypedDict, total=False):
    cluster: PathName | None
    key: PathName | None
    address: str | None


def checked_keywords(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Each under its usual name. None stands for a flag that was left out, and so is dropped."""
    checked: dict[str, Any] = {}
    for written, value in given.items():
        name = _KEYWORD_OF_FLAG.get(written, written)
        if name not in known:
            offered = [each for each in known if each not in ("self", "listener")]
            raise ConfigError(f"{written}: unknown option; {suggest(written, offered)}")
        if value is None:
            continue
        if name in checked:
            raise ConfigError(f"{name}: is given under two names; leave one out")
        checked[name] = value
    return checked


def takes(*shared: type) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Checks a function's keywords against its own parameters and the TypedDicts of its `**options`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function).parameters.values()
        known = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
        known += [name for keywords in shared for name in keywords.__annotations__]
        required = [
            each.name
            for each in parameters
            if each.default is each.empty and each.kind is not each.VAR_KEYWORD
        ]

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            __tracebackhide__ = True
            checked: Any = checked_keywords(keywords, known)
            for name in required[len(arguments) :]:
                if name not in checked:
                    raise ConfigError(f"{name}: is missing; {function.__name__} needs it")
            return function(*arguments, **checked)

        return call

    return decorate


def path_text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ConfigError(f"{name}: expected a name or a path, not {value!r:.60}")
    return str(os.fspath(value))


def optional_path_text(name: str, value: object) -> str | None:
    return None if value is None else path_text(name, value)


def flag_text(value: object) -> str | None:
    """A Python value as it would be typed after its flag, for the parsers that read only that."""
    if value is None:
        return None
    return str(int(value)) if isinstance(value, bool) else str(value)


def as_list(value: Any) -> list[Any]:
    """The values of a flag that may be repeated. One alone need not be in a list."""
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    return list(value)
