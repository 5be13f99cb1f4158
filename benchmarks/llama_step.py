"""One step of examples/llama.py at --fidelity timing: its cost, its bytes, and its time against `llm`.

It needs PyTorch, and fails if a figure misses its target. Words such as layers=4 or ranks=8 make it smaller.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import fabriclab

EXAMPLE = Path(__file__).parents[1] / "examples/llama.py"
LLAMA3_8B = {
    "layers": 32,
    "hidden": 4096,
    "heads": 32,
    "kv_heads": 8,
    "ffn": 14336,
    "vocab": 128256,
    "seq": 8192,
}
MOST_SECONDS = 15 * 60
MOST_BYTES = 8 * 10**9
TOLERANCE = 0.15
BYTES_OF_BF16 = 2
# Reading the memory of 16 ranks takes a fifth of a second of CPU time.
SECONDS_BETWEEN_LOOKS = 5


class Step(NamedTuple):
    wall_s: float
    cpu_s: float
    # The peak of all processes together, with each shared page counted once (PSS).
    memory: int
    step_us: float
    llm: object
    # By collective.
    bytes: dict
    printed: str


def parameters(layers, hidden, heads, kv_heads, ffn, vocab, seq):
    attention = 2 * hidden * hidden + 2 * hidden * (hidden // heads * kv_heads)
    return layers * (attention + 3 * hidden * ffn + 2 * hidden) + 2 * vocab * hidden + hidden


def closed_form(sizes):
    """Every weight is gathered for each of the two passes, and its gradient is scattered once."""
    weights = BYTES_OF_BF16 * parameters(**sizes)
    return {"allgather": 2 * weights, "reduce_scatter": weights}


def recomputed_us(sizes, tflops):
    """A fused attention works out its scores again in the backward pass, which `llm` does not charge."""
    return sizes["layers"] * 2 * sizes["seq"] ** 2 * sizes["hidden"] / tflops / 1e6


def memory_of(process):
    try:
        return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))
    except psutil.Error:
        # One of them has just ended.
        return 0


def measure(ranks=16, **changes):
    sizes = LLAMA3_8B | changes
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    words = f"torchrun dgx-h100 --nproc-per-node={ranks} --fidelity=timing --set=transport.burst=auto --json"
    start = time.perf_counter()
    cpu_before = sum(psutil.Process().cpu_times()[2:4])
    peak = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-m", "fabriclab", *words.split(), EXAMPLE, *flags]
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            peak = max(peak, memory_of(watched))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_BETWEEN_LOOKS)
        output.seek(0)
        errors.seek(0)
        printed = errors.read()
        assert process.returncode == 0, printed
        result = json.load(output)
    wall_s = time.perf_counter() - start
    cpu_s = sum(psutil.Process().cpu_times()[2:4]) - cpu_before
    params = {"model": sizes, "zero": 3}
    llm = fabriclab.run("dgx-h100", ranks=ranks, workload="llm", params=params, fidelity="flow").jobs[0].llm
    return Step(
        wall_s=wall_s,
        cpu_s=cpu_s,
        memory=peak,
        step_us=result["steps_us"][0],
        llm=llm,
        bytes={each["collective"]: each["bytes"] for each in result["jobs"][0]["collectives"]},
        printed=printed,
    )


def main(words):
    changes = {name: int(value) for name, value in (word.split("=") for word in words)}
    step = measure(**changes)
    sizes = {name: changes.get(name, value) for name, value in LLAMA3_8B.items()}
    error = step.step_us / step.llm.step_us - 1
    computing_us = step.llm.compute_us + recomputed_us(sizes, step.llm.tflops)
    print(step.printed, end="")
    print(f"cost   {step.wall_s:.0f} s wall, {step.cpu_s:.0f} s of CPU time, {step.memory / 1e9:.1f} GB")
    print(f"bytes  {step.bytes}; the closed form has {closed_form(sizes)}")
    print(f"step   {step.step_us / 1000:.1f} ms, of which computing is {computing_us / 1000:.1f} ms")
    print(
        f"llm    {step.llm.step_us / 1000:.1f} ms, of which computing is {step.llm.compute_us / 1000:.1f} ms"
    )
    print(f"error  {error:+.1%}")
    is_cheap = step.wall_s <= MOST_SECONDS and step.memory <= MOST_BYTES
    if not (is_cheap and step.bytes == closed_form(sizes) and abs(error) <= TOLERANCE):
        sys.exit("a figure has missed its target")


if __name__ == "__main__":
    main(sys.argv[1:])
