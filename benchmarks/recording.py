"""What `--out` costs: the CPU time of a run with it over the same without, and the folder's size."""

import statistics
import tempfile
import time
from pathlib import Path

import fabriclab

ROUNDS = 5
CASES = [
    ("upn512", {"size": "4MiB"}),
    ("rocev2", {"size": "1MiB", "algo": "ring", "iters": 3}),
    ("upn512", {"size": "1KiB", "iters": 400}),
    ("upn512-512", {"size": "64KiB"}),
]


def cpu_time(topology, **options):
    start = time.process_time()
    fabriclab.run(topology, workers=0, **options)
    return time.process_time() - start


def measure(topology, job):
    ratios = []
    for turn in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            times = {out: cpu_time(topology, **job, out=out) for out in (None, folder)[:: (-1) ** turn]}
            ratios.append(times[folder] / times[None])
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
    return statistics.median(ratios) - 1, size / 1000


if __name__ == "__main__":
    print("| Run | Time with `--out` | Folder |\n| --- | --- | --- |")
    for topology, job in CASES:
        flags = " ".join(f"--{key} {value}" for key, value in job.items())
        print(
            "| `{} {}` | {:+.1%} | {:,.0f} kB |".format(topology, flags, *measure(topology, job)), flush=True
        )
