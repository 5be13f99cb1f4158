"""Puts a race into words: what the two accesses touch, why nothing orders them, and the likely cure."""

from __future__ import annotations

from fabriclab.model.races import SOURCE_WAS_COPIED, Race, RacingAccess
from fabriclab.nodes.races.history import Access, Exposure, Kind, Memory
from fabriclab.nodes.races.order import NO_BIT
from fabriclab.nodes.races.regions import Region, name_elements, overlap
from fabriclab.numerics.dtypes import name_of

_READS = (Kind.READ, Kind.FLAG_READ)
_SMALL_UPDATES = (Kind.WRITE_ONE, Kind.STORE, Kind.ADD, Kind.SWAP)


def explain(first: Access, second: Access, memory: Memory, known: int) -> Race:
    """`known` is what the second comes after."""
    window = first.window or second.window
    assert window, "a rank's own accesses are all in order"
    whole = Region(window.address, window.address + window.size * window.itemsize)

    def elements(one: Region, other: Region) -> str:
        return name_elements(one, other, address=window.address, itemsize=window.itemsize)

    def described(access: Access) -> RacingAccess:
        return RacingAccess(
            rank=access.actor.rank,
            access=access.name,
            file=access.site.file,
            line=access.site.line,
            elements=elements(access.region, whole) if overlap(access.region, whole) else "",
        )

    has_started = first.started != NO_BIT and bool(known >> first.started & 1)
    why, cure = _by_counter(first, second) or (_in_flight if has_started else _apart)(first, second)
    return Race(
        first=described(first),
        second=described(second),
        memory=_name_window(window, memory),
        elements=elements(first.region, second.region),
        why=why,
        cure=cure,
    )


def _name_window(window: Exposure, memory: Memory) -> str:
    assert window.dtype is not None
    contents = f"{window.size} x {name_of(window.dtype)}"
    return f"rank {memory.owner.rank}'s window of {contents}, opened at {window.site}"


def _name(access: Access) -> str:
    return f"rank {access.actor.rank}'s {access.name}"


def _by_counter(first: Access, second: Access) -> tuple[str, str] | None:
    """For a put with a signal, whose target has waited on that counter."""
    signal = first.signal
    if not (signal and signal.memory and signal.memory.owner is second.actor and second.window is None):
        return None
    wait = signal.memory.waited_at.get(signal.region.low)
    if wait is None:
        return None
    return (
        f"{_name(first)} has a signal, but no wait before the {second.name} needs it: "
        f"a wait on that counter, as at {wait}, counts any addition, and they land in any order",
        f"before the {second.name}, wait for all the additions that can be under way; "
        "or give each sender, and each put in flight, a counter of its own",
    )


def _in_flight(first: Access, second: Access) -> tuple[str, str]:
    """The start of the first comes before the second, and its end does not."""
    later = f"the next {second.name}" if first.name == second.name else f"the {second.name}"
    if first.actor is not second.actor:
        later = _name(second)
    why = f"{_name(first)} starts before {later}, but nothing says that it has ended by then"
    wait = "await flush()" if first.is_posted else f"await the {first.name}, or flush(),"
    if first.is_posted:
        why += ": it is posted, and only later accesses of its rank to the same peer stay behind it"
    if first.actor is second.actor:
        return why, f"{wait} before {later}"
    cure = f"{wait} before rank {first.actor.rank} sends the flag or message, or joins the collective"
    if first.kind not in _READS and first.name.startswith(("put", "push")):
        cure += f"; or give the {first.name} a signal, and wait for that"
    return why, cure


def _apart(first: Access, second: Access) -> tuple[str, str]:
    why = f"no message, collective or flag leads from {_name(first)} to {_name(second)}, or back"
    reader = f"rank {first.actor.rank}"
    if first.kind in _READS:
        cure = (
            f"if the {first.name} is to come first, have {reader} send a credit after it, and wait for that "
            f"before the {second.name}; otherwise have {reader} wait for a signal"
        )
    elif first.window is None:
        cure = f"put a barrier or a signal after the {first.name}, and wait for it before the {second.name}"
    else:
        cure = (
            f"give the {first.name} a signal, or follow it with flush() and a flag or a barrier, "
            f"and wait for that before the {second.name}"
        )
    if first.kind in _SMALL_UPDATES and second.kind in _SMALL_UPDATES:
        cure += "; or make both atomics"
    elif Kind.READ in (first.kind, second.kind) and {first.kind, second.kind} & set(_SMALL_UPDATES):
        cure += "; to poll a flag, use wait_until"
    return why, cure


def changed_source(source: Access, write: Access) -> str:
    return (
        f"{write.site}: rank {write.actor.rank} changes the source of the {source.name} at {source.site} "
        f"before that is known to have ended; {SOURCE_WAS_COPIED}"
    )
