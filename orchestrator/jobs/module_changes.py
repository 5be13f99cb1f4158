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

from fabriclab.nodes.program.functions import Place
from fabriclab.nodes.program.sources import Modules, ModuleSource

# Equal ones are interchangeable, so it does not matter which module they are in.
_ATOMS = type(None), bool, int, float, complex, str, bytes, types.ModuleType


class ModuleChanges:
    def __init__(self, sources: Mapping[str, ModuleSource]) -> None:
        self.modules = [sys.modules[name] for name in sources if _is_module(sys.modules.get(name))]
        self.changed: dict[Place, object] = {}
        # By the id of each value that a rank's import makes anew. Other names for it must lead to that one.
        self.unchanged: dict[int, Place] = {}
        if self.modules:
            self._compare(sources)

    def _compare(self, sources: Mapping[str, ModuleSource]) -> None:
        fresh = _freshly_imported(sources, self.modules)
        differing = {}
        for module in self.modules:
            for place, value in _values_in(module) if (module.__name__,) in fresh else ():
                if place in fresh and value is fresh[place]:
                    continue
                if place in fresh and _fingerprint(value) == _fingerprint(fresh[place]):
                    self._note_unchanged(place, value)
                elif place[:-1] in fresh and place[:-1] not in differing:
                    differing[place] = value
        # What differs at every import, such as a client with an id of its own, may well be unchanged.
        # So if it cannot be copied, a rank's own is used.
        doubtful = [place for place, value in differing.items() if place in fresh and not _can_pickle(value)]
        again = _freshly_imported(sources, self.modules) if doubtful else {}
        for place in doubtful:
            is_alike = _fingerprint(type(differing[place])) == _fingerprint(type(fresh[place]))
            if is_alike and _fingerprint(again.get(place)) != _fingerprint(fresh[place]):
                self._note_unchanged(place, differing.pop(place))
        self.changed = differing

    def _note_unchanged(self, place: Place, value: object) -> None:
        is_empty_tuple = type(value) is tuple and not value
        if len(place) == 2 and not isinstance(value, _ATOMS) and not is_empty_tuple:
            self.unchanged.setdefault(id(value), place)


def _is_module(value: object) -> bool:
    return isinstance(value, types.ModuleType)


def _freshly_imported(
    sources: Mapping[str, ModuleSource], modules: list[types.ModuleType]
) -> dict[Place, object]:
    scratch = Modules()
    scratch.sources = sources
    values: dict[Place, object] = {}
    with scratch.in_place(), contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")):
        for module in modules:
            # A rank that needs this module will fail in the same way, and show where.
            with contextlib.suppress(Exception, SystemExit):
                values[module.__name__,] = importlib.import_module(module.__name__)
    for imported in filter(_is_module, list(values.values())):
        values |= dict(_values_in(imported))
    scratch.forget()
    return values


def _values_in(module: Any) -> Iterator[tuple[Place, object]]:
    """Its globals, and the attributes of the classes that it defines."""
    for name, value in _attributes(module):
        # Importing a submodule binds it in its package.
        if _is_module(value) and value.__name__ == f"{module.__name__}.{name}":
            continue
        yield (module.__name__, name), value
        if isinstance(value, type) and value.__module__ == module.__name__:
            yield from (((module.__name__, name, key), member) for key, member in _attributes(value))


def _attributes(owner: object) -> list[tuple[str, Any]]:
    """Less what Python and pytest keep there for themselves."""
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
    """The same for a value and its twin from another import of the module."""
    digest = hashlib.blake2b()
    try:
        _Fingerprinter(types.SimpleNamespace(write=digest.update), protocol=5).dump(value)
    except Exception:
        return type(value).__qualname__.encode()
    return digest.digest()


class _Fingerprinter(pickle.Pickler):
    """What it writes is only compared. Classes count by their names, and so does what cannot be pickled."""

    def persistent_id(self, value: Any) -> Any:
        # New objects, or the pickle would show which equal constants the compiler had merged.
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
            return (
                object,
                (),
                (code, value.__defaults__, value.__kwdefaults__, value.__closure__, vars(value)),
            )
        if isinstance(value, types.CodeType):
            return object, (value.co_code, value.co_consts, value.co_names)
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        try:
            reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            return object, (type(value),)
        return (
            (object, (reduced, getattr(value, "__wrapped__", None))) if isinstance(reduced, str) else reduced
        )
