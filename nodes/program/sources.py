"""A user's Python file as a module of one rank's own."""

from __future__ import annotations

import itertools
import linecache
import sys
import types

from fabriclab.nodes.jobs.spec import FileProgram

_copies = itertools.count()


class Modules:
    def __init__(self) -> None:
        self._loaded: dict[str, types.ModuleType] = {}

    def get(self, path: str) -> types.ModuleType | None:
        return self._loaded.get(path)

    def load(self, file: FileProgram) -> types.ModuleType:
        module = self._loaded[file.path] = types.ModuleType(f"_fabriclab_program_{next(_copies)}")
        module.__file__ = file.path
        # dataclasses and pickle look a class's module up by name.
        sys.modules[module.__name__] = module
        # For tracebacks, on a worker that cannot see the file.
        linecache.cache[file.path] = (len(file.source), None, file.source.splitlines(True), file.path)
        exec(compile(file.source, file.path, "exec", dont_inherit=True), module.__dict__)
        return module

    def forget(self) -> None:
        for path, module in self._loaded.items():
            linecache.cache.pop(path, None)
            sys.modules.pop(module.__name__, None)
