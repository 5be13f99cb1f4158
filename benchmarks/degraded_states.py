"""How far the step times that `availability` shares between states are from those of each state timed alone.

    python benchmarks/degraded_states.py [STATES]

Each case draws seeded states, with every kind of part as likely as another, so they are harsher than real
ones. With one or two failures a state is timed whole, or takes the time of one that is equal by symmetry.
With twelve it is nearly always put together from its troubles.
"""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from typing import Any

import numpy as np

from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind, parts_of
from fabriclab.orchestrator.experiments.availability.states import StateTimer
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.loading.load import load_topology

_8B = {"workload": "llm", "params": {"model": "llama3-8b", "tp": 8}}
_8B_WITHOUT_SERVERS = {"workload": "llm", "params": {"model": "llama3-8b", "zero": 1}}
_70B = {"workload": "llm", "params": {"model": "llama3-70b", "tp": 8, "pp": 4, "zero": 1}}
_ALLREDUCE = {"size": "1GiB"}
# The topology, its xPUs, the job's name and options, and the spare xPUs.
# With 24, ranks are often on single spares.
_CASES: list[tuple[str, int, str, dict[str, Any], int]] = [
    ("dgx-h100", 256, "8B", _8B, 64),
    ("dgx-h100", 256, "8B", _8B, 24),
    ("hpn-servers", 256, "8B", _8B, 64),
    ("dgx-h100", 256, "70B", _70B, 64),
    ("dgx-h100", 256, "allreduce", _ALLREDUCE, 64),
    ("rocev2", 256, "8B", _8B_WITHOUT_SERVERS, 64),
    # These are too large for any state to be timed whole, so placements on single spares are sampled.
    ("uec", 576, "8B", _8B_WITHOUT_SERVERS, 64),
    ("hpn", 576, "8B", _8B, 16),
]


def errors_of(timer: StateTimer, failures: range, states: int) -> list[float]:
    by_kind: dict[PartKind, list[Part]] = defaultdict(list)
    for part in parts_of(timer.topology):
        by_kind[part.kind].append(part)
    draws = random.Random(1)
    errors: list[float] = []
    while len(errors) < states:
        failed = {draws.choice(draws.choice([*by_kind.values()])) for _ in range(draws.choice(failures))}
        if placement := timer.place(failed):
            step = timer.state(failed, placement).step
            assert step
            errors.append(step / timer.exact_step(failed, placement) - 1)
    return errors


def main(states: int = 25) -> None:
    print("| Topology | xPUs | Job | Spares | Failures | Runs | Mean | 90th percentile | Least | Greatest |")
    print("| --- " * 10 + "|")
    for name, xpus, job, options, spares in _CASES:
        topology = load_topology(name, [("shape.xpus", Document.of(xpus, "xpus"))])
        for failures in (range(1, 3), range(12, 13)):
            timer = StateTimer(topology, {**options, "spares": spares}, str)
            errors = np.array(errors_of(timer, failures, states))
            count = f"{failures[0]} to {failures[-1]}" if len(failures) > 1 else failures[0]
            print(
                f"| `{name}` | {xpus} | {job} | {spares} | {count} | {timer.states_timed} | "
                f"{errors.mean():+.2%} | "
                f"{np.percentile(abs(errors), 90):.2%} | {errors.min():+.2%} | {errors.max():+.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
