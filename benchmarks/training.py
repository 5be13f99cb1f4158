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
    pairs = [
        (timed(*ours), timed("torch.distributed.run", "--master-addr=127.0.0.1")[0]) for _ in range(ROUNDS)
    ]
    (job,) = json.loads(pairs[0][0][1])["jobs"]
    wall = statistics.median(seconds for (seconds, _), _ in pairs)
    ratio = statistics.median(seconds / gloo for (seconds, _), gloo in pairs)
    return job["p50_us"], statistics.median(job["waiting"]), wall, ratio


if __name__ == "__main__":
    print("| Fabric | Median step | Waiting | Wall time | Against gloo |\n| --- | --- | --- | --- | --- |")
    for name in ("upn512", "rocev2", "tcp"):
        print("| `{}` | {:,.0f} us | {:.0%} | {:.0f} s | {:.2f} |".format(name, *measure(name)), flush=True)
