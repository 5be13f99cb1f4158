"""The parts that a drain takes out of use, and the check that the fabric holds together without them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from fabriclab.model.channels import cable_of, channels_of
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring

_MOST_NAMES = 4


class DrainedPart(NamedTuple):
    """A cable, or a NIC or switch with all its cables."""

    name: str
    cables: frozenset[int]
    # None for a cable.
    address: int | None = None


def parts_of(wiring: Wiring, channels: Iterable[int], devices: Iterable[int]) -> list[DrainedPart]:
    """Either direction stands for its whole cable, since acknowledgements come back by the other."""
    of_devices = [
        DrainedPart(wiring.names[address], frozenset(wiring.cables_at(address)), address)
        for address in sorted(set(map(wiring.address_of, devices)))
    ]
    cables = sorted(set(map(cable_of, channels)))
    return of_devices + [DrainedPart(wiring.cable_name(cable), frozenset([cable])) for cable in cables]


def channels_in(parts: Iterable[DrainedPart]) -> set[int]:
    return {channel for part in parts for cable in part.cables for channel in channels_of(cable)}


def name_parts(parts: Sequence[DrainedPart]) -> str:
    names = ", ".join(part.name for part in parts[:_MOST_NAMES])
    return names if len(parts) <= _MOST_NAMES else f"{names} and {len(parts) - _MOST_NAMES} more"


def why_not_drain(
    wiring: Wiring,
    parts: Sequence[DrainedPart],
    drained: Sequence[DrainedPart],
    reach_without: Callable[[Collection[int]], Reach],
) -> str | None:
    """Says which xPUs would lose their last path if `parts` were drained too. None if none would."""
    before = reach_without(channels_in(drained))
    pair = before.pair_parted_in(reach_without(channels_in([*drained, *parts])))
    if pair is None:
        return None
    first, second = pair
    problem = f"draining {name_parts(parts)} would leave xpu{first} no path to xpu{second}"
    if not Reach(wiring, channels_in(parts)).joins(first, second):
        return problem
    if drained and reach_without(channels_in(parts)).joins(first, second):
        return f"{problem} while {name_parts(drained)} {'is' if len(drained) == 1 else 'are'} drained"
    return f"{problem} while other parts are down"
