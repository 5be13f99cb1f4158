"""Fits the figures of software and of efficiency to measured times.

A row's time is modelled as

    latency + streaming / efficiency + call + steps * step * bytes / (bytes + knee)

where `bytes` is the size of one step. Small runs give each row's latency, streaming time, steps and bytes, so
the fit runs nothing. For a given knee the sum is linear in the other three figures. So each knee of a grid
gets a linear fit with the least absolute relative error, which a few stray rows cannot pull aside as they
would a least-squares fit, and the best of those wins.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fabriclab.orchestrator.topology.keys.sections import LEAST_EFFICIENCY

_KNEES = np.geomspace(2**8, 2**27, 115)
_ROUNDS = 25
# Below this relative error a row gains no more weight.
_CLOSE_ENOUGH = 0.005

Vector = NDArray[np.float64]


class TimeBreakdown(NamedTuple):
    """What the time of each row consists of, with free software and full efficiency. Times are in us."""

    latency: Vector
    streaming: Vector
    # The steps or offloads on its critical path, and their bytes in all.
    steps: Vector
    step_bytes: Vector


class Fit(NamedTuple):
    call: float
    step: float
    # A step of this many bytes has half its full cost.
    knee: float
    efficiency: float


def fit(breakdown: TimeBreakdown, times: Vector) -> Fit:
    """The figures with the least mean relative error."""
    rest = (times - breakdown.latency - breakdown.streaming) / times
    fits = []
    # Beyond the largest step that was measured, software would stand in for the wires.
    largest = max(_KNEES[0], (breakdown.step_bytes / np.maximum(breakdown.steps, 1)).max() / 2)
    for knee in _KNEES[largest >= _KNEES]:
        full_steps = (
            breakdown.steps * breakdown.step_bytes / (breakdown.step_bytes + knee * breakdown.steps + 1e-9)
        )
        terms = np.ones_like(times), full_steps, breakdown.streaming
        columns = np.column_stack(terms) / times[:, None]
        figures = _least_deviation(columns, rest)
        call, step, slowing = figures
        efficiency = max(LEAST_EFFICIENCY, 1 / (1 + slowing))
        mean_error = float(np.abs(columns @ figures - rest).mean())
        fits.append((mean_error, Fit(call=call, step=step, knee=knee, efficiency=efficiency)))
    return min(fits)[1]


def _least_deviation(columns: Vector, target: Vector) -> Vector:
    """Factors of 0 or more: each set of columns is tried alone, by reweighted least squares."""
    candidates = []
    for used in map(np.array, itertools.product((0.0, 1.0), repeat=columns.shape[1])):
        factors = used * _reweighted(columns * used, target)
        if factors.min() >= 0:
            candidates.append(factors)
    best: Vector = min(candidates, key=lambda each: float(np.abs(columns @ each - target).sum()))
    return best


def least_deviation_within(columns: Vector, target: Vector, least: Vector, most: Vector) -> Vector:
    """For many columns. A factor that leaves its bounds is held at them, and the others are found again."""
    factors = np.zeros(columns.shape[1])
    is_free = np.ones(columns.shape[1], bool)
    while is_free.any():
        held = columns[:, ~is_free] @ factors[~is_free]
        factors[is_free] = _reweighted(columns[:, is_free], target - held)
        excess = np.abs(factors - np.clip(factors, least, most)) * np.linalg.norm(columns, axis=0)
        if not excess.any():
            break
        worst = int(excess.argmax())
        factors[worst] = np.clip(factors[worst], least[worst], most[worst])
        is_free[worst] = False
    return factors


def _reweighted(columns: Vector, target: Vector) -> Vector:
    weights = np.ones_like(target)
    for _ in range(_ROUNDS):
        factors = np.linalg.lstsq(columns * weights[:, None], target * weights)[0].astype(np.float64)
        weights = np.maximum(np.abs(columns @ factors - target), _CLOSE_ENOUGH) ** -0.5
    return factors
