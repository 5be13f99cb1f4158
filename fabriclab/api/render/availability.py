"""The rows of `fabriclab availability` as text: a summary of one, or tables of several."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator

from fabriclab.api.render.table import WIDTH, Column, figure, table
from fabriclab.api.render.text import row
from fabriclab.core.units import DAY, HOUR, MINUTE, SECOND, US, YEAR, format_time
from fabriclab.core.wording import count
from fabriclab.orchestrator.experiments.availability.rows import Row
from fabriclab.orchestrator.experiments.availability.timeline import Loss

_MEANINGS = {
    Loss.CHECKPOINTS: "pauses to write them",
    Loss.LOST_WORK: "done since the last checkpoint, and so done again",
    Loss.RESTARTS: "after stops and moves, with those that a failure cut short",
    Loss.WAITING: "for a repair, with no spare left",
    Loss.SLOWDOWN: "longer steps round a broken part, or on a spare",
    Loss.STALLS: "cut off for less than the timeout",
}


def as_text(rows: list[Row], title: str, notes: list[str], *, with_incidents: bool) -> Iterator[str]:
    yield title
    yield ""
    yield from _summary(rows[0]) if len(rows) == 1 else _tables(rows)
    yield ""
    for note in notes:
        yield from textwrap.wrap(note, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    if with_incidents:
        for each in rows:
            yield ""
            yield from _incidents(each)


def duration(seconds: float) -> str:
    """To three digits, in the unit that an operator would use."""
    time = seconds * SECOND
    for name, unit, least in (
        ("y", YEAR, YEAR),
        ("d", DAY, 2 * DAY),
        ("h", HOUR, HOUR),
        ("min", MINUTE, MINUTE),
    ):
        if time >= least:
            return f"{figure(time / unit)} {name}"
    return f"{figure(seconds)} s"


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _summary(one: Row) -> Iterator[str]:
    spread = one.goodput_spread
    goodput = _percent(one.goodput)
    if spread.stdev is not None:
        goodput += f", from {_percent(spread.min)} to {_percent(spread.max)} by seed"
        goodput += f" with a standard deviation of {_percent(spread.stdev)}"
    if one.spares:
        goodput += f"; {_percent(one.goodput_with_spares)} if the spares' time counts"
    yield row("job", f"{one.job} on {count(one.ranks, 'xPU')}, with {count(one.spares, 'spare')}")
    yield row("step", f"{format_time(one.step_us * US)} while nothing is broken")
    yield row("goodput", goodput)
    if one.tokens_per_s is not None:
        yield row("kept", f"{one.tokens_per_s:,.0f} tokens/s over the whole period")
    while_down = f", of which {figure(one.stops_while_down)} came during a restart or a wait"
    yield row("stops", figure(one.stops) + (while_down if one.stops_while_down else ""))
    if one.moves:
        yield row("moves", f"{figure(one.moves)}, each after a checkpoint, to leave a slow server or spare")
    yield row("lost", f"{sum(one.lost.values()):,.1f} h")
    for loss, meaning in _MEANINGS.items():
        yield f"  {loss.replace('_', ' '):<12} {one.lost[loss]:>9,.1f} h  {meaning}"
    yield row("failures", f"{figure(one.failures)}, and the hours that each kind cost")
    for kind, failures in one.failures_by_kind.items():
        if failures:
            yield f"  {kind:<12} {one.lost_by_failure[kind]:>9,.1f} h  from {figure(failures)}"


def _tables(rows: list[Row]) -> Iterator[str]:
    def column(heading: str, cell: Callable[[Row], str]) -> Column:
        return Column([heading, *map(cell, rows)])

    labels = [Column(["topology", *(each.topology for each in rows)], is_text=True)]
    labels += [Column([key, *(each.sweep[key] for each in rows)], is_text=True) for key in rows[0].sweep]
    figures = [
        column("ranks", lambda each: f"{each.ranks:,}"),
        column("spares", lambda each: f"{each.spares:,}"),
        column("step", lambda each: format_time(each.step_us * US)),
        column("goodput", lambda each: _percent(each.goodput)),
    ]
    if len(rows[0].by_seed) > 1:
        figures.append(column("least", lambda each: _percent(each.goodput_spread.min)))
        figures.append(column("most", lambda each: _percent(each.goodput_spread.max)))
    if any(each.spares for each in rows):
        figures.append(column("with spares", lambda each: _percent(each.goodput_with_spares)))
    if all(each.tokens_per_s is not None for each in rows):
        figures.append(column("tokens/s", lambda each: f"{each.tokens_per_s:,.0f}"))
    figures.append(column("failures", lambda each: figure(each.failures)))
    figures.append(column("stops", lambda each: figure(each.stops)))
    yield from table(labels, figures)
    yield ""
    yield "hours lost"
    yield from table(labels, [_hours(loss, [each.lost[loss] for each in rows]) for loss in Loss])
    if kinds := [
        kind for kind in rows[0].failures_by_kind if any(each.failures_by_kind[kind] for each in rows)
    ]:
        yield ""
        yield "hours that each kind of failure cost"
        yield from table(
            labels, [_hours(kind, [each.lost_by_failure[kind] for each in rows]) for kind in kinds]
        )


def _hours(key: str, hours: list[float]) -> Column:
    return Column([key.replace("_", " "), *(f"{each:,.1f}" for each in hours)])


def _incidents(one: Row) -> Iterator[str]:
    incidents = one.incidents
    yield f"{count(len(incidents), 'incident')} of {one.label}, with seed {one.by_seed[0].seed}"
    if not incidents:
        return
    repairs = (
        "never" if each.repair_hours is None else duration(each.repair_hours * 3600) for each in incidents
    )
    columns = [
        Column(["number", *(str(each.number) for each in incidents)]),
        Column(["day", *(f"{each.day:.2f}" for each in incidents)]),
        Column(["failure", *(each.cause for each in incidents)], is_text=True),
        Column(["part", *(each.part for each in incidents)], is_text=True),
        Column(["repair", *repairs]),
        Column(["the job", *(each.effect for each in incidents)], is_text=True),
        Column(["hours lost", *(f"{each.lost_hours:,.2f}" for each in incidents)]),
    ]
    if any(each.note for each in incidents):
        columns.append(
            Column(["note", *(" ".join(each.note.split())[:80] for each in incidents)], is_text=True)
        )
    yield from table(columns, [])
