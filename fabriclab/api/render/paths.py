"""The paths of watched flows, as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fabriclab.api.render.table import Column, table
from fabriclab.api.render.text import row
from fabriclab.orchestrator.results.flow_paths import FlowPath, flow_paths
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.results.path_words import HOP_HEADINGS, describe_path, describe_watch, hop_rows

_PATHS_IN_A_SUMMARY = 4


def path_lines(paths: Iterable[FlowPath]) -> Iterator[str]:
    for path in paths:
        yield row("path", describe_path(path))
        links, *figures = map(list, zip(HOP_HEADINGS, *hop_rows(path), strict=True))
        for line in table([Column(links, is_text=True)], [Column(cells) for cells in figures]):
            yield row("", line)


def telemetry_lines(observation: Observation) -> Iterator[str]:
    """What a run or a drill says of its watched flows, if it has any."""
    if observation.telemetry is None:
        return
    paths = flow_paths(observation)
    yield row("telemetry", describe_watch(observation.telemetry, paths))
    yield from path_lines(paths[:_PATHS_IN_A_SUMMARY])
    if more := paths[_PATHS_IN_A_SUMMARY:]:
        yield row("", f"and {len(more):,} more, which fabriclab paths shows from the folder of --out")
