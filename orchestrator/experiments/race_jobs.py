"""The jobs that `fabriclab races` runs for what the user named."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fabriclab.nodes.collectives.collective import Collective
from fabriclab.orchestrator.experiments.chaos.job_draws import collectives_for
from fabriclab.orchestrator.jobs.msccl import msccl_file

# NCCL's FIFO has eight slots, so an algorithm that takes one for each call reuses it in the ninth.
_ITERS = 10
# The checker needs no large buffers. This is still too long to slip past other transfers as a flag does.
_BYTES_PER_RANK = 512
_WIDEST_ELEMENT = 8
# With any of these, the job is not a built-in collective.
_OTHER_KINDS = ("program", "workload", "flows", "trace", "job", "script", "module")


def jobs_to_try(asked: Mapping[str, Any], ranks: int) -> list[dict[str, Any]]:
    """An algorithm without a collective gives a job for each that it has. Anything else is one job."""
    if any(key in asked for key in _OTHER_KINDS):
        return [dict(asked)]
    collectives = collectives_for(dict(asked))
    jobs = []
    for collective in collectives:
        usual: dict[str, Any] = {"collective": collective.name, "iters": _ITERS}
        if collective.moves_data:
            usual["size"] = _usual_size(asked.get("algo"), ranks)
        # An option that none of them has is left in, so that it is refused as `run` refuses it.
        own = {
            key: value
            for key, value in asked.items()
            if _has(collective, key) or not any(_has(other, key) for other in collectives)
        }
        jobs.append(usual | own)
    return jobs


def _usual_size(algo: object, ranks: int) -> int:
    """An MSCCL file gets whole chunks of any dtype. Its `minBytes` may be too much for so many runs."""
    size = _BYTES_PER_RANK * ranks
    if file := msccl_file(algo):
        unit = file.schedule.chunks * _WIDEST_ELEMENT
        return min(size + -size % unit, file.usual_size(size + unit, _WIDEST_ELEMENT))
    return size


def _has(collective: Collective, option: str) -> bool:
    match option:
        case "size" | "dtype":
            return collective.moves_data
        case "op":
            return collective.reduces
        case "root":
            return collective.is_rooted
        case _:
            return True
