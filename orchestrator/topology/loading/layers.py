"""Lays a topology's settings over each other, into one document in which each value knows its origin.

From the bottom up, the layers are: the profile `plain`, the profile that the topology names (which may name
another), the topology's file, a drill's `set`, and a command's `--set`.
The section `scale_up` that comes of all these is then laid over a profile of its own.

These keys name files: `profile`, `scale_up.profile`, `transport.congestion`, `firmware.trusted_keys` and the
`image` of a fault. They are followed here. A path leads from the folder of the layer that gave it, so those
folders are carried along with the keys.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fabriclab.core.errors import suggest
from fabriclab.model.settings import UserController
from fabriclab.orchestrator.files import catalog, kinds
from fabriclab.orchestrator.files.controllers import read_controller
from fabriclab.orchestrator.files.document import Document, KeyPath, split_key
from fabriclab.orchestrator.files.paths import find_file, shown
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.firmware.images import embed_image, embed_trusted_keys
from fabriclab.orchestrator.topology.keys.sections import AUTO_BURST
from fabriclab.orchestrator.topology.shapes.entries import keys_of_shape

_BASE_PROFILE = "plain"
_MAX_PROFILES = 8
_PROFILE: KeyPath = ("profile",)
_SCALE_UP = "scale_up"
_SCALE_UP_PROFILE: KeyPath = (_SCALE_UP, "profile")
_CONTROLLER: KeyPath = ("transport", "congestion")
_TRUSTED_KEYS: KeyPath = ("firmware", "trusted_keys")
_FAULTS: KeyPath = ("faults",)
_FILE_KEYS = (_PROFILE, _SCALE_UP_PROFILE, _CONTROLLER, _TRUSTED_KEYS, _FAULTS)
_OF_A_WHOLE_TOPOLOGY = (
    _SCALE_UP,
    "xpu",
    "library",
    "nccl",
    "telemetry",
    "overrides",
    "devices",
    "compatibility",
    "firmware",
    "faults",
)
_COPIED_TEXT = "congestion_source"
# Giving one of these keys removes its partner from the layers below, where that would overrule it. For
# example, a profile's `delay` must not hide the delay that follows from a file's `length`.
_OUTDATES = {
    "length": "delay",
    "optics": "ber",
    "dimensions": "dims",
    "radix": "spines",
    "buffer": "shared_buffer",
    "shared_buffer": "buffer",
    "congestion": _COPIED_TEXT,
}


class Placed(NamedTuple):
    """Settings from a file. Paths in them lead from `folder`, whereas a flag's lead from the current one."""

    document: Document
    folder: Path
    # The file itself, if it holds nothing else.
    file: Path | None = None


class Recorded(NamedTuple):
    """A topology as fabriclab wrote it down, with every figure. No file that it names is opened."""

    document: Document
    # Stands for the file that `transport.congestion` names. Without it, the topology has a controller with
    # no text, and can be checked but not run.
    controller: UserController | None = None
    # The part of `document` that no profile supplied. It is all that stays if a change names another profile.
    above_profile: Document | None = None


# A dotted key and its new value: a `Placed` from a drill, or a `Document` from a command.
Change = tuple[str, Document | Placed]
# For each of the keys that name a file, the folders in which to look for it, in order.
_SearchPaths = dict[KeyPath, tuple[Path, ...]]


@dataclass
class Layered:
    document: Document
    controller: UserController | None = None
    # What the user should hear about the files that were used.
    notes: list[str] = field(default_factory=list)
    # The origins of the values that were bundled or recorded, and so are not the user's, with words for each.
    inherited: dict[str, str] = field(default_factory=dict)
    # The keys that the topology and its changes have, without those of its profile.
    own: dict[str, Any] = field(default_factory=dict)
    # The keys that the command itself has set.
    commanded: set[KeyPath] = field(default_factory=set)


