"""Gives each job of a file its xPUs: first those that are named, then the lowest that are free."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.jobs.schema import JobEntry
from fabriclab.orchestrator.jobs.spare_servers import count_spare_servers, xpus_of_last_servers
from fabriclab.orchestrator.topology.keys.patterns import match_devices, names_servers
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS


class Allocation(NamedTuple):
    # The xPUs of the job's ranks, and then those of its spares.
    xpus: list[int]
    spares: int


def allocate(
    entries: Sequence[JobEntry], document: Document, wiring: Wiring, usable_xpus: int
) -> list[Allocation]:
    """A job that names no xPUs gets some of the first `usable_xpus`."""
    # The name of the job that has each xPU.
    holders: dict[int, str] = {}
    # These three are by the job's number. A job that asks for no number of ranks has None.
    xpus_of: dict[int, list[int]] = {}
    wanted_ranks: dict[int, int | None] = {}
    spares: list[int] = []
    for number, entry in enumerate(entries):
        with document.at("jobs", number, "spares"):
            spares.append(whole_number(entry.spares or 0, 0, MAX_XPUS))
        with document.at("jobs", number, _key_of(entry)):
            if entry.xpus is not None and entry.ranks is not None:
                raise ConfigError("says how many ranks there are, as ranks does; leave one out")
            if _names_xpus(entry.xpus):
                xpus_of[number] = _named_xpus(entry.xpus, wiring)
                _take(xpus_of[number], spares[number], entry.name, holders)
            else:
                count = entry.ranks if entry.xpus is None else entry.xpus
                wanted_ranks[number] = None if count is None else whole_number(count, 1, MAX_XPUS)
    # By the job's number, the xPUs of its spare servers.
    reserved: list[list[int]] = []
    for number, entry in enumerate(entries):
        with document.at("jobs", number, "spare_servers"):
            servers = count_spare_servers(entry.spare_servers, wiring)
            if number in xpus_of:
                reserved.append(_last_named_servers(xpus_of[number], servers, spares[number], wiring))
                xpus_of[number] = xpus_of[number][: len(xpus_of[number]) - len(reserved[number])]
            else:
                free = [xpu for xpu in range(usable_xpus) if xpu not in holders] if servers else []
                reserved.append(xpus_of_last_servers(wiring, free, servers))
                holders |= dict.fromkeys(reserved[number], entry.name)
    # Jobs that ask for no number come last, and share evenly what the others leave.
    waiting = sorted(wanted_ranks, key=lambda number: wanted_ranks[number] is None)
    while waiting:
        free = [xpu for xpu in range(usable_xpus) if xpu not in holders]
        even_share = (len(free) - sum(spares[each] for each in waiting)) // len(waiting)
        number = waiting.pop(0)
        entry = entries[number]
        wanted = (wanted_ranks[number] or max(1, even_share)) + spares[number]
        with document.at("jobs", number, _key_of(entry)):
            if wanted > len(free):
                others = ", ".join(dict.fromkeys(f"'{name}'" for name in holders.values()))
                beside = f" beside those of {others}" if others else ""
                raise ConfigError(
                    f"'{entry.name}' needs {wanted} of the {usable_xpus} xPUs, and has {len(free)} free"
                    f"{beside}; ask for fewer, or raise shape.xpus"
                )
            xpus_of[number] = free[:wanted]
            _take(xpus_of[number], spares[number], entry.name, holders)
    return [
        Allocation(xpus_of[number] + in_servers, spares[number] + len(in_servers))
        for number, in_servers in enumerate(reserved)
    ]


def _last_named_servers(named: list[int], servers: int, singles: int, wiring: Wiring) -> list[int]:
    """The xPUs of the last `servers` that a job names, which must be whole and come after all the rest."""
    if not servers:
        return []
    assert wiring.server_of
    last_first = list(dict.fromkeys(wiring.server_of[xpu] for xpu in reversed(named)))
    in_servers = {xpu for server in last_first[:servers] for xpu in wiring.xpus_by_server[server]}
    if len(in_servers) + singles >= len(named):
        raise ConfigError("leaves no xPU for a rank; name more, as in xpus: host0..2")
    tail = named[-len(in_servers) :]
    if set(tail) != in_servers:
        raise ConfigError("the last of the job's xpus must be whole servers; name them as in host0..2")
    return tail


def _key_of(entry: JobEntry) -> str:
    """The key that an error about the job's xPUs points at."""
    return "ranks" if entry.xpus is None and entry.ranks is not None else "xpus"


def _names_xpus(written: object) -> bool:
    """A bare number is a count of xPUs, and not the name of one."""
    return isinstance(written, list) or (isinstance(written, str) and not written.isdecimal())


def _named_xpus(written: str | list[object], wiring: Wiring) -> list[int]:
    """They keep the order in which they are written, which is that of the ranks."""
    names = written.split(",") if isinstance(written, str) else written
    xpus: list[int] = []
    for name in names:
        if len(xpus) > wiring.xpus:
            raise ConfigError(f"names more than the {wiring.xpus:,} xPUs that there are; name each once")
        if not isinstance(name, str) or name.isdecimal():
            xpus.append(whole_number(name, 0, wiring.xpus - 1))
            continue
        devices = match_devices(wiring, [name])
        if names_servers(wiring, name):
            devices = list(filter(wiring.is_xpu, devices))
        # Matches are in ascending order, and xPUs have the lowest numbers.
        if not wiring.is_xpu(devices[-1]):
            raise ConfigError(f"{wiring.device_name(devices[-1])} is no xPU; name some, as in xpu0..3")
        xpus += devices
    return xpus


def _take(xpus: list[int], spares: int, name: str, holders: dict[int, str]) -> None:
    if len(xpus) <= spares:
        raise ConfigError("leaves no xPU for a rank; name more, as in xpu0..3")
    for xpu in xpus:
        if xpu in holders:
            problem = "is named twice" if holders[xpu] == name else f"is not free: '{holders[xpu]}' has it"
            raise ConfigError(f"xpu{xpu} {problem}; name another")
        holders[xpu] = name
