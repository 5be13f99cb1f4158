"""Jobs that are PyTorch scripts: checking one, and what it needs while it runs."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import parse_operation_rate
from fabriclab.nodes.jobs.spec import FileProgram, Job, ScriptProgram, SharedProgram
from fabriclab.orchestrator.files.model import whole_number
from fabriclab.orchestrator.files.python_source import read_python
from fabriclab.orchestrator.run.request import JobRequest, Spelling, option

OPTIONS = "args", "nnodes", "max_restarts", "compute_rate"
_MAX_RESTARTS = 1000


def read_script(request: JobRequest, ranks: int, algo: str | None, spell: Spelling) -> ScriptProgram:
    if importlib.util.find_spec("torch") is None:
        raise ConfigError(
            "PyTorch is not installed; add it with pip install 'fabriclab[torch]', "
            "or take conda-forge's pytorch-cpu, which is far smaller"
        )
    file, module = None, str(request.module or "")
    if request.script is None:
        with option(spell("module")):
            _require_module(module)
    else:
        file = FileProgram(
            str(Path(str(request.script)).absolute()), read_python(Path(str(request.script)))[0]
        )
    with option(spell("args")):
        arguments = _words(request.args)
    with option(spell("nnodes")):
        nodes = whole_number(1 if request.nnodes is None else request.nnodes, 1, ranks)
        if ranks % nodes:
            raise ConfigError(f"{ranks} ranks do not make {nodes} equal nodes; change one of the two")
    with option(spell("max_restarts")):
        restarts = whole_number(request.max_restarts or 0, 0, _MAX_RESTARTS)
    with option(spell("compute_rate")):
        rate = 0 if request.compute_rate is None else parse_operation_rate(request.compute_rate)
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


@contextlib.contextmanager
def on_this_machine(job: Job, stall_seconds: float) -> Iterator[Job]:
    """The same job, whose scripts have our folder and environment, and a file for PyTorch's store."""
    if not job.runs_scripts:
        yield job
        return
    # Linux can open a file that has no name, which no kill then leaves behind.
    with tempfile.TemporaryFile() if sys.platform == "linux" else tempfile.NamedTemporaryFile() as file:
        store = file.name if isinstance(file.name, str) else f"/proc/{os.getpid()}/fd/{file.fileno()}"
        environment = {
            key: value for key, value in os.environ.items() if not re.search(r"[\ud800-\udfff]", key + value)
        }
        yield _with(
            job, folder=str(Path.cwd()), environment=environment, store=store, stall_seconds=stall_seconds
        )


def _with(job: Job, **changes: Any) -> Job:
    program = job.program
    if isinstance(program, SharedProgram):
        tenants = [replace(each, job=_with(each.job, **changes)) for each in program.tenants]
        return replace(job, program=replace(program, tenants=tenants))
    return replace(job, program=replace(program, **changes)) if isinstance(program, ScriptProgram) else job