def layered(top: Placed | Recorded, changes: Iterable[Change]) -> Layered:
    """The document of `top` is changed in place, so it cannot be used again."""
    changes = list(changes)
    names_a_profile = any(map(_names_a_profile, changes))
    if isinstance(top, Recorded) and top.above_profile and names_a_profile:
        top = Recorded(top.above_profile, top.controller)
    layers = Layered(top.document, own=top.document.data)
    _note_if_inherited(top, layers)
    had_scale_up = _SCALE_UP in top.document.data
    folders = _apply_changes(changes, layers, own_folders=_folders_of(top))
    file = top.file if isinstance(top, Placed) else None
    layers.document, folders = _over_its_profile(top.document, file, folders, layers, depth=0)
    _lay_scale_up_over_its_profile(layers, folders[_SCALE_UP_PROFILE], was_in_the_file=had_scale_up)
    _find_controller(layers, folders[_CONTROLLER], top.controller if isinstance(top, Recorded) else None)
    layers.document.inherited = layers.inherited
    embed_trusted_keys(layers.document, folders[_TRUSTED_KEYS])
    faults = layers.document.data.get("faults")
    for index, fault in enumerate(faults if isinstance(faults, list) else ()):
        embed_image(fault, layers.document, (*_FAULTS, index), folders[_FAULTS])
    return layers


def _names_a_profile(change: Change) -> bool:
    """It may do so inside a mapping, as `scale_up={profile: ualink}` does."""
    key, value = change
    document = value.document if isinstance(value, Placed) else value
    return not _leaves(document.data, _path_of(key)).keys().isdisjoint([_PROFILE, _SCALE_UP_PROFILE])


def _apply_changes(changes: list[Change], layers: Layered, own_folders: tuple[Path, ...]) -> _SearchPaths:
    document = layers.document
    folders = dict.fromkeys(_FILE_KEYS, own_folders)
    of_a_drill = [(key, value) for key, value in changes if isinstance(value, Placed)]
    of_the_command = [(key, Placed(value, Path())) for key, value in changes if isinstance(value, Document)]
    for group in (of_a_drill, of_the_command):
        # Values of one group do not outdate each other, whatever their order.
        for key, value in group:
            _drop_outdated(document.data, _leaves(value.document.data, _path_of(key)))
        for key, value in group:
            if _path_of(key) == (_SCALE_UP,) and value.document.data is None:
                raise value.document.error((), "null changes nothing; write false to take that network away")
            _note_if_inherited(value, layers)
            document.assign(key, value.document)
            for path in folders.keys() & _leaves(value.document.data, _path_of(key)).keys():
                folders[path] = (value.folder, *own_folders, Path())
    for key, value in of_the_command:
        layers.commanded.update(_leaves(value.document.data, _path_of(key)))
    return folders


def _folders_of(source: Placed | Recorded) -> tuple[Path, ...]:
    """Where the files that this layer names are looked for, in order."""
    return () if isinstance(source, Recorded) else (source.folder, Path())


def _note_if_inherited(source: Placed | Recorded, layers: Layered) -> None:
    origins = source.document.origins.values()
    if isinstance(source, Recorded):
        layers.inherited.update(dict.fromkeys(origins, "the recorded topology"))
    elif catalog.is_bundled(source.folder):
        kind = "profile" if source.file in catalog.profiles().values() else "topology"
        words = f"the {kind} {source.file.stem}" if source.file else "the bundled drill"
        layers.inherited.update(dict.fromkeys(origins, words))


def _over_its_profile(
    written: Document,
    file: Path | None,
    folders: _SearchPaths,
    layers: Layered,
    depth: int,
) -> tuple[Document, _SearchPaths]:
    """Lays `written` over its profile. Also gives the folders of the layer that set each file's key."""
    if depth > _MAX_PROFILES:
        raise written.error(_PROFILE, "profiles name each other in a circle; leave one out")
    path = _find_profile(written, file, folders[_PROFILE], layers)
    below = copy.deepcopy(_bundled_profile(path)) if catalog.is_bundled(path.parent) else read_yaml(path)
    _note_if_inherited(Placed(below, path.parent, path), layers)
    below.prefix = written.prefix
    folders_below = dict.fromkeys(_FILE_KEYS, _folders_of(Placed(below, path.parent)))
    if path != catalog.profiles()[_BASE_PROFILE]:
        below, folders_below = _over_its_profile(below, path, folders_below, layers, depth + 1)
    # All figures end up in this document, so a record of it needs no user's profile.
    written.data["profile"] = path.stem if catalog.is_bundled(path.parent) else below.data["profile"]
    given = _leaves(written.data, ())
    _drop_outdated(below.data, given)
    below.overlay(written)
    return below, {key: folders[key] if key in given else folders_below[key] for key in _FILE_KEYS}


