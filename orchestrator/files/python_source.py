"""A user's Python file and those that it imports, read but not run."""

from __future__ import annotations

import ast
import importlib.util
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import is_msccl_file
from fabriclab.orchestrator.files.python_imports import imports_of_source
from fabriclab.orchestrator.files.text import read_bytes

_MAX_PROGRAM_BYTES = 16 * 2**20


def read_python(path: Path) -> tuple[str, ast.Module, tuple[str, ...]]:
    """The file's text, its syntax tree, and the names that it uses at its top level."""
    try:
        source = importlib.util.decode_source(read_bytes(path, _MAX_PROGRAM_BYTES))
        tree = ast.parse(source, path)
        names = compile(tree, path, "exec", dont_inherit=True).co_names
    except ConfigError:
        raise
    except SyntaxError as error:
        raise ConfigError(f"{path}:{error.lineno or 1}: is not valid Python: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ConfigError(f"{path}:1: is not Python source in UTF-8: {error}") from None
    return source, tree, names


def helpers_of(file: SourceFile) -> dict[str, bytes]:
    """The files beside this one that it imports, directly or not, by their paths from its folder."""
    if is_msccl_file(file.path):
        return {}
    folder = Path(file.path).parent
    helpers = dict[str, bytes]()
    pending: list[str | bytes] = [file.source]
    while pending:
        tops = {name.partition(".")[0] for name in imports_of_source(pending.pop(), None)}
        # Our own package is the installed one, even for a program that lies in a checkout.
        for name in sorted(tops - {"fabriclab", ""}):
            for path in _files_of(folder, name):
                relative = str(path.relative_to(folder))
                if relative not in helpers:
                    helpers[relative] = read_bytes(path, _MAX_PROGRAM_BYTES)
                    pending.append(helpers[relative])
    return helpers


def _files_of(folder: Path, name: str) -> list[Path]:
    """As in Python, a package wins over a module of its name, and that over a plain folder."""
    module = folder / f"{name}.py"
    if module.is_file() and not (folder / name / "__init__.py").is_file():
        return [module]
    return sorted((folder / name).glob("**/*.py"))
