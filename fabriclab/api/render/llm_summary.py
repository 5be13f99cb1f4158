"""The lines of a summary that say where the time of an LLM's training step went."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.api.render.text import row
from fabriclab.core.units import US, format_size, format_time
from fabriclab.core.wording import count
from fabriclab.orchestrator.results.result import LlmRecord


def step_lines(llm: LlmRecord, ranks: int, job_name: str) -> Iterator[str]:
    """`job_name` is empty for a job that has the fabric to itself."""
    layout = llm.layout

    def part(label: str, time_us: float, remark: str) -> str:
        share = time_us / llm.step_us if llm.step_us else 0
        return row(f"  {label}", f"{format_time(time_us * US):>10} {share:6.1%}  {remark}")

    whose = f"of {job_name}: " if job_name else ""
    batch = f"{count(layout.global_batch, 'sequence')} of {count(layout.seq, 'token')}"
    rate = f"{llm.tokens_per_s:,.0f} tokens/s, {llm.tokens_per_s / ranks:,.0f} for each xPU"
    yield row("step", f"{whose}{format_time(llm.step_us * US)} for {batch}; {rate}")
    yield part("compute", llm.compute_us, f"at {llm.tflops:,.6g} TFLOPS, with recompute {layout.recompute}")
    if layout.pp > 1:
        yield part("uneven", llm.imbalance_us, "what the busiest stage computes beyond the mean")
        yield part("bubble", llm.bubble_us, count(layout.microbatches, "microbatch", "microbatches"))
    for kind, sent in llm.bytes.items():
        if sent:
            yield part(kind, llm.exposed_us[kind], f"exposed, of {format_size(sent)} that each xPU sends")
    # Rounding leaves a few picoseconds here in any run.
    if llm.paused_us >= llm.step_us / 1000:
        yield part("paused", llm.paused_us, "computing that a fault held up")
    yield row("memory", f"at least {format_size(llm.memory_bytes)} on the fullest xPU")
