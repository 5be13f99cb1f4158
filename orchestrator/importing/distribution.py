"""The cumulative distribution (CDF) of flow sizes, and Poisson traffic that is drawn from it."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.core.rng import generator
from fabriclab.core.units import MAX_TIME, NS, SECOND, format_rate, parse_size
from fabriclab.model.job import Flow
from fabriclab.orchestrator.files.words import (
    ImportFile,
    Word,
    is_number,
    is_unit_of_time,
    may_have_thousands,
)
from fabriclab.orchestrator.importing.traffic import MAX_SIZE

_SIZE_HEADING = re.compile(r"size|bytes|packets|pkts|[kmg]i?b\b")
_SHARE_HEADING = re.compile(r"cdf|cum|share|prob|percent")
_UNIT_OF_SIZE = re.compile(r"([kmg]i?)?(b|bytes?)|[kmg]|packets?|pkts?", re.IGNORECASE)
# By how much the last share may miss 1 or 100, relative to that.
_ROUNDING = 1e-4


class OfferedLoad(NamedTuple):
    ranks: int = 8
    flows: int = 100
    # The share of its `rate` that each rank sends at, on average.
    load: float = 0.3
    rate: int = 400 * 10**9
    seed: int = 0
    # For a file whose sizes are packets.
    packet_size: int | None = None


class _Columns(NamedTuple):
    """The inrngs of the size and of the cumulative share in a row, and how many cells a row has."""

    size: int
    share: int
    width: int


_USUAL_COLUMNS = _Columns(size=0, share=1, width=2)
# The cell between the two is not used.
_NS2_COLUMNS = _Columns(size=0, share=2, width=3)


def _named_columns(source: ImportFile) -> _Columns | None:
    """None unless a heading names them."""
    last_row = source.body()[-1]
    for title in source.titles():
        heading = title.lower().lstrip("# ").rstrip(",;\t ")
        cells = re.split(r"[,;\t]", heading) if re.search(r"[,;\t]", heading) else heading.split()
        shares = [index for index, cell in enumerate(cells) if _SHARE_HEADING.search(cell)]
        sizes = [
            index for index, cell in enumerate(cells) if _SIZE_HEADING.search(cell) and index not in shares
        ]
        fits_the_rows = len(sizes) == len(shares) == 1 and len(cells) == len(last_row)
        if fits_the_rows and all(last_row[index].text[0].isdigit() for index in sizes + shares):
            return _Columns(size=sizes[0], share=shares[0], width=len(cells))
    return None


def _is_in_ns2s_form(source: ImportFile) -> bool:
    rows = source.body()
    return len(rows) > 1 and all(len(row) == 3 and is_number(row[0]) and is_number(row[2]) for row in rows)


def is_distribution(source: ImportFile) -> bool:
    rows = source.body()
    pairs = [row for row in rows if len(row) == 2 and is_number(row[0])]
    return 2 * len(pairs) > len(rows) or _is_in_ns2s_form(source) or _named_columns(source) is not None


def _bytes_in(source: ImportFile, unit: Word, packet_size: int | None) -> float:
    name = unit.text.lower()
    if name.startswith(("packet", "pkt")):
        if packet_size is None:
            raise source.error(
                unit.line, "the sizes are in packets; give a packet's bytes with --packet-size"
            )
        return packet_size
    short = re.sub(r"(?<=^[kmg])(ilo|ega|iga)", "", name)
    if found := re.fullmatch(r"(\w*)bits?", short):
        return parse_size(f"1{found[1]}B") / 8
    # The unit is parsed as it was typed, since Mb could be meant as bits, and must be refused.
    spelt = unit.text if short == name else short
    return source.parsed(unit, "the heading", lambda _: parse_size(f"1{spelt}"))


def _size_unit(source: ImportFile, packet_size: int | None) -> float:
    """The unit of the file's sizes, in bytes."""
    units = [unit for unit in source.units_in_titles() if not is_unit_of_time(unit)]
    scales = {_bytes_in(source, unit, packet_size) for unit in units}
    if packet_size is not None:
        scales.add(packet_size)
    if len(scales) > 1:
        named = [unit.text for unit in units]
        if packet_size:
            named.append("--packet-size")
        raise source.error(units[-1].line, f"sizes have several units ({', '.join(named):.100}); keep one")
    scale = scales.pop() if scales else 1
    if scale != 1:
        source.note(f"read: sizes in units of {scale:,} bytes")
    return scale


