"""The pipeline of a SimAI workload, which only its header describes.

The rows are one stage's work on all its `ga` microbatches, in `vpp` chunks each. SimAI runs them once, and
then adds two terms by formula: 2 * ga * vpp sends of `pp_comm` bytes, and a bubble of (pp - 1) / (ga * vpp)
of the stage's time. Here all stages run the rows side by side. The sends are real ones between the rows, and
the bubble is that share of the time that the rows really took, so both feel a fault.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from fabriclab.core.parsing import option, whole_number
from fabriclab.core.wording import count
from fabriclab.orchestrator.files.words import ImportFile
from fabriclab.orchestrator.traces.reading import Reading
from fabriclab.orchestrator.traces.text_file import MAX_LAYERS, TextWorkload


class Pipeline(NamedTuple):
    stages: int
    # How often a stage hands on its output, in each direction: once for each chunk of each microbatch.
    turns: int
    # The bytes of one send, or 0 if the header does not give them.
    size: int

    @property
    def bubble_share(self) -> float:
        return (self.stages - 1) / self.turns

    def turns_ending_with(self, row: int, *, rows: int) -> int:
        """No row says where a chunk ends, so the turns are spread evenly. The last ends with the last row."""
        return (row + 1) * self.turns // rows - row * self.turns // rows


def read_pipeline(
    source: ImportFile, workload: TextWorkload, reading: Reading, *, stages: int
) -> Pipeline | None:
    """None if there is no pipeline to run."""
    if stages == 1:
        if workload.pp_comm or workload.counts.get("pp", 1) > 1:
            reading.warnings.append("with pp 1 there is no pipeline, so pp_comm and the bubble are left out")
        return None
    if not workload.policy.is_transformer:
        reading.warnings.append(f"{workload.policy} has no pipeline, so pp_comm and the bubble are left out")
        return None
    microbatches = workload.counts.get("ga", 1)
    written_chunks = workload.counts.get("vpp", 1)
    chunks = reading.given.param("vpp", partial(whole_number, least=1, most=10**7), written_chunks)
    if chunks != written_chunks:
        reading.changes.append(f"vpp {chunks} for {written_chunks}")
    turns = microbatches * chunks
    if turns > MAX_LAYERS:
        problem = f"ga {microbatches:,} x vpp {chunks:,} is over the limit of {MAX_LAYERS:,}"
        raise source.error(workload.header_line, f"{problem}; lower one of them")
    if "ga" not in workload.counts:
        reading.warnings.append("its header has no ga:, so the bubble is that of a single microbatch")
    with option(f"{source.path}:{workload.header_line}: pp_comm"):
        size = reading.size(round(workload.pp_comm or 0))
    if not size:
        reading.warnings.append("its header has no pp_comm, or 0, so the stages send each other nothing")
    reading.notes.append(
        f"ga {microbatches} x vpp {chunks}: {count(turns if size else 0, 'send')} each way, "
        f"and a bubble of {stages - 1}/{turns} of a stage's time"
    )
    return Pipeline(stages, turns, size)
