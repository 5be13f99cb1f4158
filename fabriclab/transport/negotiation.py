"""The settings of one connection: the fabric's transport, less what either end lacks, on their path."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable

from msgspec.structs import replace

from fabriclab.model.device import NetworkContext
from fabriclab.model.path_map import PathFigures
from fabriclab.model.settings import (
    EVERY_ABILITY,
    MAX_WINDOW_FRAMES,
    NO_CONTROLLER,
    Abilities,
    FabricPlan,
    PathChoice,
    TransportSettings,
    UserController,
)
from fabriclab.transport.congestion.choice import fallback_order, traits_of


def connection_settings(context: NetworkContext, peer: int) -> TransportSettings:
    """The settings between this device and `peer`. Both ends work out the same."""
    return settings_between(context.fabric, context.network.transport, context.address, peer)


def settings_between(
    fabric: FabricPlan, settings: TransportSettings, one: int, other: int
) -> TransportSettings:
    """`settings` are those of the network that the two addresses are on."""
    limited = fabric.abilities
    if one in limited or other in limited:
        settings = _agreed(settings, limited.get(one, EVERY_ABILITY), limited.get(other, EVERY_ABILITY))
    path = fabric.path_map.between(one, other)
    return _on_path(settings, path) if path.cables else settings


def controllers_in_use(
    wanted: str | UserController, limited: Iterable[Abilities]
) -> set[str | UserController]:
    """The controllers that some pair of NICs agrees on. `limited` are the NICs that lack something."""
    kinds = {Abilities(controllers=nic.controllers) for nic in (EVERY_ABILITY, *limited)}
    return {_shared_controller(wanted, ends) for ends in itertools.product(kinds, repeat=2)}


@functools.lru_cache(maxsize=1024)
def _on_path(settings: TransportSettings, path: PathFigures) -> TransportSettings:
    """Cached so that the many connections with like paths share one object."""
    return replace(settings, path=path)


@functools.lru_cache(maxsize=1024)
def _agreed(wanted: TransportSettings, one: Abilities, other: Abilities) -> TransportSettings:
    ends = (one, other)
    mtu = min(wanted.mtu, *(end.mtu or wanted.mtu for end in ends))
    go_back_n = wanted.go_back_n or not all(end.selective for end in ends)
    congestion = _shared_controller(wanted.congestion, ends)
    telemetry = wanted.telemetry
    # Go-back-N and some controllers take reordering for loss, so falling back on one ends spraying too.
    may_spray = all(end.spray for end in ends) and go_back_n == wanted.go_back_n
    if congestion != wanted.congestion:
        traits = traits_of(congestion)
        telemetry = traits.needs_telemetry
        may_spray = may_spray and not traits.needs_order
    paths = wanted.paths
    if paths.is_by_frame and not may_spray:
        paths = PathChoice.ECMP
    return replace(
        wanted,
        mtu=mtu,
        # The window counts frames, and the path holds the same bytes whatever their size.
        window=min(wanted.window * wanted.mtu // mtu, MAX_WINDOW_FRAMES),
        go_back_n=go_back_n,
        paths=paths,
        congestion=congestion,
        telemetry=telemetry,
    )


def _shared_controller(wanted: str | UserController, ends: tuple[Abilities, ...]) -> str | UserController:
    if wanted == NO_CONTROLLER:
        return NO_CONTROLLER
    for controller in (wanted, *fallback_order()):
        if all(end.controllers is None or controller in end.controllers for end in ends):
            return controller
    return NO_CONTROLLER
