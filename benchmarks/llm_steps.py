"""Predicts measured training steps and MoE layers, and prints the tables of docs/validation.md.

The measurements are not part of fabriclab. STEPS has the columns suite, model, gpu, gpus, seq, tp, pp, cp,
dp, vp, micro_batch, global_batch, recompute and step_s. MOE has nodes, hidden, tokens, topk, experts,
dispatch_us and combine_us. docs/validation.md names their sources.
"""

import argparse
import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import fabriclab

GPUS_PER_SERVER = 8
# The mean error that each suite may have.
BOUNDS = {"dgxc": 0.10, "mpt": 0.10, "megatron": 0.15}


def gpt(layers, hidden, heads, vocab):
    shape = {"layers": layers, "hidden": hidden, "heads": heads, "ffn": 4 * hidden, "vocab": vocab}
    return shape | {"gated": False, "tied": True}


MODELS = {
    "llama3.1-8b": "llama3-8b",
    "llama3.1-70b": "llama3-70b",
    "gpt3-175B": "gpt3-175b",
    "megatron-22B": gpt(48, 6144, 64, 51200),
    "mpt-7b": gpt(32, 4096, 32, 50368),
    "mpt-13b": gpt(40, 5120, 40, 50368),
}
RECOMPUTE = {"": "none", "False": "none", "True": "full", "full": "full", "seqsel": "selective"}
# NeMo, which ran the dgxc rows, shards the optimiser.
ZERO = {"dgxc": 1, "mpt": 3, "megatron": 0}


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def step_seconds(row, tflops):
    params = {key: int(row[key]) for key in ("seq", "tp", "pp", "cp", "dp", "micro_batch", "global_batch")}
    params |= {
        "model": MODELS[row["model"]],
        "vp": int(row["vp"]) if row["vp"].isdecimal() else 1,
        "zero": ZERO[row["suite"]],
        "recompute": RECOMPUTE[row["recompute"]],
        "sequence_parallel": row["suite"] != "megatron" or row["recompute"] == "seqsel",
        "tflops": tflops,
    }
    topology = "dgx-a100" if row["gpu"] == "A100" else "dgx-h100"
    keys = {"shape.xpus": int(row["gpus"])}
    return fabriclab.run(topology, set=keys, workload="llm", params=params, fidelity="flow").time_us / 1e6


def fitted_tflops(row):
    """A step's time is nearly linear in the inverse of the rate, so a few secants find it."""
    wanted = float(row["step_s"])
    points = [(1 / tflops, step_seconds(row, tflops)) for tflops in (200, 500)]
    while abs(points[-1][1] / wanted - 1) > 1e-4 and len(points) < 8:
        (x0, y0), (x1, y1) = points[-2:]
        x = x1 + (wanted - y1) * (x1 - x0) / (y1 - y0)
        points.append((x, step_seconds(row, 1 / x)))
    return 1 / points[-1][0]


def series_of(rows):
    """The rows that share one fit. The first has the fewest GPUs, and is the one that is fitted."""
    series = defaultdict(list)
    for row in rows:
        setting = (row["seq"], row["recompute"]) if row["suite"] == "mpt" else ()
        series[row["suite"], row["model"], *setting].append(row)
    return [sorted(own, key=lambda row: int(row["gpus"])) for own in series.values() if len(own) > 1]


def print_steps(path):
    """Says whether every series kept to its bound."""
    print("| Suite | Model | Fitted on | `tflops` | Predicted | Mean error | Worst |\n|" + " --- |" * 7)
    is_within = True
    for fitted, *others in series_of(rows_of(path)):
        tflops = fitted_tflops(fitted)
        errors = [step_seconds(row, tflops) / float(row["step_s"]) - 1 for row in others]
        mean = statistics.fmean(map(abs, errors))
        is_within &= mean <= BOUNDS[fitted["suite"]]
        predicted = f"{others[0]['gpus']} to {others[-1]['gpus']} GPUs"
        if fitted["suite"] == "megatron":
            predicted = "Sequence parallel, recompute selective"
        cells = [
            fitted["suite"],
            fitted["model"],
            f"{fitted['gpus']} GPUs, recompute {RECOMPUTE[fitted['recompute']]}",
            f"{tflops:.0f}",
            predicted,
            f"{mean:.1%}",
            f"{max(errors, key=abs):+.1%}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return is_within


def layer_us(row, algo):
    """The `moe` workload has one type for both calls, and the measured dispatch is in FP8.

    Dispatch and combine take about as long as each other, so this is the mean of a layer in BF16 and of one
    whose tokens have half the bytes.
    """
    params = {"tokens": row["tokens"], "top_k": row["topk"], "experts": row["experts"]}
    keys = {"shape.xpus": GPUS_PER_SERVER * int(row["nodes"])}
    return statistics.fmean(
        fabriclab.run(
            "dgx-h100",
            set=keys,
            workload="moe",
            params=params | {"hidden": hidden},
            algo=algo,
            fidelity="flow",
        ).time_us
        for hidden in (int(row["hidden"]), int(row["hidden"]) // 2)
    )


def print_layers(path):
    ranges = {"Up to 16 tokens": range(17), "24 to 128": range(17, 129), "More": range(129, 2**20)}
    print("| Servers | `--algo` |", " | ".join(ranges), "| All |\n|" + " --- |" * (3 + len(ranges)))
    by_nodes = defaultdict(list)
    for row in rows_of(path):
        by_nodes[row["nodes"]].append(row)
    for nodes, rows in by_nodes.items():
        for algo in (None, "direct"):
            errors = [
                (
                    int(row["tokens"]),
                    layer_us(row, algo) / (float(row["dispatch_us"]) + float(row["combine_us"])) - 1,
                )
                for row in rows
            ]
            cells = [
                f"{statistics.fmean(error for tokens, error in errors if tokens in own):+.0%}"
                for own in ranges.values()
            ]
            cells.append(f"{statistics.fmean(abs(error) for _, error in errors):.0%}")
            print(f"| {nodes} | {f'`{algo}`' if algo else 'Left out'} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=Path, metavar="STEPS")
    parser.add_argument("moe", type=Path, metavar="MOE", nargs="?")
    asked = parser.parse_args()

    is_within = print_steps(asked.steps)
    if asked.moe:
        print()
        print_layers(asked.moe)
    if not is_within:
        sys.exit("a series is beyond its bound")


if __name__ == "__main__":
    main()
