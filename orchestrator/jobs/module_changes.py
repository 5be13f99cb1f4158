"""What a caller has changed in its own modules since it imported them, as a test's patches do.

A rank runs each module's source anew. Without these changes, it would test other code than the caller meant.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import io
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import cloudpickle

from fabriclab.nodes.program.functions import AttributePath
from fabriclab.nodes.program.sources import Modules, ModuleSource

# Equal values of these types are interchangeable, so it does not matter which module they are in.
_ATOMS = type(None), bool, int, float, complex, str, bytes, types.ModuleType


class ModuleChanges:
    """Found by importing the modules afresh, and comparing their values with the caller's."""

    def __init__(self, sources: Mapping[str, ModuleSource]) -> None:
        self.modules = [sys.modules[name] for name in sources if _is_module(sys.modules.get(name))]
        self.changed: dict[AttributePath, object] = {}
        # By id, the path of each value that a rank's import makes anew. Its other names must lead there.
        self.unchanged: dict[int, AttributePath] = {}
        if self.modules:
            self._compare(sources)

    def _compare(self, sources: Mapping[str, ModuleSource]) -> None:
        fresh = _freshly_imported(sources, self.modules)
        for module in self.modules:
            # A module that fails to import has nothing to compare with.
            if (module.__name__,) in fresh:
                self._compare_module(module, fresh)
        self._ignore_what_always_differs(sources, fresh)

    def _compare_module(self, module: types.ModuleType, fresh: dict[AttributePath, object]) -> None:
        for path, value in _values_in(module):
            owner = path[:-1]
            if path in fresh and value is fresh[path]:
                continue
            if path in fresh and _fingerprint(value) == _fingerprint(fresh[path]):
                self._note_unchanged(path, value)
            # A class that is new or changed is sent whole, with its attributes.
            elif owner in fresh and owner not in self.changed:
                self.changed[path] = value

    def _ignore_what_always_differs(
        self, sources: Mapping[str, ModuleSource], fresh: dict[AttributePath, object]
    ) -> None:
        """What differs at every import, such as a client with an id of its own, may well be unchanged.

        So if it cannot be copied, each rank uses the one that its own import makes.
        """
        doubtful = [path for path, value in self.changed.items() if path in fresh and not _can_pickle(value)]
        if not doubtful:
            return
        again = _freshly_imported(sources, self.modules)
        for path in doubtful:
            has_its_type = _fingerprint(type(self.changed[path])) == _fingerprint(type(fresh[path]))
            if has_its_type and _fingerprint(again.get(path)) != _fingerprint(fresh[path]):
                self._note_unchanged(path, self.changed.pop(path))

    def _note_unchanged(self, path: AttributePath, value: object) -> None:
        is_empty_tuple = type(value) is tuple and not value
        is_global = len(path) == 2
        if is_global and not isinstance(value, _ATOMS) and not is_empty_tuple:
            self.unchanged.setdefault(id(value), path)


def _is_module(value: object) -> bool:
    return isinstance(value, types.ModuleType)


def _freshly_imported(
    sources: Mapping[str, ModuleSource], modules: list[types.ModuleType]
) -> dict[AttributePath, object]:
    scratch = Modules()
    scratch.sources = sources
    values: dict[AttributePath, object] = {}
    with scratch.in_place(), contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
        for module in modules:
            # A rank that needs this module will fail in the same way, and show where.
            with contextlib.suppress(Exception, SystemExit):
                values[module.__name__,] = importlib.import_module(module.__name__)
    for imported in filter(_is_module, list(values.values())):
        values |= dict(_values_in(imported))
    scratch.forget()
    return values


def _values_in(module: Any) -> Iterator[tuple[AttributePath, object]]:
    """A module's globals, and the attributes of the classes that it defines."""
    for name, value in _attributes(module):
        # Importing a submodule binds it in its package.
        if _is_module(value) and value.__name__ == f"{module.__name__}.{name}":
            continue
        yield (module.__name__, name), value
        if isinstance(value, type) and value.__module__ == module.__name__:
            yield from (((module.__name__, name, key), member) for key, member in _attributes(value))


def _attributes(owner: object) -> list[tuple[str, Any]]:
    """Those that Python and pytest keep there for themselves are left out."""
    return [(name, value) for name, value in vars(owner).items() if _is_the_users(name, value)]


def _is_the_users(name: str, value: object) -> bool:
    if name.startswith("__"):
        return isinstance(value, types.FunctionType) and not name.startswith("__annotate")
    return name.isidentifier()


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _fingerprint(value: object) -> bytes:
    """A hash that is the same for a value and for its like from another import of the module."""
    digest = hashlib.blake2b()
    try:
        _Fingerprinter(types.SimpleNamespace(write=digest.update), protocol=5).dump(value)
    except Exception:
        return type(value).__qualname__.encode()
    return digest.digest()


class _Fingerprinter(pickle.Pickler):
    """What it writes is only compared. Classes count by their names, and so does what cannot be pickled."""

    def persistent_id(self, value: Any) -> Any:
        # These are made anew, or the pickle would show which equal constants the compiler had merged.
        if type(value) in (str, bytes):
            return ascii(value).encode()
        if type(value) is tuple:
            return list(value)
        if isinstance(value, type):
            return f"class {value.__module__}.{value.__qualname__}".encode()
        if isinstance(value, types.ModuleType | TypeVar):
            return repr(value.__name__).encode()
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            code = value.__qualname__, value.__code__
            state = (code, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value))
            return object, (), state
        if isinstance(value, types.CodeType):
            return object, (value.co_code, value.co_consts, value.co_names)
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            return object, (type(value),)
        # A string means that pickle would look the value up by name, which hides a change to what it wraps.
        if isinstance(reduced, str):
            return object, (reduced, getattr(value, "__wrapped__", None))
        return reduced
