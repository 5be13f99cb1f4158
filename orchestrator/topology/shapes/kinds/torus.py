"""`torus`: along each axis, the routers form a ring."""

from __future__ import annotations

from fabriclab.orchestrator.topology.shapes.grid import Grid


class Torus(Grid):
    key = "torus"
    order = 4
    splits_longest_side = True

    @staticmethod
    def cabled_to(position: int, size: int) -> list[int]:
        """In a ring of two, the pair has two cables, so that every router has two for each axis."""
        return [(position + 1) % size]
