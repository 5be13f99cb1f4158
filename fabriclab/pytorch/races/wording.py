"""An access, and a race between two of them in words."""

from __future__ import annotations

from typing import Any, NamedTuple

from fabriclab.model.races import Race, RacingAccess
from fabriclab.pytorch.races.order import Kind, Lane
from fabriclab.pytorch.races.regions import Region
from fabriclab.pytorch.races.sites import Site
from fabriclab.pytorch.tensors import name_of


class Access(NamedTuple):
    lane: Lane
    # Its place among the lane's things.
    place: int
    # The call, or else "read" or "write".
    name: str
    site: Site
    region: Region
    writes: bool
    dtype: Any
    is_in_backward: bool


def race(first: Access, second: Access, rank: int, storage_bytes: int, *, is_awaited: bool) -> Race:
    """`is_awaited` says whether anything has waited for the first. Elements are counted in the storage."""
    item = second.region.item

    def elements(*regions: Region) -> str:
        low = max(0, *(each.start for each in regions)) // item
        high = (min(each.end for each in regions) - 1) // item
        if low == high:
            return f"element {low:,}"
        some = "some of " if any(each.has_gaps for each in regions) else ""
        return f"{some}elements {low:,} to {high:,}"

    def record(access: Access) -> RacingAccess:
        file, line = access.site
        return RacingAccess(
            rank=rank, access=access.name, file=file, line=line, elements=elements(access.region)
        )

    why, cure = _why_and_cure(first, second, is_awaited=is_awaited)
    return Race(
        first=record(first),
        second=record(second),
        memory=f"rank {rank}'s tensor of {storage_bytes // item:,} x {name_of(second.dtype)}",
        elements=elements(first.region, second.region),
        why=why,
        cure=cure,
    )


def _why_and_cure(first: Access, second: Access, *, is_awaited: bool) -> tuple[str, str]:
    if Kind.CALLBACK in (first.lane.kind, second.lane.kind) and not first.lane.is_of_calls:
        return (
            "a future's callback makes one of the two, and it may run before the other or after it",
            "wait() for the future that then() returns, before the tensor is used elsewhere",
        )
    if not first.lane.is_of_calls:
        return (
            f"the {first.name} is on {first.lane.name}, and the {second.name}'s stream has not waited for it",
            f"have that stream wait_stream() for {first.lane.name}, or wait for an event recorded on it",
        )
    if is_awaited:
        return (
            f"the {first.name} was waited for on another stream, or in a callback, and that orders no other",
            f"wait() on the {second.name}'s stream too, or have it wait_stream() for the stream that waited",
        )
    wait = f"wait() for the {first.name} before the {second.name}"
    if first.name == second.name:
        wait = f"wait() for the first {first.name} before the second"
    if first.lane.kind is Kind.GROUP and second.lane.kind is Kind.GROUP:
        return "the tensor is in flight on two groups, whose calls overlap", f"{wait}, or use one group"
    verb = "write" if first.writes else "read"
    why = f"the {first.name} may {verb} the tensor until its wait(), which has not come by then"
    if second.lane.is_of_calls:
        why += "; a send or a recv overlaps all other calls, even those of its own group"
    return why, wait if first.writes else f"{wait}, or give it a clone()"
