"""Which modules a user's code imports, found without running it."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import itertools
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from fabriclab.nodes.program.own_modules import is_own, place_of
from fabriclab.nodes.program.sources import ModuleSource, place_in

# In code that mentions one of these, any string may be a module's name, or the start of one.
_IMPORTERS = frozenset(("import_module", "__import__", "find_spec", "spec_from_file_location"))
_MODULE_NAME = re.compile(r"\.*[^\W\d][\w.]{0,100}", re.ASCII)


@functools.lru_cache(maxsize=1024)
def imports_of_source(source: str | bytes, package: str | None) -> list[str]:
    """The absolute names that this source imports. Some name no module, as `a.b` for a function b of a."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += _from_import(node.module or "", node.level, [alias.name for alias in node.names])
    words = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name")}
    if not _IMPORTERS.isdisjoint(words):
        names += _module_names(node.value for node in nodes if isinstance(node, ast.Constant))
    return _absolute(names, package)


def imports_of_code(code: types.CodeType, package: str | None) -> list[str]:
    """The absolute names that a function imports, from its bytecode, since its source may be gone."""
    names = []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            # The two instructions before it load the level of a relative import, and the names after
            # `import`.
            level, members = (each.argval for each in instructions[index - 2 : index])
            names += _from_import(instruction.argval, level, members or ())
    if not _IMPORTERS.isdisjoint(code.co_names):
        names += _module_names(code.co_consts)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += imports_of_code(inner, package)
    return _absolute(names, package)


def _from_import(module: str, level: int, members: Iterable[str]) -> list[str]:
    base = "." * level + module
    return [base, *(f"{base}.{member}" if module else base + member for member in members)]


def _module_names(constants: Iterable[object]) -> list[str]:
    return [each.rstrip(".") for each in constants if isinstance(each, str) and _MODULE_NAME.fullmatch(each)]


def _absolute(names: Iterable[str], package: str | None) -> list[str]:
    absolute = []
    for name in names:
        with contextlib.suppress(ImportError):
            absolute.append(importlib.util.resolve_name(name, package))
    return absolute


def sources_of(names: Iterable[str]) -> dict[str, ModuleSource]:
    """Those of these modules that are the user's own, with all such that they import, directly or not."""
    sources: dict[str, ModuleSource] = {}
    pending = deque(names)
    seen = set()
    while pending:
        for name in _with_packages(pending.popleft()):
            if name in seen:
                continue
            seen.add(name)
            parent = name.rpartition(".")[0]
            if source := _source_of(name, sources.get(parent)):
                sources[name] = source
                package = parent if source.folders is None else name
                pending += imports_of_source(source.text, package)
    return sources


def _with_packages(name: str) -> Iterator[str]:
    """For `a.b.c`, these are `a`, `a.b` and `a.b.c`."""
    return itertools.accumulate(filter(None, name.split(".")), "{}.{}".format)


def _source_of(name: str, package: ModuleSource | None) -> ModuleSource | None:
    place, folders = _locate(name, package)
    if place is None or not is_own(name, place):
        return None
    if folders is not None and place in folders:
        return ModuleSource(None, b"", folders)
    # Any other module, such as a compiled one, is not copied. A rank looks for it on its path.
    if place.endswith(".py") and Path(place).is_file():
        return ModuleSource(place, Path(place).read_bytes(), folders)
    return None


def _locate(name: str, package: ModuleSource | None) -> tuple[str | None, list[str] | None]:
    """A module's file or first folder, and its folders if it is a package. Nothing is imported."""
    if name in sys.modules:
        place = place_of(sys.modules[name])
        folders = vars(sys.modules[name]).get("__path__") if is_own(name, place) else None
        return place, None if folders is None else list(folders)
    if "." not in name:
        spec = importlib.util.find_spec(name)
        if spec is None:
            return None, None
        folders = spec.submodule_search_locations
        return place_in(spec), None if folders is None else list(folders)
    if package is None:
        return None, None
    for folder in package.folders or ():
        path = Path(folder, name.rpartition(".")[2])
        if (path / "__init__.py").is_file():
            return str(path / "__init__.py"), [str(path)]
        if path.with_suffix(".py").is_file():
            return str(path.with_suffix(".py")), None
        if path.is_dir():
            return str(path), [str(path)]
    return None, None
