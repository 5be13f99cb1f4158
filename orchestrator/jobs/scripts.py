"""Jobs that are PyTorch scripts: checking one, and what it needs while it runs."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.core.units import parse_operation_rate
from fabriclab.model.job import FileProgram, Job, ScriptProgram, SharedProgram
from fabriclab.model.job_options import JobOptions, ScriptOptions, options_in
from fabriclab.model.management import RankEnded
from fabriclab.nodes.script.messages import CHECKPOINTS, REPEAT, Repeat
from fabriclab.numerics import values
from fabriclab.orchestrator.files.python_source import read_python

OPTIONS = tuple(options_in(ScriptOptions))
# The kind of failure that `as_second_run` brings about.
STALE_CHECKPOINT = "StaleCheckpoint"
_MAX_RESTARTS = 1000


def read_script(request: JobOptions, ranks: int, algo: str | None, spell: Spelling) -> ScriptProgram:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(
            "PyTorch is not installed; add it with pip install 'fabriclab[torch]', "
            "or take conda-forge's pytorch-cpu, which is far smaller"
        )
    file = None
    module = str(request.get("module") or "")
    if request.get("script") is None:
        with option(spell("module")):
            _require_module(module)
    else:
        file = FileProgram(
            str(Path(str(request.get("script"))).absolute()), read_python(Path(str(request.get("script"))))[0]
        )
    with option(spell("args")):
        arguments = _words(request.get("args"))
    with option(spell("nnodes")):
        nodes = whole_number(1 if request.get("nnodes") is None else request.get("nnodes"), 1, ranks)
        if ranks % nodes:
            raise ConfigError(f"{ranks} ranks do not make {nodes} equal nodes; change one of the two")
    with option(spell("max_restarts")):
        restarts = whole_number(request.get("max_restarts") or 0, 0, _MAX_RESTARTS)
    with option(spell("compute_rate")):
        rate = 0 if request.get("compute_rate") is None else parse_operation_rate(request.get("compute_rate"))
    return ScriptProgram(file, module, arguments, nodes, restarts, rate, algo)


def _require_module(name: str) -> None:
    """Only its top level, since looking further would run the package's code here."""
    top = name.partition(".")[0]
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) or name.endswith(".py"):
        raise ConfigError(f"'{name}' is not a module's name; write it like package.train")
    if not (
        importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    ):
        raise ConfigError(f"there is no module '{top}'; run it from the folder that has it, or install it")


def _words(given: object) -> list[str]:
    try:
        words = shlex.split(given) if isinstance(given, str) else [] if given is None else given
    except ValueError as error:
        raise ConfigError(f"{error}; write the arguments as a list") from None
    if not isinstance(words, list | tuple) or not all(
        isinstance(each, str | int | float | os.PathLike) for each in words
    ):
        raise ConfigError("expected a list of words, such as [--steps, 20]")
    if not all(re.fullmatch(r"[^\0\ud800-\udfff]*", str(each)) for each in words):
        raise ConfigError("an argument is not text in UTF-8; pass it in a file")
    return list(map(str, words))


def options_of(program: ScriptProgram) -> dict[str, Any]:
    """Those that make it again, less its file."""
    rate = program.compute_rate and f"{program.compute_rate}FLOPS"
    keys = {"module": program.module, "args": program.arguments, "nnodes": program.nodes}
    keys |= {"max_restarts": program.max_restarts, "compute_rate": rate, "algo": program.algo}
    return {key: value for key, value in keys.items() if value}


def as_replay(job: Job) -> Job:
    """The same job, whose scripts leave the user's files as they are."""
    return _as_repeat(job, Repeat(first_run_started=None))


def as_second_run(job: Job, first_run_started: int) -> Job:
    """The same job, whose scripts fail with `STALE_CHECKPOINT` if they read what its first run wrote.

    `first_run_started` is from `time.time_ns`.
    """
    return _as_repeat(job, Repeat(first_run_started))


def _as_repeat(job: Job, repeat: Repeat) -> Job:
    environment = {REPEAT: msgspec.json.encode(repeat).decode()}
    return _with_scripts(job, lambda program: replace(program, environment=environment))


@contextlib.contextmanager
def on_this_machine(job: Job, stall_seconds: float) -> Iterator[Job]:
    """The same job, whose scripts have our folder and environment, and files that last for this run."""
    if not job.runs_scripts:
        yield job
        return
    with _folder_for_one_run() as scratch:
        yield _with_scripts(job, lambda program: _placed(program, scratch, stall_seconds))


def _placed(program: ScriptProgram, scratch: Path, stall_seconds: float) -> ScriptProgram:
    home = Path(tempfile.mkdtemp(dir=scratch))
    checkpoints = home / "checkpoints"
    checkpoints.mkdir()
    environment = {
        key: value for key, value in os.environ.items() if not re.search(r"[\ud800-\udfff]", key + value)
    }
    environment[CHECKPOINTS] = str(checkpoints)
    if REPEAT in program.environment:
        repeat = msgspec.json.decode(program.environment[REPEAT], type=Repeat)
        environment[REPEAT] = msgspec.json.encode(
            replace(repeat, started=time.time_ns(), copies=str(scratch))
        ).decode()
    return replace(
        program,
        arguments=[word.replace("{checkpoints}", str(checkpoints)) for word in program.arguments],
        folder=str(Path.cwd()),
        environment=environment,
        store=str(home / "store"),
        stall_seconds=stall_seconds,
    )


@contextlib.contextmanager
def _folder_for_one_run() -> Iterator[Path]:
    """A shell removes it when its stdin closes, so not even SIGKILL leaves checkpoints behind."""
    folder = tempfile.mkdtemp(prefix="fabriclab-")
    # After a kill, a rank may still be writing during the first try.
    remove = 'read _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }'
    with subprocess.Popen(
        ["/bin/sh", "-c", remove, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as remover:
        try:
            yield Path(folder)
        finally:
            # A line, since a fork of this process would keep the pipe open.
            remover.communicate(b"\n")


def _with_scripts(job: Job, change: Callable[[ScriptProgram], ScriptProgram]) -> Job:
    program = job.program
    if isinstance(program, SharedProgram):
        tenants = [replace(each, job=_with_scripts(each.job, change)) for each in program.tenants]
        return replace(job, program=replace(program, tenants=tenants))
    return replace(job, program=change(program)) if isinstance(program, ScriptProgram) else job


def crossed_nothing(job: Job, ends: Sequence[RankEnded]) -> bool:
    """Whether a script's ranks, which ended so, never called each other."""
    if not isinstance(job.program, ScriptProgram) or len(ends) < 2:
        return False
    return not any(end.failure or "alone" not in (values.unpack(end.value) or ()) for end in ends)


def trained_nothing(job: Job, ends: Sequence[RankEnded]) -> bool:
    """Whether a script's ranks, which ended so, made optimisers and never stepped one."""
    is_script = isinstance(job.program, ScriptProgram)
    return is_script and all("untrained" in (values.unpack(end.value) or ()) for end in ends)
