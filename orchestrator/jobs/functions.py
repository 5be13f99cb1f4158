"""Packs a function from Python, with the user's modules that it uses, for each rank to copy.

The function and its globals go by value, so that no worker has to import a test or a notebook. Other modules
of the user's go as source, which each rank runs, and with the values that the caller has changed in them.
"""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import pickle
import sys
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from fabriclab.nodes.program.functions import Place, Uncopied
from fabriclab.nodes.program.own_modules import is_own, place_of
from fabriclab.nodes.program.sources import ModuleSource, compiled
from fabriclab.orchestrator.files.python_imports import imports_of_code, sources_of
from fabriclab.orchestrator.jobs.module_changes import ModuleChanges

_CACHED_FUNCTION = type(functools.cache(len))


def pack_function(main: Callable[..., Any], home: types.ModuleType | None) -> bytes:
    """Pickling shows which modules are needed, and their changed values can need further ones."""
    sources: dict[str, ModuleSource] = {}
    while True:
        # A module that a helper imports must be whole, and then the function is found in it by name.
        partial_home = None if home is None or home.__name__ in sources else home
        changes = ModuleChanges(sources)
        with _by_value(partial_home):
            values = {place: _copyable(place, changes, partial_home) for place in changes.changed}
            stream = io.BytesIO()
            pickler = _Pickler(stream, changes, partial_home)
            pickler.dump((main, values))
        needed = sources_of([*sources, *pickler.modules])
        if needed.keys() <= sources.keys():
            break
        sources = needed
    stand_in = None
    if partial_home and _has_stand_in(partial_home):
        package = partial_home.__name__.rpartition(".")[0]
        # To find a module by name, pickle imports the packages above it.
        sources = sources_of([package]) | sources
        stand_in = partial_home.__name__, place_of(partial_home), partial_home.__package__
    plain_sources = {name: tuple(source) for name, source in sources.items()}
    return pickle.dumps((plain_sources, stand_in)) + stream.getvalue()


def _has_stand_in(home: types.ModuleType) -> bool:
    """A library's module stays the one that ranks share."""
    return home.__name__ == "__main__" or is_own(home.__name__, place_of(home))


@contextlib.contextmanager
def _by_value(module: types.ModuleType | None) -> Iterator[None]:
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _copyable(place: Place, changes: ModuleChanges, home: types.ModuleType | None) -> object:
    """A module may hold a connection that the program never touches, so only its use fails."""
    try:
        _Pickler(io.BytesIO(), changes, home).dump(changes.changed[place])
    except Exception as error:
        return Uncopied(
            f"{'.'.join(place)}: was changed after its import, to something that cannot be copied "
            f"to the ranks ({error}); make that change inside the function"
        )
    return changes.changed[place]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, changes: ModuleChanges, home: types.ModuleType | None) -> None:
        super().__init__(stream)
        # The names of all modules that a rank may import because of this pickle, libraries too.
        self.modules: dict[str, None] = {}
        self._home = home.__name__ if home else None
        self._places = dict(changes.unchanged)
        self._changed = set(map(id, changes.changed.values()))
        # A function that goes by value must have its module's dict as its globals, and not a copy of it.
        for module in [*changes.modules, *([home] if home and _has_stand_in(home) else [])]:
            self.globals_ref[id(vars(module))] = vars(module)
            self._places[id(vars(module))] = module.__name__, "__dict__"

    def persistent_id(self, value: object) -> Place | None:
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        # cloudpickle drops the file's name, which tracebacks and debuggers need.
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType):
            self.modules[value.__name__] = None
            return NotImplemented
        if isinstance(value, types.FunctionType):
            return self._reduce_function(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, _CACHED_FUNCTION | typing.NewType):
            return self._reduce_wrapper(value)
        return super().reducer_override(value)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        reduced = super().reducer_override(function)
        module = function.__globals__.get("__name__", "")
        # A rank's import would not give a function that the caller has changed, whatever its name.
        is_changed = id(function) in self._changed and id(function.__globals__) in self._places
        if reduced is NotImplemented and not is_changed:
            self.modules[function.__module__] = None
            return reduced
        if module != self._home:
            self.modules[module] = None
        self.modules |= dict.fromkeys(
            imports_of_code(function.__code__, function.__globals__.get("__package__"))
        )
        return self._dynamic_function_reduce(_with_asserts(function))

    def _reduce_class(self, kind: type) -> Any:
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented:
            self.modules[kind.__module__] = None
            return reduced
        # In one process, cloudpickle gives everyone the original class, by an id that it passes second last.
        # That suits only an exception, which the caller may want to catch.
        make, arguments, *rest = reduced
        if make.__name__.startswith("_make_skeleton") and not issubclass(kind, BaseException):
            arguments = (*arguments[:-2], None, arguments[-1])
        return make, arguments, *rest

    def _reduce_wrapper(self, wrapper: Any) -> Any:
        """pickle knows these only by name, and a rank has no whole copy of the function's own module."""
        if wrapper.__module__ not in (self._home, "__main__") and id(wrapper) not in self._changed:
            self.modules[wrapper.__module__] = None
            return NotImplemented
        if isinstance(wrapper, typing.NewType):
            return typing.NewType, (wrapper.__name__, wrapper.__supertype__)
        return functools.lru_cache(**wrapper.cache_parameters()), (wrapper.__wrapped__,)


def _with_asserts(function: types.FunctionType) -> types.FunctionType:
    code = recompiled(function) if sys.flags.optimize else None
    if code is None:
        return function
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    return twin


def recompiled(function: types.FunctionType) -> types.CodeType | None:
    """Its code as it would be without `python -O`, or None if the source cannot tell."""
    code = function.__code__
    # pytest turns a test's asserts into statements that -O leaves alone.
    if "@pytest_ar" in function.__globals__:
        return code
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        pending = [compiled(source, code.co_filename)]
    except SyntaxError:
        return None
    found = []
    while pending:
        each = pending.pop()
        pending += [inner for inner in each.co_consts if isinstance(inner, types.CodeType)]
        if _heading(each) == _heading(code):
            found.append(each)
    # Only lambdas can share a heading, and they have no asserts.
    return code if len(found) > 1 else next(iter(found), None)


def _heading(code: types.CodeType) -> tuple[object, ...]:
    return code.co_qualname, code.co_firstlineno, code.co_freevars
