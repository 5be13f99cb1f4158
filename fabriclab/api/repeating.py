"""The command that repeats a run, from the options that it was started with."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from fabriclab.api.keywords import as_list
from fabriclab.model.job_options import JOB_OPTIONS, flags_of

# The other options decide only where a run goes on, and what is kept of it.
_SHAPE_A_RUN = (*JOB_OPTIONS, "set", "faults", "time_limit")
_NAME_A_SCRIPT = "script", "module", "args"
_LONGEST_VALUE = 80


def repeating_command(topology: object, options: Mapping[str, Any], seed: int) -> str:
    """It is a call in Python where a shell could not give the options, as with a function for the program."""
    given = {key: value for key, value in options.items() if key in _SHAPE_A_RUN and _is_given(value)}
    given["seed"] = seed
    flagged = {key: value for key, value in given.items() if key not in _NAME_A_SCRIPT}
    try:
        flags = [word for key, value in flagged.items() for word in _flags(key, value)]
        command = "run" if len(flagged) == len(given) else "torchrun"
        return shlex.join(["fabriclab", command, _word(topology), *flags, *_script_words(given)])
    except (TypeError, ValueError):
        keywords = [f"{key}={_in_python(value)}" for key, value in given.items()]
        return f"fabriclab.run({', '.join([_in_python(topology), *keywords])})"


def _script_words(given: Mapping[str, Any]) -> list[str]:
    """What follows the flags of `torchrun`."""
    args = given.get("args", ())
    words = shlex.split(args) if isinstance(args, str) else [str(each) for each in args]
    if "module" in given:
        return ["-m", _word(given["module"]), *words]
    return [_word(given["script"]), *words] if "script" in given else []


def _is_given(value: object) -> bool:
    return (
        value is not None
        and value is not False
        and not (isinstance(value, list | tuple | dict) and not value)
    )


def _flags(key: str, value: Any) -> Iterator[str]:
    flag = "--fault" if key == "faults" else flags_of(key)[0]
    if key in JOB_OPTIONS and JOB_OPTIONS[key].is_switch:
        yield flag
        return
    if key in ("set", "params") and isinstance(value, Mapping):
        value = [f"{name}={json.dumps(each, allow_nan=False)}" for name, each in value.items()]
    for each in as_list(value):
        yield flag
        yield _word(each)


def _word(value: object) -> str:
    if not isinstance(value, str | int | os.PathLike):
        raise TypeError("no flag takes it")
    return str(value)


def _in_python(value: object) -> str:
    if callable(value):
        return str(getattr(value, "__name__", "main"))
    text = repr(str(value) if isinstance(value, os.PathLike) else value)
    return text if len(text) <= _LONGEST_VALUE or isinstance(value, str | os.PathLike) else "..."
