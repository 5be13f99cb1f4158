"""A user's congestion controller, checked without running it."""

from __future__ import annotations

import ast
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.python_source import read_python


def read_controller(path: Path) -> str:
    source, tree, _ = read_python(path)
    bases = (ast.unparse(base) for node in tree.body if isinstance(node, ast.ClassDef) for base in node.bases)
    if not any(base.endswith("CongestionController") for base in bases):
        raise ConfigError(
            f"{path}:1: defines no controller; add 'class Mine(fabriclab.CongestionController):'"
        )
    return source