def _lay_scale_up_over_its_profile(
    layers: Layered, folders: tuple[Path, ...], *, was_in_the_file: bool
) -> None:
    document = layers.document
    given = document.data.get(_SCALE_UP)
    if given is None or given is False:
        document.data.pop(_SCALE_UP, None)
        return
    if not isinstance(given, dict):
        name = given if isinstance(given, str) and given.strip() in catalog.profiles() else "nvlink"
        raise document.error((_SCALE_UP,), f"expected keys and values, such as {{profile: {name}}}, or false")
    is_commanded = all(path in layers.commanded for path in _leaves(given, (_SCALE_UP,)))
    if is_commanded and not was_in_the_file and "profile" not in given:
        problem = "the topology has no such network; add one with --set scale_up.profile=nvlink"
        raise document.error((_SCALE_UP,), problem)

    section = document.section(_SCALE_UP)
    # The profile's shape is that of a whole fabric, so a shape for the domains is not laid over it.
    shape = section.part("shape") if "shape" in section.data else None
    section.data.pop("shape", None)
    written = section
    section, _ = _over_its_profile(section, None, dict.fromkeys(_FILE_KEYS, folders), layers, depth=0)
    for key in _OF_A_WHOLE_TOPOLOGY:
        if key not in given and section.data.pop(key, None):
            problem = f"has {key} ({section.origin((key,))}), which only a whole topology can have"
            raise written.error(_PROFILE, f"{problem}; move that to the top level of this topology")
    if "version" not in given:
        del section.data["version"]
    of_the_profile = section.data.pop("shape")
    if shape:
        section.assign("shape", shape)
    elif _tidy(_at(of_the_profile, ()).get("kind")) == "single-tier":
        for key in ("planes", "parallel"):
            if key in of_the_profile and key not in section.data:
                section.assign(key, Document(of_the_profile[key], {(): section.origin(("shape", key))}))
    # One key turns bursts on everywhere. A number of frames suits one network only, and is not passed on.
    is_auto = _tidy(_at(document.data, ("transport",)).get("burst")) == AUTO_BURST
    if is_auto and "burst" not in _at(section.data, ("transport",)):
        section.assign("transport.burst", document.part("transport", "burst"))
    # The layers' own keys share the old mapping, and must not gain the profile's.
    document.data[_SCALE_UP] = {}
    document.assign(_SCALE_UP, section)

    if "scale_up" in _at(document.data, ("shape",)):
        if document.origin(("shape", "scale_up")) not in layers.inherited:
            problem = "is for a host's cables in a fabric of one network; move its keys to scale_up.links"
            raise document.error(("shape", "scale_up"), problem)
        del document.data["shape"]["scale_up"]


@functools.cache
def _bundled_profile(path: Path) -> Document:
    """Cached, since parsing is most of the cost of a small topology, and a cluster loads one for each job."""
    return read_yaml(path)


def _find_profile(written: Document, file: Path | None, folders: tuple[Path, ...], layers: Layered) -> Path:
    bundled = catalog.profiles()
    if not written.data.get("profile"):
        return bundled[_BASE_PROFILE]
    name = str(written.data["profile"]).strip()

    def is_another_topology(path: Path) -> bool:
        # `fabriclab show upn512 > upn512` makes a file whose profile has the file's own name.
        return kinds.is_topology(path) and not (file and path.samefile(file))

    path = catalog.look_up(name, bundled, folders, is_another_topology)
    if path is None and not folders:
        raise written.error(_PROFILE, f"only a bundled profile can be named here; {suggest(name, bundled)}")
    if path is None:
        raise written.error(_PROFILE, f"'{name}' is not a profile or a file; {suggest(name, bundled)}")
    if name.lower() not in bundled:
        layers.notes += _found_elsewhere(written, _PROFILE, name, path, folders)
    elif path != bundled[name.lower()]:
        layers.notes.append(str(written.error(_PROFILE, f"using {shown(path)}, and not the bundled {name}")))
    return path