def _sizes_and_shares(source: ImportFile, packet_size: int | None) -> list[tuple[Word, Word]]:
    rows = source.body()
    columns = _named_columns(source)
    if columns is None and _is_in_ns2s_form(source):
        columns = _NS2_COLUMNS
        for row in rows:
            source.number(row[1], "the middle column")
        if packet_size is None:
            problem = "is a distribution in ns-2's three columns, whose sizes may be packets or bytes"
            remedy = "give a packet's bytes with --packet-size, or --packet-size 1"
            raise source.error(rows[0][0].line, f"{problem}; {remedy}")
    size, share, width = columns or _USUAL_COLUMNS
    for row in rows:
        if len(row) != width:
            problem = f"expected {width} columns, with a size and a cumulative share, and found {len(row)}"
            raise source.error(row[0].line, f"{problem}; write rows like '9000 0.15'")
        for word in row:
            if word is not row[size] and _UNIT_OF_SIZE.fullmatch(word.text):
                raise source.error(
                    word.line, f"{word.text}: a unit has its own column; name it in the heading"
                )
    return [(row[size], row[share]) for row in rows]


def _points(source: ImportFile, packet_size: int | None) -> list[tuple[float, float]]:
    """The CDF's points, as a size in bytes and a share from 0 to 1."""
    rows = _sizes_and_shares(source, packet_size)
    unit = _size_unit(source, packet_size)
    points: list[tuple[float, float]] = []
    for size_word, share_word in rows:
        line = size_word.line
        size = float(source.number(size_word, "size")) * unit
        share = float(source.number(Word(share_word.text.removesuffix("%"), line), "share"))
        falls = points and (size < points[-1][0] or share < points[-1][1])
        if size > MAX_SIZE or falls:
            raise source.error(
                line, "sizes and shares must never fall, and a size is at most 1,024 TiB; mend the row"
            )
        points.append((size, share))
    if unit == 1 and may_have_thousands(rows[-1][0]):
        raise source.thousands_error(rows[-1][0], "size")
    _, last = points[-1]
    if all(abs(last / whole - 1) > _ROUNDING for whole in (1, 100)):
        raise source.error(
            line, f"the last share is {last:g}, and must be 1 or 100; the file may be cut short"
        )
    source.note(f"read: shares as out of {last:.0f}, which is the last")
    return [(points[0][0], 0), *((size, share / last) for size, share in points)]


def draw_flows(source: ImportFile, offered: OfferedLoad) -> list[Flow]:
    sizes, shares = np.array(_points(source, offered.packet_size)).T
    # Between two points, sizes are uniform.
    mean = max(1.0, float((np.diff(shares) * (sizes[1:] + sizes[:-1]) / 2).sum()))
    rng = generator(offered.seed, "flows")
    mean_gap = 8 * mean * SECOND / (offered.load * offered.rate * offered.ranks)
    gaps = rng.exponential(mean_gap, offered.flows)
    starts = gaps.cumsum() - gaps[0]
    if starts[-1] > MAX_TIME:
        raise ConfigError("--load: the flows would take over 100 days to start; raise it, or --rate")
    senders = rng.integers(offered.ranks, size=offered.flows)
    receivers = (senders + rng.integers(1, offered.ranks, size=offered.flows)) % offered.ranks
    drawn = np.interp(rng.random(offered.flows), shares, sizes)
    source.note(f"read: sizes with a mean of {mean:,.0f} bytes, and straight lines between the rows")
    source.note(
        f"assumed: {offered.flows:,} flows (--count) among {offered.ranks:,} ranks (--ranks) at random, "
        f"with Poisson starts for {offered.load * 100:g}% (--load) of {format_rate(offered.rate)} (--rate), "
        f"and seed {offered.seed} (--seed)"
    )
    columns = senders.tolist(), receivers.tolist(), drawn.tolist(), starts.tolist()
    return [
        Flow(src, dst, max(1, round(size)), round(start / NS) * NS)
        for src, dst, size, start in zip(*columns, strict=True)
    ]
