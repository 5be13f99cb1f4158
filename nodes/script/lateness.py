"""Holds a script back when its xPU is slowed after the script has worked out its times.

A script's process computes a whole turn ahead of the clock, by the speed that it was told as it was woken.
If the xPU then loses speed, the turn's calls and its end come as much later as the computing before them.
"""

from __future__ import annotations

from collections.abc import Callable

from fabriclab.model.speeds import Pace
from fabriclab.nodes.services.base.processor import Processor

# Takes a time that the script has worked out, and gives when that really comes, as far as is known.
Correction = Callable[[int], int]


def correction_from(processor: Processor, woken_at: int, outlook: tuple[float, int]) -> Correction:
    assumed = Pace()
    assumed.set(woken_at, *outlook)

    def corrected(time: int) -> int:
        return max(time, processor.pace.end_of(woken_at, assumed.work_between(woken_at, time)))

    return lambda time: corrected(time) if time > woken_at else time
