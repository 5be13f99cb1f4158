"""Gives each rank its own copy of the user's modules, so that ranks in one process share no state.

Python has one `sys.modules` for a process, and `import`, importlib, pickle and dataclasses all look there.
So ranks take turns with it. While a rank runs, its own modules are in it, and the caller's are out.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import linecache
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fabriclab.model.job import SourceFile
from fabriclab.nodes.program.helper_files import HelperFolder, folder_with
from fabriclab.nodes.program.own_modules import is_own, loaded_own_modules
from fabriclab.nodes.races.rewriting import CheckedCode

# Whoever relies on what is in `sys.modules` holds this lock, so runs on several threads take turns too.
TURN = threading.RLock()


class ModuleSource(NamedTuple):
    """A module that travels with a function."""

    # None for a namespace package.
    path: str | None
    text: bytes
    # None unless it is a package.
    folders: list[str] | None


class Modules:
    """One rank's copies of the user's modules."""

    def __init__(self, file: SourceFile | None = None) -> None:
        """The rank can import the files beside `file`, as a script can."""
        # The modules that came with a function, by name. They are imported in place of any file.
        self.sources: Mapping[str, ModuleSource] = {}
        # In a job that looks for races, this compiles its code.
        self.checked: CheckedCode | None = None
        self._own: dict[str, types.ModuleType] = {}
        # The programs and algorithms that it has loaded, by path.
        self._files: dict[str, types.ModuleType] = {}
        # The names of its own modules, including one that is still being imported.
        self._names: set[str] = set()
        # The caller's own modules, which are looked for again only when `sys.modules` has changed its length.
        self._callers_names: set[str] = set()
        self._callers_count = -1
        # What is out of `sys.modules` during this rank's turn.
        self._hidden: dict[str, types.ModuleType] = {}
        self._helpers: HelperFolder | None = None
        if file and file.helpers is not None:
            self._helpers = folder_with(file.helpers)
        with TURN:
            self._path = list(sys.path)
        if file:
            folder = self._helpers.path if self._helpers else Path(file.path).parent
            self._path.insert(0, str(folder))

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """This rank's turn, in which it also has a `sys.path` of its own."""
        with TURN:
            if _FINDER not in sys.meta_path:
                sys.meta_path.insert(0, _FINDER)
            outer_path = sys.path
            outer_rank = _FINDER.rank
            count = self._swap_in()
            try:
                sys.path = self._path
                _FINDER.rank = self
                yield
            finally:
                _FINDER.rank = outer_rank
                self._path = sys.path
                sys.path = outer_path
                self._swap_out(has_grown=len(sys.modules) != count)

    def _swap_in(self) -> int:
        """Gives the length of `sys.modules` afterwards."""
        modules = sys.modules
        if len(modules) != self._callers_count:
            self._callers_names = loaded_own_modules()
            self._callers_count = len(modules)
        self._hidden = {name: modules[name] for name in self._callers_names | self._names if name in modules}
        for name in self._hidden.keys() - self._own.keys():
            del modules[name]
        modules.update(self._own)
        return len(modules)

    def _swap_out(self, *, has_grown: bool) -> None:
        modules = sys.modules
        if has_grown:
            # A program can also put a module there itself, as after `spec_from_file_location`.
            self._names |= loaded_own_modules(besides=self._names)
        self._own = self.own()
        for name in self._own.keys() - self._hidden.keys():
            del modules[name]
        modules.update(self._hidden)

    def own(self) -> dict[str, types.ModuleType]:
        """This rank's modules by name. It must be the rank's turn."""
        return {name: sys.modules[name] for name in self._names if name in sys.modules}

    def add(self, name: str, path: str | None) -> types.ModuleType:
        """An empty module of this rank's own. It must be the rank's turn."""
        module = types.ModuleType(name)
        module.__file__ = path
        if path and name != "__main__":
            # Tracebacks ask it for the source.
            module.__spec__ = importlib.machinery.ModuleSpec(name, _Loader(name, path), origin=path)
        if name in sys.modules and name not in self._names:
            self._hidden.setdefault(name, sys.modules[name])
        self._names.add(name)
        sys.modules[name] = module
        return module

    def get(self, path: str) -> types.ModuleType | None:
        return self._files.get(path)

    def load(self, file: SourceFile) -> types.ModuleType:
        """Runs a program's or an algorithm's file."""
        # The name is the same on every rank, so an instance of its classes can be pickled and sent.
        module = self.add(f"_fabriclab_program_{len(self._files)}", file.path)
        self._files[file.path] = module
        folder = str(Path(file.path).parent)
        if file.helpers is None and folder not in sys.path:
            sys.path.append(folder)
        # Tracebacks quote the source from this cache on a worker that cannot see the file.
        linecache.cache[file.path] = (len(file.source), None, file.source.splitlines(True), file.path)
        exec(_code_for(self, file.source, file.path), module.__dict__)
        return module

    def forget(self) -> None:
        """Drops what the rank has left in Python's caches, since a cluster's worker goes on to other jobs."""
        for path in self._files:
            linecache.cache.pop(path, None)
        for folder in set(self._path).difference(sys.path):
            sys.path_importer_cache.pop(folder, None)
        self._own = {}
        self._hidden = {}
        self._helpers = None

    def find_spec(self, name: str, path: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
        if name in self.sources:
            self._names.add(name)
            return _spec_for(name, self.sources[name])
        spec = _usual_spec(name, path)
        if spec and is_own(name, place_in(spec)):
            self._names.add(name)
            if spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
                spec.loader = _Loader(name, spec.origin)
        return spec


@functools.lru_cache(maxsize=1024)
def compiled(source: str | bytes, path: str) -> types.CodeType:
    """Keeps the asserts, whatever PYTHONOPTIMIZE says: they are how a program checks its results."""
    return compile(source, path, "exec", dont_inherit=True, optimize=0)


def _code_for(rank: Modules | None, source: str | bytes, path: str) -> types.CodeType:
    checked = rank.checked.of_file(source, path) if rank and rank.checked else None
    return checked or compiled(source, path)


def place_in(spec: importlib.machinery.ModuleSpec) -> str | None:
    """The module's file, or a namespace package's first folder."""
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


def _usual_spec(name: str, path: Sequence[str] | None) -> importlib.machinery.ModuleSpec | None:
    # Only the finders after ours are asked. One before it may be the one that is asking us.
    for finder in sys.meta_path[sys.meta_path.index(_FINDER) + 1 :]:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, None)):
            return spec
    return None


def _spec_for(name: str, source: ModuleSource) -> importlib.machinery.ModuleSpec:
    loader = _Loader(name, source.path, source.text) if source.path else None
    spec = importlib.machinery.ModuleSpec(name, loader, origin=source.path)
    spec.has_location = source.path is not None
    spec.submodule_search_locations = None if source.folders is None else list(source.folders)
    return spec


class _Finder:
    """Stays on `sys.meta_path`, which another thread may be walking. It finds nothing between turns."""

    rank: Modules | None = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        return self.rank.find_spec(name, path) if self.rank else None


_FINDER = _Finder()


class _Loader(importlib.machinery.SourceFileLoader):
    """Passes over cached bytecode, which may lack the asserts."""

    def __init__(self, name: str, path: str, text: bytes | None = None) -> None:
        super().__init__(name, path)
        self._text = text

    def get_data(self, path: str) -> bytes:
        return self._text if self._text is not None and path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> types.CodeType:
        return _code_for(_FINDER.rank, self.get_data(self.path), self.path)
