"""A job as the keys of a file, with copies of the files that it needs."""

from __future__ import annotations

import ast
import contextlib
import io
import tokenize
from pathlib import Path
from typing import Any

from fabriclab.core import values
from fabriclab.core.dtypes import item_size
from fabriclab.nodes.jobs.spec import (
    CollectiveProgram,
    FileProgram,
    FlowsProgram,
    FunctionProgram,
    Job,
    Moe,
    Stepped,
    WorkloadProgram,
)
from fabriclab.orchestrator.files.text import read_bytes
from fabriclab.runtime.imports import write_helpers

PICKLE = "program.pickle"
_MAX_HELPER_BYTES = 16 * 2**20


def save_job(job: Job, folder: Path) -> dict[str, Any]:
    """The keys, less the parameters. Paths in them lead from `folder`."""
    program, keys = job.program, dict[str, Any]()
    if isinstance(program, Stepped):
        keys = options_of(job)
    elif isinstance(program, FlowsProgram):
        rows = (f"{flow.src},{flow.dst},{flow.size},{flow.start}ps\n" for flow in program.flows)
        (folder / "flows.csv").write_text("src,dst,size,start\n" + "".join(rows))
        keys["flows"] = "flows.csv"
    elif isinstance(program, FunctionProgram):
        (folder / PICKLE).write_bytes(program.pickled)
        keys["program"] = PICKLE
    if job.file:
        keys["algo" if keys else "program"] = save_source(job.file, folder)
    return keys | {"ranks": job.ranks, "spares": job.spares}


def options_of(job: Job) -> dict[str, Any]:
    """Those that, with its parameters, make this collective or workload again."""
    program = job.program
    if isinstance(program, CollectiveProgram):
        return {
            key: getattr(program, key)
            for key in ("collective", "size", "dtype", "op", "algo", "iters", "root")
        }
    assert isinstance(program, WorkloadProgram)
    work = program.work
    keys = {key: getattr(work, key, None) for key in ("size", "dtype", "root")}
    if isinstance(work, Moe) and "tokens" not in map(str.lower, values.unpack(job.params)):
        keys["size"] = work.tokens * work.hidden * item_size(work.dtype)
    keys = {"workload": program.name, **keys, "algo": program.algo, "iters": program.iters}
    return {key: value for key, value in keys.items() if value is not None}


def save_source(file: FileProgram, folder: Path) -> str:
    """The text that was run, and the files beside it that it imports."""
    name, home = Path(file.path).name, folder / "code"
    encoding, _ = tokenize.detect_encoding(io.BytesIO(file.source.encode()).readline)
    helpers = helpers_of(file) if file.helpers is None else file.helpers
    write_helpers({**helpers, name: file.source.encode(encoding)}, home)
    return f"{home.name}/{name}"


def helpers_of(file: FileProgram) -> dict[str, bytes]:
    folder, helpers = Path(file.path).parent, dict[str, bytes]()
    pending: list[str | bytes] = [file.source]
    while pending:
        for name in _imports(pending.pop()):
            module = folder / f"{name}.py"
            for path in [module] if module.is_file() else sorted((folder / name).glob("**/*.py")):
                if (relative := str(path.relative_to(folder))) not in helpers:
                    helpers[relative] = read_bytes(path, _MAX_HELPER_BYTES)
                    pending.append(helpers[relative])
    return helpers


def _imports(source: str | bytes) -> list[str]:
    names = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    # Our own package is the installed one, even for a program that lies in a checkout.
    return [top for name in names if (top := name.partition(".")[0]) != "fabriclab"]
