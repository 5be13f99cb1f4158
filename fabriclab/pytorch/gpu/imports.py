"""Changes a module as it is imported. Most scripts use few of PyTorch's parts, and each is slow to load."""

from __future__ import annotations

import importlib.machinery
import sys
from collections.abc import Callable
from typing import Any


class _Watcher:
    """A finder on `sys.meta_path`."""

    def __init__(self) -> None:
        self.changes: dict[str, list[Callable[[Any], None]]] = {}
        # The modules that may not be imported, and why.
        self.refusals: dict[str, str] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.changes and name not in self.refusals:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_change(module: Any) -> None:
            if name in self.refusals:
                raise ImportError(self.refusals[name], name=name)
            execute(module)
            for change in self.changes[name]:
                change(module)

        spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def watch_imports() -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def on_import(name: str, change: Callable[[Any], None]) -> None:
    """Calls `change` with the module once that is loaded, which may be now."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        _watcher.changes.setdefault(name, []).append(change)


def refuse_import(name: str, reason: str) -> None:
    _watcher.refusals[name] = reason
