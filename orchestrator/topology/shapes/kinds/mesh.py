"""`mesh`: along each axis, every router is cabled to every other, as in UB-Mesh or a HyperX."""

from __future__ import annotations

from fabriclab.orchestrator.topology.shapes.grid import Grid


class Mesh(Grid):
    key = "mesh"
    order = 5
    splits_longest_side = False

    @staticmethod
    def cabled_to(position: int, size: int) -> list[int]:
        return list(range(position + 1, size))
