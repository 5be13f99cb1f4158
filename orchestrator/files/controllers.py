"""Reads a user's congestion controller and checks it without running it, and writes copies of its file."""

from __future__ import annotations

import ast
import difflib
import io
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.model.settings import UserController
from fabriclab.orchestrator.files.python_source import read_python
from fabriclab.orchestrator.files.writing import unused_like
from fabriclab.transport.congestion.controller import CongestionController

_HOOKS = [name for name in vars(CongestionController) if name.startswith("on_")]


def read_controller(path: Path) -> UserController:
    source, tree, _ = read_python(path)
    classes = _controller_classes(tree)
    if not classes:
        raise ConfigError(
            f"{path}:1: defines no controller; add 'class Mine(fabriclab.CongestionController):'"
        )
    used = _names_used(tree)
    for name, node in _members(classes):
        if name in _HOOKS and isinstance(node, ast.AsyncFunctionDef):
            raise ConfigError(f"{path}:{node.lineno}: {name}: is never awaited; write it as 'def {name}'")
        is_called = name in (*_HOOKS, "__init__") or name in used
        if not is_called and (remedy := _remedy_for(name)):
            raise ConfigError(f"{path}:{node.lineno}: {name}: is no hook, so nothing would call it; {remedy}")
    return UserController(str(path), source)


def _controller_classes(tree: ast.Module) -> list[ast.ClassDef]:
    """The classes that derive from CongestionController, and the file's own classes that they mix in."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    names = set[str]()
    for node in classes:
        bases = {ast.unparse(base) for base in node.bases}
        if any(base.endswith("CongestionController") or base in names for base in bases):
            names |= {node.name, *bases}
    return [node for node in classes if node.name in names]


def _members(classes: list[ast.ClassDef]) -> Iterator[tuple[str, ast.stmt]]:
    for node in (statement for each in classes for statement in each.body):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, node
        elif isinstance(node, ast.Assign):
            yield from ((target.id, node) for target in node.targets if isinstance(target, ast.Name))


def _names_used(tree: ast.Module) -> set[object]:
    """Every name that the file reads. A method that the file itself calls is a helper, whatever its name."""
    used = set[object]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            used.add(node.id)
        elif isinstance(node, ast.Constant):
            used.add(node.value)
    return used


def _remedy_for(name: str) -> str | None:
    """The remedy for a name that looks as if it was meant for a hook, or None for any other name."""
    if nearest := difflib.get_close_matches(name.lower(), [*_HOOKS, "__init__"], n=1, cutoff=0.8):
        return f"did you mean '{nearest[0]}'?"
    return f"the hooks are {', '.join(_HOOKS)}" if re.match(r"on[_A-Z]", name) else None


def encoded(controller: UserController) -> bytes:
    """The controller's text, in the encoding that its first lines declare."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(controller.source.encode()).readline)
    return controller.source.encode(encoding)


def write_controller(controller: UserController, folder: Path) -> Path:
    """Copies the text that was read into `folder`, under the file's own name unless another has that."""
    text = encoded(controller)
    path = folder / Path(controller.path).name
    if not (path.is_file() and path.read_bytes() == text):
        path = unused_like(path, keep_suffix=True)
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return path
