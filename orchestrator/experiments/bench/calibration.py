"""Finds the few figures that make a topology's collectives take as long as a log's.

Running every row for every guess would take hours. So each row is run on three probe fabrics, once: one with
free software, one where a step costs 100 us, and one where a byte of a step costs 1 us. The differences
between their times count the steps and the bytes on the critical path, and `fitting` needs no more than that.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import format_size
from fabriclab.model.addresses import NetworkId
from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.orchestrator.experiments.bench.against import LARGE, Against, changed, size_range, table_for
from fabriclab.orchestrator.experiments.bench.fitting import TimeBreakdown, fit
from fabriclab.orchestrator.experiments.bench.nccl_log import NcclLog
from fabriclab.orchestrator.experiments.bench.rows import row_of
from fabriclab.orchestrator.experiments.bench.sweep import SweepRequest, collective_named
from fabriclab.orchestrator.run.launch import Run, RunOptions
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.schema import section_of

_LEAST_ROWS = 6
# At this efficiency an engine is no faster than a ring, so the ring is chosen.
_NO_BETTER_THAN_A_RING = 0.5
# That a step has a cost at all changes the choice of algorithm, so it has one throughout.
_ANY_COST = "1ns"
_ANY_COST_US = 1e-3
# Larger rows are not run to be fitted, since their time and their steps' bytes grow in proportion.
_LARGEST_RUN = 16 * 2**20
_LARGEST_PROBE = 2**20
# Far above anything that a wire takes, so that a probe's time counts them: a step of 100 us, or 1 us a byte.
_STEP_US = 100
_SLOW = "8Mbps"


def key_in(network: NetworkId, key: str) -> str:
    """The dotted key as that network has it."""
    return ".".join(map(str, (*section_of(network), key)))


def _network_to_fit(log: NcclLog, request: SweepRequest, topology: Topology) -> NetworkId:
    """The times of one log cannot tell the figures of two networks apart."""
    ranks = table_for(log, request, topology).ranks
    network = topology.wiring.network_among(range(ranks))
    if topology.keys.scale_up and network is NetworkId.SCALE_OUT:
        raise ConfigError(
            f"{log.path}: its {ranks} ranks span both networks of {topology.name}, and a fit is of one; "
            f"add {request.spell('set')} library=nccl, or fit scale_up on a log of one server, and the "
            "scale-out network on a log with one rank in each server and a topology without scale_up"
        )
    return network


def with_enough_sizes(log: NcclLog, request: SweepRequest, topology: Topology) -> SweepRequest:
    """A sweep may start at so large a size that too few lie below the usual -e. The fit then takes in
    larger ones, which costs nothing, since it works their times out from smaller runs.
    """
    first, last = size_range(request, topology)
    cases, _ = table_for(log, request, topology).usable(first, last=sys.maxsize)
    sizes = sorted({case.size for case in cases})
    if request.maxbytes or len(sizes) < _LEAST_ROWS or sizes[_LEAST_ROWS - 1] <= last:
        return request
    return replace(request, maxbytes=str(sizes[_LEAST_ROWS - 1]))


def fitted_figures(log: NcclLog, request: SweepRequest, topology: Topology) -> dict[str, Any]:
    """The fitted figures, by their keys in a topology.

    A log of an in-switch allreduce gives the engines' figures, and any other those of links and steps. A log
    does not say which it is, so it counts as in-switch if the fitted fabric would itself choose the engines.
    """
    network = _network_to_fit(log, request, topology)
    figures = _figures_of(log, request, topology, network)
    return {key_in(network, key): figure for key, figure in figures.items()}


def _changed_in(network: NetworkId, topology: Topology, changes: Mapping[str, Any]) -> Topology:
    return changed(topology, {key_in(network, key): value for key, value in changes.items()})


def _figures_of(
    log: NcclLog, request: SweepRequest, topology: Topology, network: NetworkId
) -> dict[str, Any]:
    def fitter_with(changes: Mapping[str, Any]) -> _Fitter:
        return _Fitter(log, request, _changed_in(network, topology, changes), network)

    given: dict[str, Any] = {}
    if any(each.reduce_slots for each in topology.switches_in(network)):
        free = {"host.offload_cost": 0, "switch.reduce_efficiency": 1}
        fitter = fitter_with(free) if collective_named(request.name) == "allreduce" else None
        if fitter and fitter.in_switch:
            figures = fitter.figures()
            if fitter_with(figures).in_switch:
                return figures
        # The hosts ran it. Engines that have a price stay out of it here too.
        if fitter_with({}).in_switch:
            given = {"switch.reduce_efficiency": _NO_BETTER_THAN_A_RING}
    return given | fitter_with(given | {"host.step_cost": _ANY_COST}).figures()


class _Fitter:
    """A fit with the algorithms that this topology chooses."""

    def __init__(self, log: NcclLog, request: SweepRequest, topology: Topology, network: NetworkId) -> None:
        self._changed = functools.partial(_changed_in, network)
        self._against = Against(log, request, topology)
        self._jobs = self._against.sweep.jobs
        path = self._against.log.path
        sizes = {_program(job).size for job in self._jobs}
        if len(sizes) < _LEAST_ROWS or max(sizes) < 4 * LARGE or 4 * min(sizes) > max(sizes):
            reasons = sorted({each.reason for each in self._against.skipped})
            skipped = f"; rows were skipped as {', '.join(reasons):.200}" if reasons else ""
            raise ConfigError(
                f"{path}: has too little to fit; it takes {_LEAST_ROWS} sizes, one of them 4 MiB or more, "
                f"and has {len(sizes)} up to {format_size(max(sizes))}{skipped}; "
                "widen the sweep, or -b and -e"
            )
        self.in_switch = _program(self._jobs[-1]).algo == IN_SWITCH
        self._cost = "host.offload_cost" if self.in_switch else "host.step_cost"
        self._efficiency = "switch.reduce_efficiency" if self.in_switch else "links.efficiency"
        self._bare = self._changed(topology, {"host.call_cost": 0, self._cost: 0, self._efficiency: 1})

    def figures(self) -> dict[str, Any]:
        probes = {
            "bare": self._bare,
            "steps": self._changed(self._bare, {self._cost: f"{_STEP_US}us", "host.small_rate": "1kbps"}),
            "bytes": self._changed(self._bare, {self._cost: "1h", "host.small_rate": _SLOW}),
        }

        @functools.cache
        def time_of(probe: str, program: CollectiveProgram) -> float:
            job = self._jobs[0].with_programs(lambda _: program)
            outcome = Run(probes[probe], job, RunOptions(workers=0, time_limit="200h"), str).execute()
            if error := outcome.first_error():
                raise error
            return row_of(job, outcome.result, checked=False).time_us

        rows = [self._breakdown(_program(job), time_of) for job in self._jobs]
        found = fit(TimeBreakdown(*np.array(rows).T), np.array(self._against.times))
        figures = {
            "host.call_cost": f"{found.call:.3g}us",
            self._cost: f"{found.step:.3g}us" if found.step > _ANY_COST_US else _ANY_COST,
            self._efficiency: round(float(found.efficiency), 3),
        }
        if found.step > _ANY_COST_US:
            figures["host.small_rate"] = f"{found.knee / found.step / 1000:.3g}GB/s"
        return figures

    def _breakdown(
        self, program: CollectiveProgram, time_of: Callable[[str, CollectiveProgram], float]
    ) -> tuple[float, ...]:
        """One row's entry in each field of a `TimeBreakdown`."""

        def sized(size: int) -> CollectiveProgram:
            size = program.size if size >= program.size else size - size % (8 * self._jobs[0].ranks)
            return msgspec.structs.replace(program, size=size, max_bytes=size, checked=False)

        least = sized(64 * self._jobs[0].ranks)
        probe = sized(_LARGEST_PROBE)
        run = sized(_LARGEST_RUN)
        latency = time_of("bare", least)
        whole = time_of("bare", run)
        if run.size < program.size:
            half = sized(_LARGEST_RUN // 2)
            whole += (whole - time_of("bare", half)) * (program.size - run.size) / (run.size - half.size)
        streaming = max(0, whole - latency)
        steps = max(0, time_of("steps", probe) - time_of("bare", probe)) / _STEP_US
        # A byte takes a microsecond there, so the added time is the count of bytes.
        probe_bytes = max(0, time_of("bytes", probe) - time_of("bare", probe))
        return min(latency, whole), streaming, steps, probe_bytes * program.size / probe.size


def _program(job_set: JobSet) -> CollectiveProgram:
    assert isinstance(job_set.lone_program, CollectiveProgram)
    return job_set.lone_program
