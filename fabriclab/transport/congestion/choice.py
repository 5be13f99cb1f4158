"""The controller that a setting names, and what follows from that choice for the rest of the fabric.

A setting is a built-in controller's name, `NO_CONTROLLER`, or a user's file (its path or its text).
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable, Mapping
from fractions import Fraction

from fabriclab.model.settings import NO_CONTROLLER, GivenConstant, UserController
from fabriclab.transport import congestion
from fabriclab.transport.congestion.built_in import REGISTERED, Traits
from fabriclab.transport.congestion.constants import Constant
from fabriclab.transport.congestion.controller import CongestionController, NetworkPath
from fabriclab.transport.congestion.user_file import GuardedController

# Each controller registers itself as its module is imported.
for _module in pkgutil.iter_modules(congestion.__path__):
    importlib.import_module(f"{congestion.__name__}.{_module.name}")

_NO_TRAITS = Traits()


def controller_names() -> list[str]:
    """The built-in controllers, in alphabetical order."""
    return sorted(REGISTERED)


def fallback_order() -> list[str]:
    """The built-in controllers, in the order in which two NICs look for one that they share."""
    return sorted(controller_names(), key=lambda name: REGISTERED[name].fallback_rank)


def traits_of(setting: str | UserController) -> Traits:
    """A user's file is not run until a connection is made, so it declares no traits."""
    if isinstance(setting, str) and setting in REGISTERED:
        return REGISTERED[setting].traits
    return _NO_TRAITS


def constants_of(name: str) -> Mapping[str, Constant]:
    return REGISTERED[name].constants


def wants_marks(setting: str | UserController) -> bool:
    """Whether switches mark by default. They do for a user's controller, in case it steers by marks."""
    if setting in REGISTERED:
        return traits_of(setting).steers_by_marks
    return setting != NO_CONTROLLER


def marking_bdps(settings: Iterable[str | UserController], *, trims: bool) -> Fraction:
    """How deep a switch's default thresholds are: the shallowest that any of these controllers asks for."""
    depths = [
        traits.marking_bdps_trimmed if trims else traits.marking_bdps_untrimmed
        for traits in map(traits_of, settings)
        if traits.steers_by_marks
    ]
    return min(depths, default=Fraction(1))


def make_controller(
    setting: str | UserController, path: NetworkPath, constants: Iterable[GivenConstant]
) -> CongestionController:
    if isinstance(setting, UserController):
        return GuardedController(setting, path)
    given = {each.name: each.amount for each in constants if each.controller == setting}
    return REGISTERED[setting](path, given)
