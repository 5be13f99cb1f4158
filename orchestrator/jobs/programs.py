"""A user's program, checked and made ready to travel to the ranks."""

from __future__ import annotations

import ast
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.model.job import FileProgram, FunctionProgram
from fabriclab.nodes.program.sources import TURN
from fabriclab.orchestrator.files.python_source import read_python
from fabriclab.orchestrator.jobs.functions import pack_function, recompiled


def from_file(path: Path, *headings: str) -> FileProgram:
    """`headings` are the coroutine functions that it must define, such as 'main(xpu)'."""
    if path.suffix != ".py":
        raise ConfigError(f"{path}: expected a .py file that defines 'async def {headings[0]}'")
    source, tree, names = read_python(path)
    for heading in headings:
        if heading.partition("(")[0] not in names:
            raise ConfigError(f"{path}:1: defines no {heading.partition('(')[0]}; add 'async def {heading}:'")
    wanted = {heading.partition("(")[0]: heading for heading in headings}
    if "main" not in wanted:
        wanted["setup"] = "setup(group, max_bytes)"
    for node in tree.body:
        if (
            isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
            and node.name in wanted
            and not _fits(node, wanted[node.name])
        ):
            raise ConfigError(
                f"{path}:{node.lineno}: {node.name}: write it as 'async def {wanted[node.name]}:'"
            )
    return FileProgram(str(path.absolute()), source)


def _fits(function: ast.FunctionDef | ast.AsyncFunctionDef, heading: str) -> bool:
    given = heading.count(",") + 1
    taken = len(function.args.posonlyargs + function.args.args)
    takes_them = taken - len(function.args.defaults) <= given and (
        given <= taken or bool(function.args.vararg)
    )
    return bool(function.decorator_list) or (isinstance(function, ast.AsyncFunctionDef) and takes_them)


def from_function(main: Callable[..., Any]) -> FunctionProgram:
    name = getattr(main, "__name__", "main")
    inner = getattr(main, "func", main)
    if inspect.isfunction(inner):
        _require_a_program(inner, name)
    try:
        with TURN:
            home = sys.modules.get(getattr(inner, "__module__", ""))
            return FunctionProgram(name, pack_function(main, home))
    except Exception as error:
        raise ConfigError(
            f"{name}: every rank gets its own copy of the function, but it uses something that cannot "
            f"be copied ({error}); create that inside the function"
        ) from None


def _require_a_program(function: types.FunctionType, name: str) -> None:
    if name == "<lambda>":
        return
    if not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise ConfigError(f"{name}: a program is a coroutine function; write it as 'async def {name}(xpu):'")
    if sys.flags.optimize and recompiled(function) is None:
        raise ConfigError(
            f"{name}: Python has left out its asserts, and its source is not at hand; "
            "put it in a file, or start Python without -O and PYTHONOPTIMIZE"
        )
