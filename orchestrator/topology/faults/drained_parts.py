"""The parts that a drain takes out of use, and the check that the fabric holds together without them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import some
from fabriclab.model.channels import cable_of, channels_of
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring


class DrainedPart(NamedTuple):
    """A cable, or a NIC or switch with all its cables."""

    name: str
    cables: frozenset[int]
    # None for a cable.
    address: int | None = None


def match_parts(channels: list[int], devices: list[int], wiring: Wiring) -> tuple[list[int], list[int]]:
    """What a drain's patterns have matched, with both directions of each cable."""
    if xpu := next((wiring.device_name(each) for each in devices if wiring.is_xpu(each)), None):
        problem = f"{xpu} runs a rank, and its traffic can go nowhere else"
        raise ConfigError(f"{problem}; name a switch, a link, or one of two NICs")
    return sorted(channels_in(parts_of(wiring, channels, ()))), devices


def parts_of(wiring: Wiring, channels: Iterable[int], devices: Iterable[int]) -> list[DrainedPart]:
    """Either direction stands for its whole cable, since acknowledgements come back by the other."""
    of_devices = [
        DrainedPart(wiring.names[address], frozenset(wiring.cables_at(address)), address)
        for address in sorted(set(map(wiring.address_of, devices)))
    ]
    cables = sorted(set(map(cable_of, channels)))
    return of_devices + [DrainedPart(wiring.cable_name(cable), frozenset([cable])) for cable in cables]


def cables_in(parts: Iterable[DrainedPart]) -> frozenset[int]:
    return frozenset(cable for part in parts for cable in part.cables)


def channels_in(parts: Iterable[DrainedPart]) -> set[int]:
    return {channel for cable in cables_in(parts) for channel in channels_of(cable)}


def name_parts(parts: Sequence[DrainedPart]) -> str:
    return some([part.name for part in parts])


def why_not_drain(
    wiring: Wiring,
    parts: Sequence[DrainedPart],
    drained: Sequence[DrainedPart],
    reach_without: Callable[[Collection[int]], Reach],
) -> str | None:
    """Says which xPUs would lose their last path if `parts` were drained too. None if none would."""
    before = reach_without(channels_in(drained))
    after = reach_without(channels_in([*drained, *parts]))
    pair = before.pair_parted_in(after)
    if pair is None:
        return None
    first, second = pair
    problem = f"draining {name_parts(parts)} would leave xpu{first} no path to xpu{second}"
    if after.joins(first, second):
        return f"{problem} but through the xPUs of another job"
    if not Reach(wiring, channels_in(parts)).joins(first, second):
        return problem
    if drained and reach_without(channels_in(parts)).joins(first, second):
        return f"{problem} while {name_parts(drained)} {'is' if len(drained) == 1 else 'are'} drained"
    return f"{problem} while other parts are down"


def last_resorts(
    drained: Sequence[DrainedPart], reach_without: Callable[[Collection[int]], Reach]
) -> dict[DrainedPart, tuple[int, int]]:
    """The drained parts that failures have left as the only way between two xPUs, each with such a pair."""
    if not drained:
        return {}
    without_all = reach_without(channels_in(drained))
    pair = reach_without(()).pair_parted_in(without_all)
    if pair is None:
        return {}
    needed = {}
    for part in drained:
        others = channels_in(drained) - channels_in([part])
        if own_pair := reach_without(others).pair_parted_in(without_all):
            needed[part] = own_pair
    # If no part is enough by itself, the way leads over several.
    return needed or dict.fromkeys(drained, pair)
