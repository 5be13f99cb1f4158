"""What a built-in congestion controller declares about itself, and the table in which it registers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from types import MappingProxyType
from typing import ClassVar, TypeVar

from fabriclab.model.settings import Amount
from fabriclab.transport.congestion.constants import Constant
from fabriclab.transport.congestion.controller import CongestionController, NetworkPath

# The constants that a topology sets for one controller, by name.
Given = Mapping[str, Amount]
NONE_GIVEN: Given = MappingProxyType({})


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a controller needs of the fabric. The defaults are those of one that needs nothing."""

    # Whether it steers by ECN marks, so that switches mark by default.
    steers_by_marks: bool = False
    # The bandwidth-delay products of which the default marking thresholds are shares: on a switch that
    # trims, and on one that does not.
    marking_bdps_trimmed: Fraction = Fraction(1)
    marking_bdps_untrimmed: Fraction = Fraction(1)
    # Whether switches must write in-band telemetry into its frames.
    needs_telemetry: bool = False
    # Whether the sender must wait for the receiver's credit.
    needs_credit: bool = False
    # Whether it takes reordering for loss, so that its frames keep to one path by default.
    needs_order: bool = False
    # The defaults of `transport.least_timeout` and `transport.kernel_latency`, in picoseconds.
    least_timeout: int = 0
    kernel_latency: int = 0


class BuiltInController(CongestionController):
    # What `transport.congestion` calls it.
    name: ClassVar[str]
    traits: ClassVar[Traits]
    # Two NICs that do not both have the fabric's controller take the one of lowest rank that they share.
    fallback_rank: ClassVar[int]
    # What a topology may set under `transport.<name>`, by key.
    constants: ClassVar[Mapping[str, Constant]] = {}

    def __init__(self, path: NetworkPath, given: Given = NONE_GIVEN) -> None:
        super().__init__(path)
        self._given = given

    def constant(self, key: str, default: float | None = None) -> float:
        """Its value on this path, in seconds or bits per second. `default` replaces the declared one."""
        declared = self.constants[key]
        usual = Amount(declared.default if default is None else default, is_relative=True)
        amount = self._given.get(key, usual)
        return amount.value * declared.scale(self.path) if amount.is_relative else amount.value


REGISTERED: dict[str, type[BuiltInController]] = {}

_Controller = TypeVar("_Controller", bound=BuiltInController)


def register(controller: type[_Controller]) -> type[_Controller]:
    """A class decorator. A controller that is only half declared fails here, as its module is imported."""
    for attribute in BuiltInController.__annotations__:
        if not hasattr(controller, attribute):
            raise TypeError(f"{controller.__name__} must set '{attribute}'")
    if controller.name in REGISTERED:
        raise TypeError(f"{controller.__name__}: another controller is called '{controller.name}'")
    REGISTERED[controller.name] = controller
    return controller
