"""Runs htsim's cases on the `htsim` topology, and prints the table of docs/validation.md.

The reference figures are from htsim_uec of ultraethernet/uet-htsim at commit 40ccb052, over 3 to 20 seeds.
"""

import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import fabriclab

MIB = 2**20
RCCC = {"transport.congestion": "rccc"}
ECMP = {"transport.paths": "ecmp"}
HOSTS_32 = {"shape.xpus": 32, "shape.xpus_per_leaf": 8, "shape.spines": 8}
HOSTS_128 = {"shape.xpus": 128, "shape.xpus_per_leaf": 16, "shape.spines": 16}
SHIFT = [(host, (host + 8) % 32, 2 * MIB) for host in range(32)]
ALL_TO_ALL = [(host, (host + shift) % 16, MIB // 4) for host in range(16) for shift in range(1, 16)]


class Case(NamedTuple):
    flows: list
    changes: dict
    # When htsim's last flow ends on average, in us; the range for ours; and the frames that it resends.
    theirs: float
    bounds: tuple
    resent: float
    seeds: int = 1


def within(share, flows, changes, *, theirs, resent, seeds=1):
    """A case in which our time may differ from theirs by this share."""
    bounds = (theirs * (1 - share), theirs * (1 + share))
    return Case(flows, changes, theirs=theirs, bounds=bounds, resent=resent, seeds=seeds)


def incast(senders, size):
    return [(host, 0, size) for host in senders]


CASES = {
    "One flow, 4 KiB": within(0.03, [(0, 15, 4096)], {}, theirs=9.352, resent=0),
    "One flow, 2 MiB": within(0.03, [(0, 15, 2 * MIB)], {}, theirs=179.412, resent=0),
    "One flow, 2 MiB, RCCC": within(0.03, [(0, 15, 2 * MIB)], RCCC, theirs=180.716, resent=0),
    "Incast of 4": within(0.1, incast(range(12, 16), 2 * MIB), {}, theirs=699.859, resent=115.2, seeds=5),
    "Incast of 15, RCCC": within(
        0.1, incast(range(1, 16), 2 * MIB), RCCC, theirs=2584.723, resent=401.5, seeds=3
    ),
    "Incast of 127": within(0.1, incast(range(1, 128), MIB), HOSTS_128, theirs=11368.03, resent=104653.2),
    "All-to-all of 16": within(0.1, ALL_TO_ALL, {}, theirs=332.553, resent=0, seeds=3),
    # From their even spraying less 3%, to their slowest seed with hashed spraying.
    "Permutation of 32, sprayed": Case(
        SHIFT, HOSTS_32, theirs=180.244, bounds=(0.97 * 180.244, 224.128), resent=0, seeds=3
    ),
    "Permutation of 32, ECMP": Case(
        SHIFT, HOSTS_32 | ECMP, theirs=587.31, bounds=(356.106, 719.45), resent=358.9, seeds=10
    ),
}


def measure(case):
    """The means over seeds of when the last flow ends, and of the frames resent."""
    with tempfile.TemporaryDirectory() as folder:
        flows = Path(folder, "flows.csv")
        flows.write_text("src,dst,size\n" + "".join(f"{src},{dst},{size}\n" for src, dst, size in case.flows))
        results = [
            fabriclab.run("htsim", flows=flows, set=case.changes, seed=seed) for seed in range(case.seeds)
        ]
    ends = [max(flow.end_us for flow in result.flows) for result in results]
    return statistics.fmean(ends), statistics.fmean(result.counters.retransmitted for result in results)


def main(words):
    cases = {name: case for name, case in CASES.items() if all(word in name for word in words)}
    print("| Case | htsim (us) | Ours (us) | Difference | Allowed (us) | Resent: htsim | Ours |")
    print("| --- " * 7 + "|")
    with ProcessPoolExecutor() as pool:
        for (name, case), (end, resent) in zip(cases.items(), pool.map(measure, cases.values()), strict=True):
            allowed = "{:,.1f} to {:,.1f}".format(*case.bounds)
            times = f"{case.theirs:,.2f} | {end:,.2f} | {end / case.theirs - 1:+.1%} | {allowed}"
            print(f"| {name} | {times} | {case.resent:,.0f} | {resent:,.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
