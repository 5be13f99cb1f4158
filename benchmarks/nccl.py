"""Holds `library: nccl` against measured sweeps, for the table and the plots of docs/validation.md.

    python benchmarks/nccl.py errors FILE.csv ... [--plot FILE.png] [--fidelity flow]
    python benchmarks/nccl.py fit FILE.csv ...       the figures of orchestrator/topology/keys/nccl.yaml

The files have the columns system, nodes, gpus, collective, bytes, time_us and nccl, the library's version.
Where they also have inplace_us the lesser time counts, since a sweep's first rows can be warm-up.
docs/validation.md names the sources of the systems below. `--plot` needs matplotlib.
"""

import argparse
import csv
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import fabriclab
from fabriclab.model.fidelity import Fidelity
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.orchestrator.experiments.bench.against import Against, changed
from fabriclab.orchestrator.experiments.bench.library_fit import fit_library
from fabriclab.orchestrator.experiments.bench.nccl_log import read_log
from fabriclab.orchestrator.experiments.bench.sweep import SweepRequest
from fabriclab.orchestrator.topology.loading.load import load_topology

MIB = 2**20
# Two servers of eight B200s: NVLink 5 has twice the rate, and the rails are RoCE.
B200 = {"nccl.gpu": "b200", "scale_up.links.rate": "1800Gbps", "profile": "rocev2"}
MACHINES = {
    "a100_sxm": ("dgx-a100", {}),
    "h100_sxm": ("dgx-h100", {}),
    "nebius-h100-ib400": ("dgx-h100", {}),
    "h100-cnode01": ("dgx-h100", {}),
    "azure-a100-ib200": ("dgx-a100", {}),
    "gcp-a4-b200-roce": ("dgx-h100", B200),
}
# The sweeps that the bundled figures are fitted to, each as its system and version. The rest are predictions.
FITTED = {("a100_sxm", "2.27.3"), ("h100_sxm", "2.27.3"), ("nebius-h100-ib400", "")}
FITTED_COLLECTIVES = ("allreduce", "allgather", "alltoall")


class Sweep(NamedTuple):
    system: str
    version: str
    nodes: int
    gpus: int
    collective: str

    @property
    def is_fitted(self):
        return (self.system, self.version) in FITTED and self.collective in FITTED_COLLECTIVES


def read_sweeps(paths):
    """Gives the times of each sweep, by size."""
    sweeps = defaultdict(dict)
    for path in paths:
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                if row["collective"] in COLLECTIVES:
                    sweep = Sweep(
                        row["system"], row["nccl"], int(row["nodes"]), int(row["gpus"]), row["collective"]
                    )
                    times = [float(row[column]) for column in ("time_us", "inplace_us") if row.get(column)]
                    sweeps[sweep][int(row["bytes"])] = min(times)
    return sweeps


def write_log(folder, sweep, times):
    """In the layout of nccl-tests."""
    kind = COLLECTIVES[sweep.collective]
    lines = [f"# Collective test starting: {sweep.collective}_perf"]
    for rank in range(sweep.gpus):
        lines.append(f"#  Rank {rank} Pid {rank} on server{rank * sweep.nodes // sweep.gpus} device 0")
    for size, time in times.items():
        rate = size / time / 1000
        measured = f"{time} {rate:.2f} {rate * kind.bus_factor(sweep.gpus):.2f} 0"
        count = size // 2 // (sweep.gpus if kind.is_chunked else 1)
        lines.append(f"{size} {count} half {'sum' if kind.reduces else 'none'} -1 {measured} {measured}")
    path = folder / f"{'-'.join(map(str, sweep))}.log"
    path.write_text("\n".join(lines) + "\n")
    return path


def fit(logs):
    """The H100's sweeps also give the network's figures. The wires stay as they are bundled."""
    for name in ("dgx-h100", "dgx-a100"):
        topology = load_topology(name)
        own = [sweep for sweep in logs if sweep.is_fitted and MACHINES[sweep.system][0] == name]
        requests = [SweepRequest(sweep.collective, checked="0", fidelity=Fidelity.FLOW) for sweep in own]
        against = [
            Against(read_log(logs[sweep]), request, changed(topology, {"shape.xpus": sweep.gpus}))
            for sweep, request in zip(own, requests, strict=True)
        ]
        found = fit_library(against, with_wires=False)
        print(name, *(f"  {key}: {value}" for key, value in (found.figures | found.untold).items()), sep="\n")


def predict(sweep, log, fidelity):
    topology, keys = MACHINES[sweep.system]
    keys = keys | {"shape.xpus": sweep.gpus}
    return fabriclab.bench(
        sweep.collective, topology, against=log, set=keys, fidelity=fidelity, workers=0
    ).rows


def mean_error(rows):
    return f"{statistics.fmean(abs(row.error) for row in rows):.1%}" if rows else ""


def print_errors(rows_of):
    groups = defaultdict(list)
    for sweep, rows in rows_of.items():
        groups[sweep.system, sweep.nodes, "fitted" if sweep.is_fitted else "held out"] += rows
    groups["Both `_sxm` systems", "1", "both"] = [
        row for sweep, rows in rows_of.items() if sweep.system.endswith("_sxm") for row in rows
    ]
    groups["All of h100-cnode01", "1, 10", "held out"] = [
        row for sweep, rows in rows_of.items() if sweep.system == "h100-cnode01" for row in rows
    ]
    print("| System | Servers | Rows | Use | Under 1 MiB | From 1 MiB | All |\n|" + " --- |" * 7)
    for (system, servers, use), rows in groups.items():
        small = [row for row in rows if row.size < MIB]
        large = [row for row in rows if row.size >= MIB]
        errors = " | ".join(map(mean_error, (small, large, rows)))
        print(f"| {system} | {servers} | {len(rows)} | {use} | {errors} |")


def plot(rows_of, path):
    import matplotlib.pyplot as plt

    panels = defaultdict(dict)
    for sweep, rows in rows_of.items():
        # One version of the library stands for each machine.
        if sweep.version in ("", "2.27.3") or sweep.system != "h100_sxm":
            panels[sweep.system][sweep] = rows
    figure, axes = plt.subplots(2, 3, figsize=(13, 8), layout="constrained")
    for chart, (system, sweeps) in zip(axes.flat, panels.items(), strict=False):
        for sweep, rows in sweeps.items():
            sizes = [row.size for row in rows]
            label = f"{sweep.collective}, {sweep.gpus} on {sweep.nodes}"
            (line,) = chart.plot(sizes, [row.time_us for row in rows], linewidth=1, label=label)
            chart.plot(sizes, [row.log_time_us for row in rows], ".", color=line.get_color(), markersize=4)
        chart.set(title=system, xscale="log", yscale="log", xlabel="bytes", ylabel="us")
        chart.legend(fontsize=7, title="GPUs on servers", title_fontsize=7)
    figure.suptitle("Lines are the bundled topologies at flow, with no calibration. Dots are measured.")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["errors", "fit"])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--fidelity", default="flow")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measured = read_sweeps(arguments.files)
        logs = {sweep: write_log(Path(scratch), sweep, times) for sweep, times in measured.items()}
        if arguments.action == "fit":
            fit(logs)
        else:
            predicted = {sweep: predict(sweep, log, arguments.fidelity) for sweep, log in logs.items()}
            print_errors(predicted)
            if arguments.plot:
                plot(predicted, arguments.plot)
