"""Nested settings that remember where each value was written, so that an error can point there."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fabriclab.core.errors import ConfigError

KeyPath = tuple[str | int, ...]

MAX_DEPTH = 20
# Below these keys, names are the user's own, and keep their letter case.
USERS_OWN = ("params", "param")
# As in Compose files, a top-level key with this prefix only holds anchors for the rest of the file.
EXTENSION_PREFIX = "x-"


def split_key(key: str) -> list[str]:
    """The parts of a dotted key, such as `overrides.0.set` or `overrides[0].set`."""
    return key.strip().lower().replace("[", ".").replace("]", "").split(".")


class KeysConflict(ConfigError):
    """Keys of one mapping do not fit together. `Document.at` uses their names to find whose they are."""

    def __init__(self, problem: str, keys: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.keys = keys


@dataclass
class Document:
    data: Any
    # Where each value was written, as 'file:line' or the flag. The empty path is always present, and so is
    # the parent of every path.
    origins: dict[KeyPath, str]
    # The top-level keys under which a YAML anchor is defined.
    anchored_keys: set[str] = field(default_factory=set)
    # For a section of a larger document: its path there, with which errors name its keys.
    prefix: KeyPath = ()
    # The origins of the values that are not the user's, each with words for its source: 'the profile hpn'.
    inherited: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, value: object, origin: str) -> Document:
        """A document of settings that came from Python, with keys in lower case and all of one origin."""

        def plain(item: object, depth: int) -> object:
            if depth > MAX_DEPTH:
                raise ConfigError(f"{origin}: is nested more than {MAX_DEPTH} deep")
            if isinstance(item, Mapping):
                return {
                    str(key).lower(): child if key in USERS_OWN else plain(child, depth + 1)
                    for key, child in item.items()
                }
            if isinstance(item, list | tuple):
                return [plain(child, depth + 1) for child in item]
            return item.item() if isinstance(item, np.generic) else item

        return cls(plain(value, 0), {(): origin})

    def origin(self, path: KeyPath) -> str:
        """Where this value was written, or else the nearest value that holds it."""
        while path not in self.origins:
            path = path[:-1]
        return self.origins[path]

    def part(self, *path: str | int) -> Document:
        """The value at `path`, as a document of its own."""
        value = self.data
        for step in path:
            value = value[step]
        inner = {at[len(path) :]: self.origins[at] for at in self._paths_below(path, value)}
        return Document(copy.deepcopy(value), {(): self.origin(path)} | inner)

    def section(self, *path: str | int) -> Document:
        """Like `part`, but its errors name each key by its whole path."""
        section = self.part(*path)
        section.prefix = (*self.prefix, *path)
        section.inherited = self.inherited
        return section

    def _paths_below(self, path: KeyPath, value: object) -> Iterator[KeyPath]:
        """The paths inside `value` that have an origin. Searching all the origins for them would be slow."""
        if not isinstance(value, dict | list):
            return
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for step, child in children:
            inner = (*path, step)
            if inner in self.origins:
                yield inner
                yield from self._paths_below(inner, child)

    def error(self, path: KeyPath, problem: str, involving: Sequence[KeyPath] = ()) -> ConfigError:
        """`involving` are the other keys that are part of the problem.

        A user cannot mend a bundled file. So if some of the keys are from one, the error points at a key that
        the user gave, and says where the others came from.
        """
        keys = [each for each in dict.fromkeys([path, *involving]) if self._is_one_value(each)]
        inherited = [each for each in keys if self._is_inherited(each)]
        origin = self.origin(path)
        if inherited or origin in self.inherited:
            own = (each for each in (*keys, *self._keys_near(path)) if not self._is_inherited(each))
            if blamed := next(own, None):
                origin = self.origin(blamed)
                # An error about a whole section stays one, unless it says which of its keys are at odds.
                if blamed in keys or path in keys:
                    path = blamed
                problem += "".join(f"; {self._whose(each)}" for each in inherited)
        return ConfigError(": ".join(filter(None, (origin, self._dotted(path), problem))))

    def _dotted(self, path: KeyPath) -> str:
        steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in (*self.prefix, *path))
        return "".join(steps).lstrip(".")

    def _get(self, path: KeyPath) -> object:
        value = self.data
        try:
            for step in path:
                value = value[step]
        except (LookupError, TypeError):
            return None
        return value

    def _is_one_value(self, path: KeyPath) -> bool:
        """Whether the key is there, and is no mapping."""
        return not isinstance(self._get(path), dict | None)

    def _is_inherited(self, path: KeyPath) -> bool:
        return self.origin(path) in self.inherited

    def _keys_near(self, path: KeyPath) -> list[KeyPath]:
        """Those that may have set off an error about this one: its section's, and then `profile`."""
        section = self._get(path[:1])
        near: list[KeyPath] = [(*path[:1], key) for key in section] if isinstance(section, dict) else []
        return [each for each in (*near, ("profile",)) if self._is_one_value(each)]

    def _whose(self, path: KeyPath) -> str:
        return f"{self._dotted(path)} is {self._get(path)!s:.40} in {self.inherited[self.origin(path)]}"

    @contextlib.contextmanager
    def at(self, *path: str | int, defaults: KeyPath | None = None) -> Iterator[None]:
        """Gives an error raised inside the place of this key. `defaults` supplies what this mapping lacks."""
        try:
            yield
        except KeysConflict as error:
            involving = [
                (*(path if defaults is None or self._is_one_value((*path, key)) else defaults), key)
                for key in error.keys
            ]
            raise self.error(path, str(error), involving) from None
        except ConfigError as error:
            raise self.error(path, str(error)) from None

    def assign(self, key: str, value: Document) -> None:
        """Sets a dotted key, such as `links.loss` or `overrides.0.set.rate`. Mappings are merged."""
        holder = self.data
        path: KeyPath = ()
        parts = split_key(key)
        for depth, part in enumerate(parts, 1):
            step: str | int = part
            if isinstance(holder, list) and re.fullmatch(r"\d{1,9}", part) and int(part) < len(holder):
                step = int(part)
            elif not isinstance(holder, dict) or not part:
                parent = ".".join(parts[: depth - 1]) or "the file"
                raise value.error((), f"{parent} has no key '{part}'")
            elif holder.get(part) is None:
                holder[part] = {}
                self.origins[(*path, part)] = value.origin(())
            path = (*path, step)
            self.origins.setdefault(path, self.origin(path))
            if depth < len(parts):
                holder = holder[step]
        self._overlay(holder, path, value, ())

    def overlay(self, other: Document) -> None:
        """Lays another mapping over this one, key by key."""
        self.origins[()] = other.origin(())
        self.anchored_keys |= other.anchored_keys
        for key in other.data:
            self._overlay(self.data, (key,), other, (key,))

    def _overlay(self, holder: Any, path: KeyPath, other: Document, source: KeyPath) -> None:
        """Lays the value at `source` in `other` over the one at `path`, which `holder` holds."""
        new = other.data
        for part in source:
            new = new[part]
        old = holder.get(path[-1]) if isinstance(holder, dict) else holder[path[-1]]
        if isinstance(old, dict) and old and new is None:
            return  # A section whose lines are all commented out changes nothing.
        if isinstance(old, dict) and isinstance(new, dict):
            self.origins[path] = other.origin(source)
            for key in new:
                self._overlay(old, (*path, key), other, (*source, key))
            return
        holder[path[-1]] = new
        for at in list(self._paths_below(path, old)):
            del self.origins[at]
        self.origins[path] = other.origin(source)
        for at in other._paths_below(source, new):
            self.origins[path + at[len(source) :]] = other.origins[at]
