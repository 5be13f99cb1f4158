"""Makes a rank's copy of a function from Python. `orchestrator/jobs/functions.py` packs it."""

from __future__ import annotations

import importlib
import io
import pickle
from types import ModuleType
from typing import Any, NoReturn

from fabriclab.core.errors import ConfigError
from fabriclab.nodes.program.sources import Modules, ModuleSource

# A module's name, and the attributes that lead from it to a value.
Place = tuple[str, ...]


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

    def find_class(self, module: str, name: str) -> Any:
        package = importlib.import_module("fabriclab")
        if module.startswith("fabriclab.") and name.partition(".")[0] in package.__all__:
            return super().find_class("fabriclab", name)
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_unless_moved
        return super().find_class(module, name)

    def persistent_load(self, place: Place) -> Any:
        return _value_at(place)


def load_function(pickled: bytes, modules: Modules) -> Any:
    """`modules` must be in place.

    There are two pickles. The first has the modules' sources, and the name, file and package of the
    function's own module if that is not among them. The second has the function and the changed values.
    """
    stream = io.BytesIO(pickled)
    first = _Unpickler(stream).load()
    if callable(first):
        # A run folder of version 0.1.0 holds the function alone.
        return first
    sources, home = first
    modules.sources = {name: ModuleSource(*source) for name, source in sources.items()}
    if home:
        # It stands in for that module, with only the globals that the function uses.
        name, path, package = home
        modules.add(name, path).__package__ = package
    main, changes = _Unpickler(stream).load()
    for place, value in changes.items():
        setattr(_value_at(place[:-1]), place[-1], value)
    return main


def _import_unless_moved(name: str) -> ModuleType:
    """cloudpickle also stores each of our modules whose name a function happens to use as an attribute."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if not name.startswith("fabriclab."):
            raise
        return importlib.import_module("fabriclab")


def _value_at(place: Place) -> Any:
    value = importlib.import_module(place[0])
    for name in place[1:]:
        value = getattr(value, name)
    return value