def _found_elsewhere(
    document: Document, key: KeyPath, name: str, path: Path, folders: tuple[Path, ...]
) -> Iterator[str]:
    """Yields a warning if the file is not beside the one that names it, and was found in another folder."""
    if not find_file(name, folders[:1]):
        yield str(document.error(key, f"there is no {shown(folders[0] / name)}, so {shown(path)} is used"))


def _find_controller(layers: Layered, folders: tuple[Path, ...], recorded: UserController | None) -> None:
    """Reads a user's controller into `layers`. A recorded topology has no folders, and brings its own."""
    document = layers.document
    transport = _at(document.data, _CONTROLLER[:1])
    copied = transport.pop(_COPIED_TEXT, None)
    name = str(transport.get("congestion")).strip()
    if not name.endswith(".py"):
        if copied is not None:
            problem = "is never run, and no controller's file is named; remove it"
            layers.notes.append(str(document.error(("transport", _COPIED_TEXT), problem)))
        return
    if not folders:
        layers.controller = recorded or UserController(name, "")
        return
    path = find_file(name, folders)
    if path is None and copied is not None:
        raise document.error(
            _CONTROLLER,
            f"there is no file {shown(folders[0] / name)}, and the text in {_COPIED_TEXT} is never run; "
            "make the file from it with 'fabriclab show THIS.yaml --controller', and read it first",
        )
    with document.at(*_CONTROLLER):
        layers.controller = read_controller(path or folders[0] / name)
    transport["congestion"] = layers.controller.path
    if path:
        layers.notes += _found_elsewhere(document, _CONTROLLER, name, path, folders)
    if copied not in (None, layers.controller.source):
        problem = f"is never run, and differs from {layers.controller.path}, which is; remove it"
        layers.notes.append(str(document.error(("transport", _COPIED_TEXT), problem)))


def copied_controller(topology: object) -> UserController | None:
    """The controller whose text fabriclab 0.1.0 copied into the keys of this topology, if it did."""
    transport = _at(topology, _CONTROLLER[:1])
    name = str(transport.get("congestion")).strip()
    text = transport.get(_COPIED_TEXT)
    return UserController(name, text) if name.endswith(".py") and isinstance(text, str) else None


def _path_of(key: str) -> KeyPath:
    return tuple(int(part) if part.isdecimal() and len(part) < 10 else part for part in split_key(key))


def _leaves(value: object, path: KeyPath) -> dict[KeyPath, object]:
    """Each value that is no mapping, by its path. A list counts as one, since it replaces another whole."""
    if not isinstance(value, dict):
        return {path: value}
    return {at: leaf for key, inner in value.items() for at, leaf in _leaves(inner, (*path, key)).items()}


def _at(data: Any, path: KeyPath) -> dict[str, Any]:
    """The mapping at that path, or else an empty one."""
    try:
        for step in path:
            data = data[step]
    except (LookupError, TypeError):
        return {}
    return data if isinstance(data, dict) else {}


def _drop_outdated(lower: dict[str, Any], upper: dict[KeyPath, object]) -> None:
    """Removes from a lower layer the keys that those of an upper layer make obsolete."""
    for path in upper:
        if path and (older := _OUTDATES.get(str(path[-1]))):
            _at(lower, path[:-1]).pop(older, None)
    # A change of the kind of shape keeps only the keys that the new kind takes.
    for at in (("shape",), (_SCALE_UP, "shape")):
        shape = _at(lower, at)
        kind = upper.get((*at, "kind"))
        if kind and _tidy(kind) != _tidy(shape.get("kind", kind)):
            for key in set(shape) - set(keys_of_shape(_tidy(kind))):
                del shape[key]
    # A shape for the domains takes the place of their one tier of switches.
    if (_SCALE_UP, "shape", "kind") in upper:
        for key in ("planes", "parallel"):
            _at(lower, (_SCALE_UP,)).pop(key, None)


def _tidy(kind: object) -> str:
    return str(kind).strip().lower().replace("_", "-")
