"""A user's Python file and those that it imports, read but not run."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.nodes.jobs.spec import FileProgram
from fabriclab.orchestrator.files.text import read_bytes

_MAX_PROGRAM_BYTES = 16 * 2**20


def read_python(path: Path) -> tuple[str, ast.Module, tuple[str, ...]]:
    """Its text, its tree, and the names that it uses at the top."""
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


def helpers_of(file: FileProgram) -> dict[str, bytes]:
    """The files beside it that it imports, directly or not, by their paths from its folder."""
    folder, helpers = Path(file.path).parent, dict[str, bytes]()
    pending: list[str | bytes] = [file.source]
    while pending:
        for name in _imports(pending.pop()):
            module = folder / f"{name}.py"
            for path in [module] if module.is_file() else sorted((folder / name).glob("**/*.py")):
                if (relative := str(path.relative_to(folder))) not in helpers:
                    helpers[relative] = read_bytes(path, _MAX_PROGRAM_BYTES)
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
