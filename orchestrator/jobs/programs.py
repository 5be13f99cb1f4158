"""A user's program or algorithm, checked and made ready to travel to the ranks."""

from __future__ import annotations

import ast
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.job import SourceFile
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.job_kinds.user_code import FileProgram, FunctionProgram
from fabriclab.nodes.program.sources import TURN
from fabriclab.orchestrator.files.python_source import read_python
from fabriclab.orchestrator.jobs.functions import pack_function, recompiled


def read_program(given: object) -> FileProgram | FunctionProgram:
    """From a function, a function that a run folder kept, or a path."""
    if isinstance(given, FunctionProgram):
        return given
    if callable(given):
        return _from_function(given)
    return FileProgram(_read_source(Path(str(given)), required=["main(xpu)"], optional=[]))


def read_algorithm(path: Path, collectives: Sequence[Collective]) -> SourceFile:
    headings = [collective.heading for collective in collectives]
    return _read_source(path, required=headings, optional=["setup(group, max_bytes)"])


def _read_source(path: Path, *, required: list[str], optional: list[str]) -> SourceFile:
    """The lists hold the headings of coroutine functions, such as 'main(xpu)'."""
    if path.suffix != ".py":
        raise ConfigError(f"{path}: expected a .py file that defines 'async def {required[0]}'")
    source, tree, names = read_python(path)
    for heading in required:
        if _name_in(heading) not in names:
            raise ConfigError(f"{path}:1: defines no {_name_in(heading)}; add 'async def {heading}:'")
    headings = {_name_in(heading): heading for heading in (*required, *optional)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in headings:
            heading = headings[node.name]
            if not _fits(node, heading):
                raise ConfigError(f"{path}:{node.lineno}: {node.name}: write it as 'async def {heading}:'")
    return SourceFile(str(path.absolute()), source)


def _name_in(heading: str) -> str:
    return heading.partition("(")[0]


def _fits(function: ast.FunctionDef | ast.AsyncFunctionDef, heading: str) -> bool:
    # A decorator can make anything of a function.
    if function.decorator_list:
        return True
    given = heading.count(",") + 1
    most = len(function.args.posonlyargs + function.args.args)
    least = most - len(function.args.defaults)
    takes_them = least <= given and (given <= most or function.args.vararg is not None)
    return takes_them and isinstance(function, ast.AsyncFunctionDef)


def _from_function(main: Callable[..., Any]) -> FunctionProgram:
    name = getattr(main, "__name__", "main")
    # A `functools.partial` is judged by the function inside it.
    inner = getattr(main, "func", main)
    if inspect.isfunction(inner):
        _require_a_program(inner, name)
    try:
        with TURN:
            defining_module = sys.modules.get(getattr(inner, "__module__", ""))
            return FunctionProgram(name, pack_function(main, defining_module))
    except Exception as error:
        raise ConfigError(
            f"{name}: every rank gets its own copy of the function, but it uses something that cannot "
            f"be copied ({error}); create that inside the function"
        ) from None


def _require_a_program(function: types.FunctionType, name: str) -> None:
    # A lambda is never a coroutine function, but may return a coroutine.
    if name == "<lambda>":
        return
    if not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise ConfigError(f"{name}: a program is a coroutine function; write it as 'async def {name}(xpu):'")
    if sys.flags.optimize and recompiled(function) is None:
        raise ConfigError(
            f"{name}: Python has left out its asserts, and its source is not at hand; "
            "put it in a file, or start Python without -O and PYTHONOPTIMIZE"
        )
