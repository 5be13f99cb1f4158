"""Gives each job of a file its xPUs: first those that are named, then the lowest that are free."""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.schema import JobEntry
from fabriclab.orchestrator.topology.keys.patterns import match_devices
from fabriclab.orchestrator.topology.keys.schema import MAX_XPUS


def allocate(
    entries: Sequence[JobEntry], document: Document, wiring: Wiring, usable: int
) -> list[tuple[list[int], int]]:
    """For each job, the xPUs of its ranks and then of its spares, and how many are spares."""
    holders: dict[int, str] = {}
    chosen: dict[int, list[int]] = {}
    counts: dict[int, int | None] = {}
    spares = []
    for number, entry in enumerate(entries):
        with document.at("jobs", number, "spares"):
            spares.append(whole_number(entry.spares or 0, 0, MAX_XPUS))
        with document.at("jobs", number, _key_of(entry)):
            if None not in (entry.xpus, entry.ranks):
                raise ConfigError("says how many ranks there are, as ranks does; leave one out")
            if isinstance(entry.xpus, list) or (isinstance(entry.xpus, str) and not entry.xpus.isdecimal()):
                chosen[number] = _named(entry.xpus, wiring)
                _take(chosen[number], spares[number], entry.name, holders)
            else:
                count = entry.ranks if entry.xpus is None else entry.xpus
                counts[number] = None if count is None else whole_number(count, 1, MAX_XPUS)
    # Jobs that ask for no number share what the others leave.
    for number in sorted(counts, key=lambda each: counts[each] is None):
        free = [xpu for xpu in range(usable) if xpu not in holders]
        waiting = [each for each in counts if each not in chosen]
        share = (len(free) - sum(spares[each] for each in waiting)) // len(waiting)
        wanted = (counts[number] or max(1, share)) + spares[number]
        with document.at("jobs", number, _key_of(entries[number])):
            if wanted > len(free):
                others = ", ".join(dict.fromkeys(f"'{name}'" for name in holders.values()))
                beside = f" beside those of {others}" if others else ""
                raise ConfigError(
                    f"'{entries[number].name}' needs {wanted} of the {usable} xPUs, and has {len(free)} free"
                    f"{beside}; ask for fewer, or raise shape.xpus"
                )
            chosen[number] = free[:wanted]
            _take(chosen[number], spares[number], entries[number].name, holders)
    return [(chosen[number], count) for number, count in enumerate(spares)]


def _key_of(entry: JobEntry) -> str:
    return "ranks" if entry.xpus is None and entry.ranks is not None else "xpus"


def _named(written: str | list[object], wiring: Wiring) -> list[int]:
    """In the order written, which is that of the ranks."""
    xpus: list[int] = []
    for each in written.split(",") if isinstance(written, str) else written:
        if len(xpus) > wiring.xpus:
            raise ConfigError(f"names more than the {wiring.xpus:,} xPUs that there are; name each once")
        if not isinstance(each, str) or each.isdecimal():
            xpus.append(whole_number(each, 0, wiring.xpus - 1))
            continue
        xpus += (devices := match_devices(wiring, [each]))
        if devices[-1] >= wiring.xpus:
            raise ConfigError(f"{wiring.device_name(devices[-1])} is no xPU; name some, as in xpu0..3")
    return xpus


def _take(xpus: list[int], spares: int, name: str, holders: dict[int, str]) -> None:
    if len(xpus) <= spares:
        raise ConfigError("leaves no xPU for a rank; name more, as in xpu0..3")
    for xpu in xpus:
        if xpu in holders:
            problem = "is named twice" if holders[xpu] == name else f"is not free: '{holders[xpu]}' has it"
            raise ConfigError(f"xpu{xpu} {problem}; name another")
        holders[xpu] = name
