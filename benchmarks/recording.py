"""What `--out` costs: the CPU time of a run with it over the same without, and the folder's size."""

import gc
import tempfile
import time
from pathlib import Path

import fabriclab

ROUNDS = 9
CASES = [
    ("upn512", {"size": "4MiB"}),
    ("rocev2", {"size": "1MiB", "algo": "ring", "iters": 3}),
    ("upn512", {"size": "1KiB", "iters": 400}),
    ("upn512-512", {"size": "64KiB"}),
]


def cpu_time(topology, **options):
    gc.collect()
    start = time.process_time()
    fabriclab.run(topology, workers=0, **options)
    return time.process_time() - start


def measure(topology, job):
    """The least of each, since a shared machine only ever adds time, and more than we are looking for."""
    plain = []
    recorded = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            plain.append(cpu_time(topology, **job))
            recorded.append(cpu_time(topology, **job, out=folder))
            size = sum(path.stat().st_size for path in Path(folder).iterdir())
    return min(recorded) / min(plain) - 1, size / 1000


if __name__ == "__main__":
    print("| Run | Time with `--out` | Folder |\n| --- | --- | --- |")
    for topology, job in CASES:
        flags = " ".join(f"--{key} {value}" for key, value in job.items())
        print(
            "| `{} {}` | {:+.1%} | {:,.0f} kB |".format(topology, flags, *measure(topology, job)), flush=True
        )
