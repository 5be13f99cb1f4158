"""Shapes with no switch but the router of each xPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.keys.schema import Shape
from fabriclab.orchestrator.topology.shapes.sizes import refuse_count, refuse_oversize


def torus(shape: Shape, document: Document) -> Wiring:
    """In a ring of two, the pair has two cables, so that every router has two for each dimension."""
    return _grid(shape, document, lambda place, size: [(place + 1) % size])


def mesh(shape: Shape, document: Document) -> Wiring:
    return _grid(shape, document, lambda place, size: list(range(place + 1, size)))


def _grid(shape: Shape, document: Document, cabled_to: Callable[[int, int], list[int]]) -> Wiring:
    refuse_oversize(shape.xpus, 0, document)
    dims = _sizes(shape, document)
    links = sum(shape.xpus // size * len(cabled_to(place, size)) for size in dims for place in range(size))
    refuse_oversize(0, shape.xpus + links * shape.parallel, document)
    wiring = Wiring(shape.xpus + shape.spares, (f"r{i}" for i in range(shape.xpus)))
    routers = wiring.switches
    strides = [math.prod(dims[:axis]) for axis in range(len(dims))]
    for nic, router in enumerate(routers):
        wiring.add_cable(nic, router, "inner")
    for index, (size, stride) in itertools.product(range(shape.xpus), zip(dims, strides, strict=True)):
        place = index // stride % size
        for other in cabled_to(place, size) * shape.parallel:
            wiring.add_cable(routers[index], routers[index + (other - place) * stride])
    # A spare has no router, so nothing is routed through it. It is cabled to those on a diagonal.
    for spare, step in itertools.product(range(shape.xpus, wiring.xpus), range(max(dims))):
        wiring.add_cable(
            spare, routers[sum(step % size * by for size, by in zip(dims, strides, strict=True))]
        )
    wiring.spares = shape.spares
    wiring.domains = [xpu // dims[0] for xpu in range(wiring.xpus)]
    return wiring


def _sizes(shape: Shape, document: Document) -> list[int]:
    if shape.dims and math.prod(shape.dims) != shape.xpus:
        problem = f"make {math.prod(shape.dims):,} xPUs, and shape.xpus is {shape.xpus}; make them agree"
        raise document.error(("shape", "dims"), problem)
    if dims := shape.dims or most_even(shape.xpus, shape.dimensions):
        return dims
    what = f"a {shape.kind} in {shape.dimensions} dimensions"
    raise refuse_count(shape, what, lambda xpus: most_even(xpus, shape.dimensions), document)


def most_even(count: int, dimensions: int) -> list[int] | None:
    """Factors of at least 2, the largest first."""
    if dimensions == 1:
        return [count] if count > 1 else None
    smallest = (size for size in range(2, math.isqrt(count) + 1) if not count % size)
    ways = [[*rest, size] for size in smallest if (rest := most_even(count // size, dimensions - 1))]
    return sorted(min(ways, key=sum), reverse=True) if ways else None
