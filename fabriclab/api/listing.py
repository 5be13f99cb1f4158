"""`fabriclab.bundled`, which is the command `list`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fabriclab.api.keywords import takes
from fabriclab.api.result import CommandResult
from fabriclab.orchestrator.files import catalog


@dataclass(frozen=True)
class BundledFile:
    name: str
    description: str


@dataclass(kw_only=True, repr=False)
class BundledResult(CommandResult):
    _main_table = "topologies"

    topologies: list[BundledFile]
    drills: list[BundledFile]


@takes()
def bundled() -> BundledResult:
    """The topologies and drills that come with fabriclab."""
    topologies = _described(catalog.topologies())
    drills = _described(catalog.drills())
    return BundledResult(topologies=topologies, drills=drills, _lines=partial(_lines, topologies, drills))


def _described(files: Mapping[str, Path]) -> list[BundledFile]:
    return [BundledFile(name, catalog.headline(path)) for name, path in files.items()]


def _lines(topologies: list[BundledFile], drills: list[BundledFile]) -> Iterator[str]:
    width = max(len(file.name) for file in topologies + drills)
    for heading, files in (("topologies", topologies), ("drills", drills)):
        yield f"{heading}:"
        for file in files:
            yield f"  {file.name:{width}}  {file.description}"
