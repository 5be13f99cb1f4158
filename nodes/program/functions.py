"""Makes a rank's copy of a function from Python. `orchestrator/jobs/functions.py` packs it."""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
from types import CodeType, ModuleType
from typing import Any, NoReturn

from fabriclab.core.errors import ConfigError
from fabriclab.nodes.program.own_modules import is_library_file
from fabriclab.nodes.program.sources import Modules, ModuleSource
from fabriclab.nodes.races.rewriting import CheckedCode

# A module's name, and the attributes that lead from it to a value.
AttributePath = tuple[str, ...]


class Uncopied:
    """Takes the place of a value that could not be copied, and says so to a program that uses it."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return Uncopied, (self._problem,)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(self._problem)

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __setitem__ = _refuse
    __enter__ = __exit__ = _refuse


class _Unpickler(pickle.Unpickler):
    """A stored function names the modules in which fabriclab's classes lay when it was recorded.

    Those may have moved since. This is the one place that allows for that: a public name is looked up in the
    package itself, where it always is.
    """

    def __init__(self, stream: io.BytesIO, checked: CheckedCode | None) -> None:
        super().__init__(stream)
        self._checked = checked

    def find_class(self, module: str, name: str) -> Any:
        if self._checked and (module, name) == ("marshal", "loads"):
            return self._checked_code
        package = importlib.import_module("fabriclab")
        if module.startswith("fabriclab.") and name.partition(".")[0] in package.__all__:
            return super().find_class("fabriclab", name)
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_unless_moved
        return super().find_class(module, name)

    def _checked_code(self, marshalled: bytes) -> CodeType:
        assert self._checked
        code: CodeType = marshal.loads(marshalled)
        return code if is_library_file(code.co_filename) else self._checked.of_function(code)

    def persistent_load(self, path: AttributePath) -> Any:
        return _value_at(path)


def load_function(pickled: bytes, modules: Modules) -> Any:
    """It must be the turn of `modules`.

    There are two pickles. The first has the modules' sources, and the name, file and package of the
    function's own module if that is not among them. The second has the function and the changed values.
    """
    stream = io.BytesIO(pickled)
    first = _Unpickler(stream, modules.checked).load()
    if callable(first):
        # A run folder of version 0.1.0 holds the function alone.
        return first
    sources, defining_module = first
    modules.sources = {name: ModuleSource(*source) for name, source in sources.items()}
    if defining_module:
        # An empty module stands in for it, and gets only the globals that the function uses.
        name, path, package = defining_module
        modules.add(name, path).__package__ = package
    main, changes = _Unpickler(stream, modules.checked).load()
    for changed, value in changes.items():
        setattr(_value_at(changed[:-1]), changed[-1], value)
    return main


def _import_unless_moved(name: str) -> ModuleType:
    """cloudpickle also stores each of our modules whose name a function happens to use as an attribute."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("fabriclab."):
            raise
        return importlib.import_module("fabriclab")


def _value_at(path: AttributePath) -> Any:
    value = importlib.import_module(path[0])
    for name in path[1:]:
        value = getattr(value, name)
    return value
