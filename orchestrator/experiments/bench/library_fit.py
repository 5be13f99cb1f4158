"""Fits the figures of `library: nccl`, and the efficiencies of the wires, to the rows of one log or several.

The library's choices do not depend on these figures. So a row's time is linear in each of them, or in its
inverse if it is a rate, but for the kinks where the bottleneck moves. Each round measures those slopes, takes
the step with the least mean relative error, and halves it until the error has really fallen.

A figure is fitted only if it moves the rows in a way that the figures before it cannot. The others keep their
values, and are named.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import US
from fabriclab.model.addresses import NetworkId
from fabriclab.model.nccl import NcclAlgorithm, Protocol
from fabriclab.nodes.collectives.kinds import ALLTOALL
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.job_kinds.collective import CollectiveProgram
from fabriclab.orchestrator.experiments.bench.against import Against, changed
from fabriclab.orchestrator.experiments.bench.calibration import key_in
from fabriclab.orchestrator.experiments.bench.fitting import Vector, least_deviation_within
from fabriclab.orchestrator.experiments.bench.idle_times import IdleTimes
from fabriclab.orchestrator.experiments.bench.nccl_table import evenly_spaced
from fabriclab.orchestrator.topology.keys.sections import LEAST_EFFICIENCY
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.nccl import costs_of

_ROUNDS = 4
_HALVINGS = 3
# The first round takes its slopes over a long way, so that they see past a kink.
_FIRST_PROBE = 0.5
_PROBE = 0.1
_WORTH_ANOTHER_ROUND = 0.002
# A log is thinned to so many rows. More would say little that is new.
_MOST_ROWS = 32
# Doubling a figure must move the rows by this much, as the root of the sum of their squared relative changes.
# Two runs of one machine differ by 5%, so the fit is then good to about a third.
_TELLING = 0.15
_INNER_CABLES = key_in(NetworkId.SCALE_UP, "links.efficiency")
_BITS_PER_GB = 8 * 10**9
# No rate grows by more than this, so that a figure which hardly matters cannot run away.
_MOST_SPEED_UP = 2
# Of two figures that the rows cannot tell apart, the earlier one is fitted. GPUs vary less than networks.
_NETWORK_TIMES = ("ll_proxy", "ll128_proxy", "simple_proxy")
_GPU_FIGURES = (
    "launch",
    "ll_rate",
    "channel_rate",
    "ll128_start",
    "simple_start",
    "nvls_start",
    "ll_hop",
    "ll128_hop",
    "simple_hop",
)


class LibraryFit(NamedTuple):
    # Both are by their keys in a topology. The second has why the logs could not tell each.
    figures: dict[str, Any]
    untold: dict[str, str]


class _Figure(NamedTuple):
    """The fit varies its *slowness*: a time in microseconds, or how many times slower a rate has become."""

    key: str
    start: float
    is_time: bool

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def is_of_the_wires(self) -> bool:
        return not self.key.startswith("nccl.")

    @property
    def first_slowness(self) -> float:
        return self.start / US if self.is_time else 1

    @property
    def bounds(self) -> tuple[float, float]:
        if self.is_of_the_wires:
            return self.start, self.start / LEAST_EFFICIENCY
        return (0 if self.is_time else 1 / _MOST_SPEED_UP), math.inf

    def value_at(self, slowness: float) -> float:
        return slowness * US if self.is_time else self.start / slowness

    def written_at(self, slowness: float) -> str | float:
        value = self.value_at(slowness)
        if self.is_of_the_wires:
            return min(1, round(float(value), 3))
        return f"{value / US:.3f}us" if self.is_time else f"{value / _BITS_PER_GB:.2f}GB/s"

    def may_move(self, algo: str) -> bool:
        """A figure that has the name of a protocol is of no use to the others."""
        choice = CHOICES[algo]
        if self.name in ("efficiency", "launch", "channel_rate"):
            return True
        if self.name in ("reduce_efficiency", "nvls_start"):
            return choice.algorithm.uses_engines
        protocol, _, cost = self.name.partition("_")
        if choice.algorithm is NcclAlgorithm.PXN:
            # Each send chooses between the other two, and has no start.
            return protocol != Protocol.LL128 and cost != "start"
        return protocol == choice.protocol


def _figures_of(topology: Topology, *, with_wires: bool) -> list[_Figure]:
    values = topology.keys.nccl.figures()

    def of_the_library(names: Sequence[str]) -> list[_Figure]:
        return [_Figure(f"nccl.{name}", getattr(values, name), not name.endswith("rate")) for name in names]

    wires = []
    for network in topology.wiring.network_ids if with_wires else ():
        keys = topology.keys_of(network)
        wires.append(_Figure(key_in(network, "links.efficiency"), keys.links.efficiency or 1, is_time=False))
        # The library uses only the engines inside a node.
        if keys.switch.reduce_slots and (network is NetworkId.SCALE_UP or not keys.host.proxy):
            key = key_in(network, "switch.reduce_efficiency")
            wires.append(_Figure(key, keys.switch.reduce_efficiency or 1, is_time=False))
    proxies = of_the_library(_NETWORK_TIMES if topology.keys.host.proxy else ())
    return [*wires, *proxies, *of_the_library(_GPU_FIGURES)]


class _Rows:
    """Those of all logs, and their errors under any figures."""

    def __init__(self, logs: Sequence[Against], figures: Sequence[_Figure]) -> None:
        self._figures = figures
        self._library = logs[0].topology.keys.nccl.figures()
        self._rows: list[tuple[Against, CollectiveProgram]] = []
        times = []
        for log in logs:
            for place in evenly_spaced(range(len(log.times)), _MOST_ROWS):
                program = log.sweep.jobs[place].lone_program
                assert isinstance(program, CollectiveProgram)
                if program.algo not in CHOICES:
                    problem = f"is of {program.collective}, for which the library has no algorithm here"
                    raise ConfigError(f"{log.log.path}: {problem}; give a log of allreduce, for example")
                self._rows.append((log, program))
                times.append(log.times[place])
        self._times = np.array(times)
        # Each is kept with the efficiencies that it was built for.
        self._fabrics: dict[Against, tuple[dict[str, float], IdleTimes]] = {}

    def errors(self, slowness: Vector, *, beside: tuple[_Figure, Vector] | None = None) -> Vector:
        """`beside` is the one figure that has changed, with the errors from before that."""
        wires = {}
        library = {}
        for figure, own in zip(self._figures, slowness, strict=True):
            if figure.is_of_the_wires:
                wires[figure.key] = min(1, float(figure.value_at(own)))
            else:
                library[figure.name] = round(figure.value_at(own))
        figures = self._library.model_copy(update=library)
        errors = np.zeros(len(self._times)) if beside is None else beside[1].copy()
        for place, (log, program) in enumerate(self._rows):
            if beside is None or beside[0].may_move(str(program.algo)):
                time = self._fabric(log, wires).of(program, costs_of(figures, log.topology))
                errors[place] = time / self._times[place] - 1
        return errors

    def _fabric(self, log: Against, wires: dict[str, float]) -> IdleTimes:
        if log not in self._fabrics or self._fabrics[log][0] != wires:
            self._fabrics[log] = (wires, IdleTimes(changed(log.topology, wires), log.sweep.ranks))
        return self._fabrics[log][1]

    def slopes(self, slowness: Vector, errors: Vector, places: Sequence[int], probe: float) -> Vector:
        """By row and figure, the change of the error for each unit of slowness."""
        slopes = np.zeros((len(errors), len(slowness)))
        # The wires come first among the figures, and each of them needs a fabric of its own.
        for place in reversed(places):
            figure = self._figures[place]
            step = probe * max(slowness[place], 1)
            if slowness[place] + step > figure.bounds[1]:
                step = -probe * slowness[place]
            moved = slowness.copy()
            moved[place] += step
            slopes[:, place] = (self.errors(moved, beside=(figure, errors)) - errors) / step
        return slopes


def fit_library(logs: Sequence[Against], *, with_wires: bool = True) -> LibraryFit:
    """The logs' topologies may differ in their size alone."""
    figures = _figures_of(logs[0].topology, with_wires=with_wires)
    stand_ins = _stand_ins(logs)
    left_out = {each.key: stand_ins[each.key] for each in figures if each.key in stand_ins}
    figures = [each for each in figures if each.key not in left_out]
    rows = _Rows(logs, figures)
    slowness = np.array([figure.first_slowness for figure in figures], float)
    least, most = np.array([figure.bounds for figure in figures]).T
    errors = rows.errors(slowness)
    slopes = rows.slopes(slowness, errors, range(len(figures)), _FIRST_PROBE)
    # Beside a log that is several times slower than we are, doubling any figure would seem to do little.
    of_the_lesser_time = slopes / np.minimum(1 + errors, 1)[:, None]
    told, untold = _what_rows_tell(figures, of_the_lesser_time * np.maximum(slowness, 1))
    for round_number in range(_ROUNDS if told else 0):
        if round_number:
            slopes = rows.slopes(slowness, errors, told, _PROBE)
        step = np.zeros(len(figures))
        room = (least - slowness)[told], (most - slowness)[told]
        step[told] = least_deviation_within(slopes[:, told], -errors, *room)
        before = np.abs(errors).mean()
        for halvings in range(_HALVINGS + 1):
            tried = np.clip(slowness + step / 2**halvings, least, most)
            tried_errors = rows.errors(tried)
            if np.abs(tried_errors).mean() < before:
                slowness = tried
                errors = tried_errors
                break
        # The first round's slopes are rough, so its gain says little.
        if round_number and before - np.abs(errors).mean() < _WORTH_ANOTHER_ROUND:
            break
    return LibraryFit(
        {figures[place].key: figures[place].written_at(slowness[place]) for place in told}, left_out | untold
    )


