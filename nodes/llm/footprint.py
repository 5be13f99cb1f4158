"""The least memory that the fullest xPU needs. Buffers and fragmentation come on top."""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.nodes.llm.schedule import Schedule

# Adam keeps two moments and a copy of each weight, all in fp32. Weights that are fp32 need no copy.
_MOMENT_BYTES = 8
_MASTER_BYTES = 4


class Footprint(NamedTuple):
    """In bytes."""

    # The weights, their gradients and the optimiser's state.
    states: int
    activations: int

    @property
    def total(self) -> int:
        return self.states + self.activations


def footprint_of(schedule: Schedule, item_bytes: int) -> Footprint:
    stages = range(schedule.layout.pp)
    footprints = (
        Footprint(
            _states(schedule, stage, item_bytes), round(item_bytes * _most_activations(schedule, stage))
        )
        for stage in stages
    )
    return max(footprints, key=lambda each: each.total)


def _states(schedule: Schedule, stage: int, item_bytes: int) -> int:
    layout = schedule.layout
    optimiser_bytes = _MOMENT_BYTES + (_MASTER_BYTES if item_bytes < _MASTER_BYTES else 0)
    # Each level of ZeRO shards one more of these: the optimiser's state, the gradients and the weights.
    parts = (optimiser_bytes, item_bytes, item_bytes)
    sharded = sum(parts[: layout.zero])
    whole = sum(parts[layout.zero :])
    return round(
        sum(
            parameters * (whole + sharded / layout.size_of(peers))
            for block in schedule.blocks_on(stage)
            for peers, parameters in block.parameters.items()
        )
    )


def _most_activations(schedule: Schedule, stage: int) -> float:
    """The elements that forward passes have left, and backward passes have not yet taken."""
    by_chunk = [sum(block.activations for block in blocks) for blocks in schedule.blocks]
    held = 0.0
    most = 0.0
    for each in schedule.passes[stage]:
        if turn := each.turn:
            held += -by_chunk[turn.chunk] if turn.is_backward else by_chunk[turn.chunk]
            most = max(most, held)
    return most
