"""The example's step time on three fabrics, and its wall time against torchrun with gloo. Needs PyTorch."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = 3
JOB = "--nproc-per-node=4", Path(__file__).parents[1] / "examples/transformer.py"


def timed(*words):
    start = time.perf_counter()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "-m", *words, *JOB], capture_output=True, check=True, env=environment
    )
    return time.perf_counter() - start, done.stdout


def measure(topology):
    ours = "fabriclab", "torchrun", topology, "--json", "--compute-rate=20TFLOPS"
    walls = []
    ratios = []
    for _ in range(ROUNDS):
        seconds, output = timed(*ours)
        gloo_seconds, _ = timed("torch.distributed.run", "--master-addr=127.0.0.1")
        walls.append(seconds)
        ratios.append(seconds / gloo_seconds)
    # Every round has the same virtual times.
    (job,) = json.loads(output)["jobs"]
    waiting = statistics.median(job["waiting"])
    return job["p50_us"], waiting, statistics.median(walls), statistics.median(ratios)


if __name__ == "__main__":
    print("| Fabric | Median step | Waiting | Wall time | Against gloo |\n| --- | --- | --- | --- | --- |")
    for name in ("upn512", "rocev2", "tcp"):
        print("| `{}` | {:,.0f} us | {:.0%} | {:.0f} s | {:.2f} |".format(name, *measure(name)), flush=True)