def _stand_ins(logs: Sequence[Against]) -> dict[str, str]:
    """The figures that would stand in for whatever else is slow in these logs, and spoil other calls."""
    reasons = {}
    if all(_spans_domains(log) for log in logs):
        reasons[_INNER_CABLES] = "it takes a log of one server"
    if all(log.sweep.name == ALLTOALL.name for log in logs):
        # An alltoall meets these only in its first and last copies. They are the whole pace of a ring.
        reasons |= dict.fromkeys(("nccl.ll_rate", "nccl.channel_rate"), "it takes another collective's log")
    return reasons


def _spans_domains(log: Against) -> bool:
    return log.topology.wiring.network_among(range(log.sweep.ranks)) is NetworkId.SCALE_OUT


def _what_rows_tell(figures: Sequence[_Figure], effects: Vector) -> tuple[list[int], dict[str, str]]:
    """`effects` has, by row and figure, what doubling the figure does. Gives the places of those to fit."""
    told: list[int] = []
    untold = {}
    for place, figure in enumerate(figures):
        effect = effects[:, place]
        if np.linalg.norm(effect) < _TELLING:
            untold[figure.key] = "the rows hardly depend on it" if effect.any() else "no row depends on it"
            continue
        shares = np.linalg.lstsq(effects[:, told], effect)[0] if told else np.empty(0)
        if np.linalg.norm(effect - effects[:, told] @ shares) >= _TELLING:
            told.append(place)
        else:
            most_alike = told[int(np.argmax(shares * np.linalg.norm(effects[:, told], axis=0)))]
            untold[figure.key] = f"the rows cannot tell it from {figures[most_alike].key}"
    return told, untold
