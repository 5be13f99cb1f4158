"""A distribution of flow sizes, and traffic drawn from it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.streams import generator
from fabriclab.core.units import MAX_TIME, NS, SECOND, format_rate
from fabriclab.nodes.jobs.spec import Flow
from fabriclab.orchestrator.importing.source import Source
from fabriclab.orchestrator.importing.traffic import MAX_SIZE


class Demand(NamedTuple):
    ranks: int = 8
    flows: int = 100
    # The share of its `rate` that each rank sends at, on average.
    load: float = 0.3
    rate: int = 400 * 10**9
    seed: int = 0


def _points(source: Source) -> list[tuple[float, float]]:
    points: list[tuple[float, float]] = []
    for words in source.body():
        line = words[0].line
        if len(words) != 2:
            raise source.error(
                line, "expected a size in bytes and a cumulative share; write it like '9000 0.15'"
            )
        size = float(source.number(words[0], "size"))
        share = float(source.number(words[1]._replace(text=words[1].text.removesuffix("%")), "share"))
        if size > MAX_SIZE or (points and (size < points[-1][0] or share < points[-1][1])):
            raise source.error(
                line, "sizes and shares must never fall, and a size is at most 1,024 TiB; mend the row"
            )
        points.append((size, share))
    if not (last := points[-1][1]) or min(abs(last / whole - 1) for whole in (1, 100)) > 1e-4:
        raise source.error(
            line, f"the last share is {last:g}, and must be 1 or 100; the file may be cut short"
        )
    source.note(f"read: shares as out of {last:.0f}, which is the last")
    return [(points[0][0], 0), *((size, share / last) for size, share in points)]


def draw_flows(source: Source, demand: Demand) -> list[Flow]:
    sizes, shares = np.array(_points(source)).T
    mean = max(1.0, float((np.diff(shares) * (sizes[1:] + sizes[:-1]) / 2).sum()))
    dice = generator(demand.seed, "flows")
    gaps = dice.exponential(8 * mean * SECOND / (demand.load * demand.rate * demand.ranks), demand.flows)
    starts = gaps.cumsum() - gaps[0]
    if starts[-1] > MAX_TIME:
        raise ConfigError("--load: the flows would take over 10 days to start; raise it, or --rate")
    senders = dice.integers(demand.ranks, size=demand.flows)
    receivers = (senders + dice.integers(1, demand.ranks, size=demand.flows)) % demand.ranks
    drawn = np.interp(dice.random(demand.flows), shares, sizes)
    source.note(f"read: sizes with a mean of {mean:,.0f} bytes, and straight lines between the rows")
    source.note(
        f"assumed: {demand.flows:,} flows (--count) among {demand.ranks:,} ranks (--ranks) at random, "
        f"with Poisson starts for {demand.load * 100:g}% (--load) of {format_rate(demand.rate)} (--rate), "
        f"and seed {demand.seed} (--seed)"
    )
    columns = senders.tolist(), receivers.tolist(), drawn.tolist(), starts.tolist()
    return [
        Flow(src, dst, max(1, round(size)), round(start / NS) * NS)
        for src, dst, size, start in zip(*columns, strict=True)
    ]
