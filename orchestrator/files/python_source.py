"""A user's Python file, read and compiled but not run."""

from __future__ import annotations

import ast
import importlib.util
from pathlib import Path

from fabriclab.core.errors import ConfigError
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
