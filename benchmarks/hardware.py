"""Calibrates on measured sweeps, predicts others, and prints the tables of docs/validation.md.

The times are in microseconds, for fp32 on eight GPUs of one server, at sizes that double up to 256 MiB.
H100: the sample output in NVIDIA/dgxc-benchmarking, nccl/README.md; it has the in-place columns.
A100: tests/data/nccl_*.log of microsoft/superbenchmark at 700d6501; the out-of-place columns.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

RANKS = 8
LARGEST = 2**28
LARGE = 2**20
H100_ALLREDUCE = """13.03 13.07 13.52 14.72 15.79 15.77 16.01 16.17 16.43 16.46 16.83 17.24 18.68 18.85
    19.19 19.50 19.70 26.93 42.09 53.82 82.03 123.0 198.9 324.7 586.0 1113.4"""
A100 = {
    "allreduce": """34.73 34.66 35.00 35.60 34.83 34.53 34.56 34.94 36.07 35.42 35.92 35.91 36.18 36.65 37.82
        41.19 47.53 60.32 74.78 93.48 112.0 162.0 226.0 374.3 584.5 1162.2 2112.2""",
    "allgather": "72.95 77.28 100.7 123.5 167.7 265.8 379.7 698.6 1192.2",
    "alltoall": "87.42 89.61 96.44 121.1 160.4 237.5 396.8 633.6 1189.1",
}


def write_log(path, collective, times):
    """Writes the times in the layout of nccl-tests."""
    op, factor = ("sum", 2) if collective == "allreduce" else ("none", 1)
    lines = [f"# Collective test starting: {collective}_perf"]
    lines += [f"#  Rank {rank} Pid 1 on server device {rank}" for rank in range(RANKS)]
    times = [float(word) for word in times.split()]
    smallest = LARGEST >> (len(times) - 1)
    for doublings, time in enumerate(times):
        size = smallest << doublings
        rate = size / time / 1000
        measured = f"{time} {rate:.2f} {rate * factor * (RANKS - 1) / RANKS:.2f} 0"
        lines.append(f"{size} {size // 4} float {op} -1 {measured} {measured}")
    path.write_text("\n".join(lines) + "\n")
    return path


def fabriclab(*words):
    command = [sys.executable, "-m", "fabriclab", *map(str, words), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def h100(folder):
    log = write_log(folder / "h100.log", "allreduce", H100_ALLREDUCE)
    return {"H100 allreduce, fitted": fabriclab("calibrate", log, "nvlink", "--out", folder / "h100.yaml")}


def a100(folder):
    logs = {name: write_log(folder / f"{name}.log", name, times) for name, times in A100.items()}
    profile = folder / "a100.yaml"
    sweeps = {
        "A100 allreduce, fitted": fabriclab(
            "calibrate", logs.pop("allreduce"), "nvlink-a100", "--out", profile
        )
    }
    for name, log in logs.items():
        sweeps[f"A100 {name}, predicted"] = fabriclab("bench", name, profile, "--against", log, "-c0")
    return sweeps


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sweeps = h100(Path(scratch)) | a100(Path(scratch))
    print(*(f"{name}: {each['figures']}" for name, each in sweeps.items() if "figures" in each), sep="\n")
    print("| Size |", " | ".join(sweeps), "|\n|", " | ".join(["---"] * (1 + len(sweeps))), "|")
    columns = [[row for row in sweep["rows"] if row["size"] >= LARGE] for sweep in sweeps.values()]
    for rows in zip(*columns, strict=True):
        cells = (f"{row['time_us']:,.0f} for {row['log_time_us']:,.0f}: {row['error']:+.0%}" for row in rows)
        print(f"| {rows[0]['size'] // LARGE} MiB |", " | ".join(cells), "|")
    errors = [f"{sweep['mean_error_from_1MiB']:.1%}" for sweep in sweeps.values()]
    print("| Mean error |", " | ".join(errors), "|")
