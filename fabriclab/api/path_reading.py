"""`fabriclab.paths`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.cluster.recalling import latest_seen
from fabriclab.api.keywords import ClusterKeywords, path_text, takes
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.api.render.paths import path_lines
from fabriclab.api.render.text import row
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import option
from fabriclab.core.units import format_time
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import PathName
from fabriclab.model.names import Names
from fabriclab.orchestrator.records.folder import read_observation
from fabriclab.orchestrator.results.flow_paths import FlowPath, by_flow, flow_paths
from fabriclab.orchestrator.results.observation import Observation, Plan, Telemetry
from fabriclab.orchestrator.results.path_words import describe_watch
from fabriclab.orchestrator.topology.keys.telemetry import flow_ends

_FLOWS_IN_TEXT = 8


@dataclass(kw_only=True, repr=False)
class PathsResult(CommandResult):
    _main_table = "paths"

    # The patterns of `telemetry.flows`, and `telemetry.record_bytes`.
    watched: list[str]
    record_bytes: int
    # The flow with the slowest frame comes first.
    paths: list[FlowPath]


@takes(ClusterKeywords)
def paths(
    folder: PathName | None = None,
    *,
    flow: str | None = None,
    listener: Listener = PYTHON,
    **where: Unpack[ClusterKeywords],
) -> PathsResult:
    """Gives the paths of the watched flows in a run folder, or else in a cluster's running or latest job."""
    access = ClusterAccess.of(**where, spell=listener.spell)
    if folder is None:
        seen = latest_seen(access)
        observation = seen.observation
        subject = f"job {seen.job}" if seen.result else f"job {seen.job} (still running)"
    else:
        subject = path_text("folder", folder)
        access.refuse_beside(subject)
        observation = read_observation(Path(folder))
    telemetry = _telemetry_of(observation, subject, listener)
    found = flow_paths(observation)
    chosen = found
    if flow is not None:
        with option(listener.spell("flow")):
            chosen = _matching(str(flow), found, observation.plan)

    def lines() -> Iterator[str]:
        yield row("looked at", f"{subject}: {observation.job}, for {format_time(observation.time)}")
        yield row("telemetry", describe_watch(telemetry, found))
        flows = list(by_flow(chosen).values())
        shown = flows if flow else flows[:_FLOWS_IN_TEXT]
        for each in shown:
            yield ""
            yield from path_lines(each)
        if len(shown) < len(flows):
            yield ""
            yield f"These are the {len(shown)} slowest flows; choose others with {listener.spell('flow')}."

    return PathsResult(
        watched=telemetry.flows, record_bytes=telemetry.record_bytes, paths=chosen, _lines=lines
    )


def _telemetry_of(observation: Observation, subject: str, listener: Listener) -> Telemetry:
    if not observation.fidelity.has_frames:
        refusal = observation.fidelity.refusal("in-band telemetry", Fidelity.TIMING, listener.spell)
        raise ConfigError(f"{subject}: {refusal}")
    if observation.telemetry is None:
        raise ConfigError(
            f"{subject}: no flow was watched; run it again with the key telemetry.flows, "
            "as in --set 'telemetry.flows=xpu0->*'"
        )
    return observation.telemetry


def _matching(pattern: str, found: list[FlowPath], plan: Plan) -> list[FlowPath]:
    """As in `telemetry.flows`, a NIC or a server stands for its xPUs."""
    ends_of = {name: [name] for name in itertools.chain(plan.xpu_names, plan.switches)}
    ends_of |= {nic: [xpu] for nic, xpu in plan.xpu_of.items()} | plan.servers
    names = list(ends_of)
    index = Names(names)

    def ends(side: str) -> set[str]:
        return {end for number in index.find(side) for end in ends_of[names[number]]}

    directions = [(ends(source), ends(destination)) for source, destination in flow_ends(pattern)]
    chosen = [
        path
        for path in found
        if any(path.source in sources and path.destination in sinks for sources, sinks in directions)
    ]
    if not chosen:
        remedy = suggest(pattern, by_flow(found)) if found else "no frame of any arrived"
        raise ConfigError(f"'{pattern}' matches no watched flow that had frames; {remedy}")
    return chosen
