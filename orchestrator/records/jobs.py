"""A job as the keys of a file, with copies of the files that it needs."""

from __future__ import annotations

import ast
import contextlib
import io
import shutil
import tokenize
from pathlib import Path
from typing import Any

from fabriclab.nodes.jobs.spec import CollectiveProgram, FileProgram, FlowsProgram, FunctionProgram, Job

PICKLE = "program.pickle"


def save_job(job: Job, folder: Path) -> dict[str, Any]:
    """The keys, less the parameters. Paths in them lead from `folder`."""
    program, keys = job.program, dict[str, Any]()
    if isinstance(program, CollectiveProgram):
        keys = {
            key: getattr(program, key)
            for key in ("collective", "size", "dtype", "op", "algo", "iters", "root")
        }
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


def save_source(file: FileProgram, folder: Path) -> str:
    """The text that was run, and the files beside it that it imports."""
    original, home = Path(file.path), folder / "code"
    home.mkdir(exist_ok=True)
    encoding, _ = tokenize.detect_encoding(io.BytesIO(file.source.encode()).readline)
    (home / original.name).write_bytes(file.source.encode(encoding))
    pending = [home / original.name]
    while pending:
        for name in _imports(pending.pop()):
            module, package = original.with_name(f"{name}.py"), original.with_name(name)
            for source in [module] if module.is_file() else sorted(package.glob("**/*.py")):
                copy = home / source.relative_to(original.parent)
                if not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    pending.append(Path(shutil.copyfile(source, copy)))
    return f"{home.name}/{original.name}"


def _imports(path: Path) -> list[str]:
    names = []
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    # Our own package is the installed one, even for a program that lies in a checkout.
    return [top for name in names if (top := name.partition(".")[0]) != "fabriclab"]
