"""What the torus and the mesh share. They have no switch but a router on the chip of each xPU."""

from __future__ import annotations

import abc
import itertools
import math
from functools import partial
from typing import Annotated, ClassVar

from fabriclab.model.settings import LinkSettings
from fabriclab.model.wiring import CableRole, Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import ABSENT, counted
from fabriclab.orchestrator.topology.keys.sections import MAX_SWITCHES
from fabriclab.orchestrator.topology.shapes.shape import Contradiction, FabricShape, ShapeKeys
from fabriclab.orchestrator.topology.shapes.sizes import require_within_limits, wrong_count_error


class GridKeys(ShapeKeys):
    dimensions: Annotated[int, counted(1, 6)] = 2
    """torus, mesh: the xPUs are laid out as evenly as they can be in this many."""
    dims: list[Annotated[int, counted(2, MAX_SWITCHES)]] = ABSENT
    """torus, mesh: or give each size, as in [4, 4, 2]."""
    spares: Annotated[int, counted(0, 64)] = 0
    """torus, mesh: more xPUs, which jobs hold in reserve."""


class Grid(FabricShape):
    """Routers are numbered along the first axis, then the second, and so on."""

    takes = ("dimensions", "dims", "parallel", "spares")
    has_cycles = True
    # Where a cut must split a layer of the grid, whether splitting its longest side severs the fewest cables.
    splits_longest_side: ClassVar[bool]

    entry: GridKeys

    @staticmethod
    @abc.abstractmethod
    def cabled_to(position: int, size: int) -> list[int]:
        """The positions along one axis to which a router lays a cable. Each cable is given once."""

    def build_wiring(self, document: Document) -> Wiring:
        entry = self.entry
        require_within_limits(document, switches=entry.xpus)
        self._check(document)
        sizes = self._sizes()
        require_within_limits(document, cables=entry.xpus + self._count_cables(sizes) * entry.parallel)
        with_spares = entry.xpus + entry.spares
        wiring = Wiring(
            with_spares,
            (f"r{index}" for index in range(entry.xpus)),
            spares=entry.spares,
            domains=[xpu // sizes[0] for xpu in range(with_spares)],
        )
        routers = wiring.switches
        axes = list(zip(sizes, _strides(sizes), strict=True))
        for nic, router in enumerate(routers):
            wiring.add_cable(nic, router, CableRole.INNER)
        for index, (size, stride) in itertools.product(range(entry.xpus), axes):
            position = index // stride % size
            for other in self.cabled_to(position, size) * entry.parallel:
                wiring.add_cable(routers[index], routers[index + (other - position) * stride])
        # A spare has no router, so nothing is routed through it. It is cabled to the routers on a diagonal.
        diagonal = [sum(step % size * stride for size, stride in axes) for step in range(max(sizes))]
        for spare, index in itertools.product(range(entry.xpus, with_spares), diagonal):
            wiring.add_cable(spare, routers[index])
        return wiring

    def cable_settings(self, wiring: Wiring, usual: LinkSettings, document: Document) -> list[LinkSettings]:
        """An inner link is as fast as its router's cables together. It is flawless, but has flow control."""
        cables_of_a_router = len(wiring.cables_at(wiring.switches[0])) - 1
        inner = LinkSettings(rate=cables_of_a_router * usual.rate, delay=0, flow_control=usual.flow_control)
        return [inner if wiring.is_inner(cable) else usual for cable in range(wiring.cables)]

    def contradictions(self) -> list[Contradiction]:
        entry = self.entry
        if not entry.dims or "dimensions" not in entry.given() or entry.dimensions == len(entry.dims):
            return []
        problem = f"is {entry.dimensions}, but dims has {len(entry.dims)}"
        return [Contradiction(overruled=("shape", "dimensions"), winner=("shape", "dims"), problem=problem)]

    def bisection_orders(self) -> list[list[int]]:
        """A cut across each axis. An axis of odd size leaves a middle layer, which is split in turn."""
        sizes = self._sizes()
        strides = _strides(sizes)
        by_size = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=self.splits_longest_side)

        def sorted_along(axes: list[int]) -> list[int]:
            xpus = range(self.entry.xpus)
            return sorted(xpus, key=lambda xpu: [xpu // strides[axis] % sizes[axis] for axis in axes])

        return [sorted_along([axis, *by_size]) for axis in range(len(sizes))]

    def _check(self, document: Document) -> None:
        entry = self.entry
        if entry.dims and math.prod(entry.dims) != entry.xpus:
            size = "a domain has" if document.prefix else "shape.xpus is"
            problem = f"make {math.prod(entry.dims):,} xPUs, and {size} {entry.xpus}; make them agree"
            raise document.error(("shape", "dims"), problem, involving=[("shape", "xpus")])
        if not self._sizes():
            what = f"a {self.key} in {entry.dimensions} dimensions"
            fits = partial(_most_even_factors, factors=entry.dimensions)
            raise wrong_count_error(document, what, entry.xpus, fits)

    def _sizes(self) -> list[int]:
        return self.entry.dims or _most_even_factors(self.entry.xpus, self.entry.dimensions)

    def _count_cables(self, sizes: list[int]) -> int:
        """Those between routers, without their parallel ones."""
        count = 0
        for size in sizes:
            lines = self.entry.xpus // size
            count += lines * sum(len(self.cabled_to(position, size)) for position in range(size))
        return count


def _strides(sizes: list[int]) -> list[int]:
    """By axis, how far apart the numbers of two neighbouring routers are."""
    return [math.prod(sizes[:axis]) for axis in range(len(sizes))]


def _most_even_factors(count: int, factors: int) -> list[int]:
    """That many factors of at least 2 with the least sum, the largest first, or [] if there are none."""
    if factors == 1:
        return [count] if count > 1 else []
    choices = []
    for smallest in range(2, math.isqrt(count) + 1):
        if count % smallest == 0 and (rest := _most_even_factors(count // smallest, factors - 1)):
            choices.append([*rest, smallest])
    return sorted(min(choices, key=sum, default=[]), reverse=True)
