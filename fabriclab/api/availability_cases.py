"""Plans the rows of `fabriclab.availability`, one for each topology and each combination of a sweep."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fabriclab.api.inputs import (
    KeyChange,
    assignments,
    names_of,
    read_changes,
    read_faults,
    read_job_keys,
    read_params,
    read_topology,
)
from fabriclab.api.listener import Listener
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.model.job_options import (
    as_job_options,
    is_algorithm_file,
)
from fabriclab.nodes.llm.model import parse_flag
from fabriclab.orchestrator.experiments.availability.case import Case
from fabriclab.orchestrator.experiments.availability.default_job import (
    DEFAULT_ALGORITHM,
    default_job,
    names_a_job,
    nccl_algorithm_of,
)
from fabriclab.orchestrator.experiments.availability.fault_trace import FaultTrace
from fabriclab.orchestrator.experiments.availability.rates import (
    Rates,
    parse_long_time,
)
from fabriclab.orchestrator.experiments.availability.sources import DrawnOutages, TracedOutages
from fabriclab.orchestrator.experiments.availability.states import StateTimer
from fabriclab.orchestrator.experiments.availability.timeline import Policy
from fabriclab.orchestrator.experiments.compare.sweeps import JOB_KEYS, PARAM
from fabriclab.orchestrator.experiments.compare.trials import label_of
from fabriclab.orchestrator.topology.loading.load import Source, Topology, load_topology

# The first three are assumed. NCCL on InfiniBand gives up after about the fourth.
_USUAL_POLICY = {"checkpoint_every": "30min", "checkpoint_cost": "30s", "restart": "10min", "timeout": "30s"}
_POLICY_OPTIONS = (*_USUAL_POLICY, "cordon")
# The options that a sweep may vary, beside a topology's keys and a job's parameters.
_SWEPT_OPTIONS = (*_POLICY_OPTIONS, *JOB_KEYS, "ranks", "spares", "spare_servers")


def plan_cases(
    sources: Sequence[Source],
    swept: list[dict[str, str]],
    given: Rates | FaultTrace,
    options: Mapping[str, Any],
    listener: Listener,
) -> Iterator[Case]:
    _refuse_overruled(swept[0], options, listener)
    has_many_rows = len(sources) * len(swept) > 1
    for source, name in zip(sources, names_of(sources), strict=True):
        # Rows that differ only in their policy have the same states, which are then timed once.
        timers: dict[tuple[str, ...], StateTimer] = {}
        for sweep in swept:
            alike = tuple(value for key, value in sweep.items() if _as_keyword(key) not in _POLICY_OPTIONS)
            with option(label_of(name, sweep)) if has_many_rows else contextlib.nullcontext():
                own, changes = _with_sweep(options, sweep, listener)
                policy = _read_policy(own, listener)
                if alike not in timers:
                    timers[alike] = _timer_for(_topology_for(source, own, changes, listener), own, listener)
                timer = timers[alike]
                outages = (
                    TracedOutages(timer.topology, given)
                    if isinstance(given, FaultTrace)
                    else DrawnOutages(timer.topology, given, timer.home)
                )
            yield Case(
                topology=name,
                sweep=sweep,
                timer=timer,
                is_default_job=not names_a_job(own),
                policy=policy,
                source=outages,
            )


def _as_keyword(swept_key: str) -> str:
    """A sweep may spell an option as its flag does."""
    return swept_key.replace("-", "_")


def _refuse_overruled(sweep: dict[str, str], options: Mapping[str, Any], listener: Listener) -> None:
    fixed = {*options, *(key.lower() for key, _ in read_changes(options, listener))}
    fixed.update(PARAM + key for key in read_params(options.get("params"), listener))
    for key in sweep:
        if key in fixed or _as_keyword(key) in fixed:
            raise ConfigError(f"{listener.spell('sweep')} {key}: is also given a single value; leave one out")


def _with_sweep(
    options: Mapping[str, Any], sweep: dict[str, str], listener: Listener
) -> tuple[dict[str, Any], list[KeyChange]]:
    """One row's options, and its changes to the topology."""
    own = {**options, "params": read_params(options.get("params"), listener)}
    changes = []
    for key, value in sweep.items():
        if key.startswith(PARAM):
            own["params"] |= read_params(f"{key.removeprefix(PARAM)}={value}", listener)
        elif _as_keyword(key) in _SWEPT_OPTIONS:
            own[_as_keyword(key)] = value
        else:
            changes += assignments(listener.spell("sweep"), [f"{key}={value}"])
    return own, changes


def _topology_for(
    source: Source, options: Mapping[str, Any], changes: list[KeyChange], listener: Listener
) -> Topology:
    """The default job gets its algorithm, unless the user has chosen one or has left it to the library."""
    topology = read_topology(source, options, listener, after=changes)
    has_chosen = options.get("algo") or "algorithm" in topology.keys.nccl.given()
    if names_a_job(options) or has_chosen or nccl_algorithm_of(topology) is None:
        return topology
    algorithm = assignments("the default job's", ["=".join(DEFAULT_ALGORITHM)])
    changes = [*read_changes(options, listener), *changes, *algorithm]
    with listener.long_work("reading the topology"):
        return load_topology(source, changes, read_faults(options, listener))


def _timer_for(topology: Topology, options: Mapping[str, Any], listener: Listener) -> StateTimer:
    keys = read_job_keys(options, listener)
    if "program" in keys or is_algorithm_file(keys.get("algo")):
        raise ConfigError(
            f"{listener.spell('program' if 'program' in keys else 'algo')}: availability times the job at "
            "flow, which cannot run a file of yours; use a built-in collective or workload, flows or a trace"
        )
    job = as_job_options(keys) if names_a_job(keys) else default_job(keys, topology, listener.spell)
    timer = StateTimer(topology, job, listener.spell)
    if not timer.healthy_step:
        raise ConfigError("the job's step takes no time, so it has no speed to lose; give it more ranks")
    for warning in timer.job.warnings():
        listener.on_warning(warning)
    return timer


def _read_policy(options: Mapping[str, Any], listener: Listener) -> Policy:
    times = {}
    for name, usual in _USUAL_POLICY.items():
        written = options.get(name, usual)
        with option(listener.spell(name)):
            times[name] = parse_long_time(written)
            if name == "checkpoint_every" and not times[name]:
                raise ConfigError("the job would do nothing but write checkpoints; use a time above 0")
    with option(listener.spell("cordon")):
        cordon = parse_flag(options.get("cordon", True))
    return Policy(**times, cordon=cordon)
