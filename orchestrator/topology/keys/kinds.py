"""What the kinds of fault and the kinds of shape have in common: how they are found, and their keys.

A kind is a class in a module of its own, inside a package that holds nothing but kinds. Nothing lists those
modules: `find_kinds` imports them all, and refuses a class that is incomplete. The pydantic model of a fault
or a shape is then made from the keys that the kinds declare.
"""

from __future__ import annotations

import abc
import functools
import importlib
import inspect
import math
import pkgutil
import typing
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, create_model

from fabriclab.orchestrator.files.validation import Model

_type_hints = functools.cache(typing.get_type_hints)


class KindKeys(Model):
    # These models are only parts of a merged one, and building a validator for each would slow every start.
    model_config = ConfigDict(defer_build=True)


class Kind(abc.ABC):
    """A subclass must give every `ClassVar` that has no default, and every abstract method."""

    # The word for it in a file.
    key: ClassVar[str]
    # Where it comes in the schema and in messages that list the kinds. By default, last.
    order: ClassVar[float] = math.inf
    # The keys that it must be given, and those that it may be given.
    needs: ClassVar[tuple[str, ...]] = ()
    takes: ClassVar[tuple[str, ...]] = ()
    # What the user wrote. A kind that has keys of its own declares them in a subclass of the shared model,
    # and annotates `entry` with that subclass.
    entry: KindKeys

    @classmethod
    def keys_model(cls) -> type[Model]:
        model: type[Model] = _type_hints(cls)["entry"]
        return model

    @classmethod
    def missing_parts(cls) -> Iterator[str]:
        yield from sorted(cls.__abstractmethods__)
        for name, hint in _type_hints(cls).items():
            if typing.get_origin(hint) is ClassVar and not hasattr(cls, name):
                yield name
        for key in (*cls.needs, *cls.takes):
            if key not in cls.keys_model().model_fields:
                yield f"a declaration of the key '{key}'"


K = TypeVar("K", bound=Kind)


def find_kinds(package: ModuleType, base: type[K]) -> dict[str, type[K]]:
    """The subclasses of `base` that the modules of this package define, by key and in order."""
    kinds: dict[str, type[K]] = {}
    for found in pkgutil.iter_modules(package.__path__):
        module = importlib.import_module(f"{package.__name__}.{found.name}")
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if not issubclass(kind, base) or kind.__module__ != module.__name__:
                continue
            name = f"{module.__name__}.{kind.__name__}"
            if missing := list(kind.missing_parts()):
                raise TypeError(f"{name} lacks {', '.join(missing)}")
            if kind.key in kinds:
                raise TypeError(f"{name} has the key '{kind.key}', as {kinds[kind.key].__name__} does")
            kinds[kind.key] = kind
    return dict(sorted(kinds.items(), key=lambda item: (item[1].order, item[0])))


def merged_keys(kinds: Iterable[type[Kind]], first: Iterable[type[Model]] = ()) -> type[Model]:
    """A model that has the keys of `first`, and then those of each kind in turn."""
    models = dict.fromkeys([*first, *(kind.keys_model() for kind in kinds)])
    _require_distinct_keys(models)
    # A base class must come after its subclasses, and pydantic lists the keys of the last base first.
    leaves = [each for each in models if not any(each in other.__mro__[1:] for other in models)]
    return generated_model(tuple(reversed(leaves)), fields={})


def generated_model(bases: tuple[type[Model], ...], fields: dict[str, Any]) -> type[Model]:
    return create_model("GeneratedKeys", __base__=bases, **fields)


def _require_distinct_keys(models: Iterable[type[Model]]) -> None:
    """Of two declarations of one key, pydantic would keep one in silence."""
    declared_by: dict[str, type] = {}
    for model in models:
        for owner in model.__mro__:
            for key in inspect.get_annotations(owner).keys() & model.model_fields.keys():
                other = declared_by.setdefault(key, owner)
                if other is not owner:
                    raise TypeError(f"{owner.__name__} and {other.__name__} both declare the key '{key}'")
