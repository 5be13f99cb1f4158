"""A user's program, checked and made ready to travel to the ranks."""

from __future__ import annotations

import ast
import inspect
import io
import marshal
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from fabriclab.core.errors import ConfigError
from fabriclab.nodes.jobs.spec import FileProgram, FunctionProgram
from fabriclab.orchestrator.files.python_source import read_python


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle drops the file's name, which tracebacks and debuggers need.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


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
    given, taken = heading.count(",") + 1, len(function.args.posonlyargs + function.args.args)
    takes_them = taken - len(function.args.defaults) <= given and (
        given <= taken or bool(function.args.vararg)
    )
    return bool(function.decorator_list) or (isinstance(function, ast.AsyncFunctionDef) and takes_them)


def from_function(main: Callable[..., Any]) -> FunctionProgram:
    name = getattr(main, "__name__", "main")
    inner = getattr(main, "func", main)
    if (
        inspect.isfunction(inner)
        and name != "<lambda>"
        and not inspect.iscoroutinefunction(inspect.unwrap(inner))
    ):
        raise ConfigError(f"{name}: a program is a coroutine function; write it as 'async def {name}(xpu):'")
    # By value, so that each rank has its own globals and no worker has to import a test or a notebook.
    module = sys.modules.get(getattr(inner, "__module__", ""))
    borrow = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    if borrow:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickled = io.BytesIO()
        _Pickler(pickled).dump(main)
        return FunctionProgram(name, pickled.getvalue())
    except Exception as error:
        raise ConfigError(
            f"{name}: every rank gets its own copy of the function, but it uses something that cannot "
            f"be copied ({error}); create that inside the function"
        ) from None
    finally:
        if borrow:
            cloudpickle.unregister_pickle_by_value(module)
