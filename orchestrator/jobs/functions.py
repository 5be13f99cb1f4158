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

from fabriclab.nodes.program.functions import AttributePath, Uncopied
from fabriclab.nodes.program.own_modules import is_own, place_of
from fabriclab.nodes.program.sources import ModuleSource, compiled
from fabriclab.orchestrator.files.python_imports import imports_of_code, sources_of
from fabriclab.orchestrator.jobs.module_changes import ModuleChanges

_CACHED_FUNCTION = type(functools.cache(len))


def pack_function(main: Callable[..., Any], defining_module: types.ModuleType | None) -> bytes:
    """Pickling shows which modules are needed, and their changed values can need further ones."""
    sources: dict[str, ModuleSource] = {}
    while True:
        # Of the function's own module, only the globals that it uses are sent. But if another module imports
        # that one, it must be sent whole, and the function is then found in it by name.
        is_sent_whole = defining_module is not None and defining_module.__name__ in sources
        partial_module = None if is_sent_whole else defining_module
        changes = ModuleChanges(sources)
        with _by_value(partial_module):
            values = {path: _copyable(path, changes, partial_module) for path in changes.changed}
            stream = io.BytesIO()
            pickler = _Pickler(stream, changes, partial_module)
            pickler.dump((main, values))
        needed = sources_of([*sources, *pickler.modules])
        if needed.keys() <= sources.keys():
            break
        sources = needed
    stand_in = None
    if partial_module and _has_stand_in(partial_module):
        package = partial_module.__name__.rpartition(".")[0]
        # To find a module by name, pickle imports the packages above it.
        sources = sources_of([package]) | sources
        stand_in = partial_module.__name__, place_of(partial_module), partial_module.__package__
    plain_sources = {name: tuple(source) for name, source in sources.items()}
    return pickle.dumps((plain_sources, stand_in)) + stream.getvalue()


def _has_stand_in(module: types.ModuleType) -> bool:
    """Whether each rank gets an empty module in its place. A library's stays the one that ranks share."""
    return module.__name__ == "__main__" or is_own(module.__name__, place_of(module))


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


def _copyable(path: AttributePath, changes: ModuleChanges, partial_module: types.ModuleType | None) -> object:
    """A module may hold a connection that the program never touches, so only its use fails."""
    try:
        _Pickler(io.BytesIO(), changes, partial_module).dump(changes.changed[path])
    except Exception as error:
        return Uncopied(
            f"{'.'.join(path)}: was changed after its import, to something that cannot be copied "
            f"to the ranks ({error}); make that change inside the function"
        )
    return changes.changed[path]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, stream: io.BytesIO, changes: ModuleChanges, partial_module: types.ModuleType | None
    ) -> None:
        super().__init__(stream)
        # The names of all modules that a rank may import because of this pickle, libraries too.
        self.modules: dict[str, None] = {}
        self._partial_module = partial_module.__name__ if partial_module else None
        # The values that a rank already has, by id. They are pickled as the path that leads to them.
        self._paths = dict(changes.unchanged)
        self._changed = set(map(id, changes.changed.values()))
        modules_with_own_globals = list(changes.modules)
        if partial_module and _has_stand_in(partial_module):
            modules_with_own_globals.append(partial_module)
        # A function that goes by value must have its module's dict as its globals, and not a copy of it.
        for module in modules_with_own_globals:
            self.globals_ref[id(vars(module))] = vars(module)
            self._paths[id(vars(module))] = module.__name__, "__dict__"

    def persistent_id(self, value: object) -> AttributePath | None:
        return self._paths.get(id(value))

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
        is_changed = id(function) in self._changed and id(function.__globals__) in self._paths
        if reduced is NotImplemented and not is_changed:
            self.modules[function.__module__] = None
            return reduced
        if module != self._partial_module:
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
        if wrapper.__module__ not in (self._partial_module, "__main__") and id(wrapper) not in self._changed:
            self.modules[wrapper.__module__] = None
            return NotImplemented
        if isinstance(wrapper, typing.NewType):
            return typing.NewType, (wrapper.__name__, wrapper.__supertype__)
        return functools.lru_cache(**wrapper.cache_parameters()), (wrapper.__wrapped__,)


def _with_asserts(function: types.FunctionType) -> types.FunctionType:
    """Under `python -O`, a copy of the function that has its asserts back."""
    code = recompiled(function) if sys.flags.optimize else None
    if code is None:
        return function
    restored = types.FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__"):
        setattr(restored, name, getattr(function, name))
    return restored


def recompiled(function: types.FunctionType) -> types.CodeType | None:
    """The function's code as it would be without `python -O`, or None if the source cannot tell."""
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
    if len(found) > 1:
        return code
    return found[0] if found else None


def _heading(code: types.CodeType) -> tuple[object, ...]:
    return code.co_qualname, code.co_firstlineno, code.co_freevars
