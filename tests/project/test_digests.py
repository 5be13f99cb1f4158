"""Pinned digests, which show that a change to the code has changed no run.

They prove nothing right. After a change to the model, `python -m tests.project.test_digests` pins them anew.
"""

import json
import warnings
from pathlib import Path

import pytest

import fabriclab
from tests.support import ROOT

PINNED = Path(__file__).with_name("digests.json")
EXAMPLES = ROOT / "examples"
PROGRAMS = ROOT / "drills/programs"
LOSSY = {"links.loss": 0.03, "links.retry": False}
HOSTILE = LOSSY | {
    "links.corrupt": 0.02,
    "links.duplicate": 0.03,
    "links.reorder": 0.05,
    "links.jitter": "50ns",
}
JOBS = {
    "a switch allreduce through a flap": (
        "upn512",
        {"set": LOSSY, "faults": ["flap=nic3-sw0,at=1us,duration=3us"], "size": "64KiB"},
    ),
    "a dead plane": (
        "upn512",
        {"set": {"shape.planes": 2}, "size": "32KiB", "iters": 4, "faults": ["kill=sw0,step=1,after=1us"]},
    ),
    "link retry and FEC": (
        "upn512",
        {"set": {"links.ber": 1.2e-3}, "collective": "allgather", "size": "64KiB"},
    ),
    "two tiers of engines": (
        "infiniband",
        {"size": "64KiB", "dtype": "bf16", "op": "avg", "faults": ["restart=spine0,at=3us"]},
    ),
    "DCQCN and PFC": (
        "rocev2",
        {"workload": "incast", "size": "256KiB", "set": {"switch.pause_above": "32KiB"}},
    ),
    "a storm": (
        "rocev2",
        {
            "algo": "ring",
            "size": "64KiB",
            "set": {"qos.watchdog": "20us"},
            "faults": ["degrade=nic1->leaf0,storm=true,duration=60us"],
        },
    ),
    "NSCC and trimming": ("uec", {"workload": "incast", "size": "256KiB", "set": {"switch.buffer": "64KiB"}}),
    "RCCC": (
        "uec",
        {
            "workload": "permutation",
            "size": "128KiB",
            "set": {"transport.congestion": "rccc"},
            "faults": ["blackhole=spine1"],
        },
    ),
    "HPCC": ("plain", {"flows": EXAMPLES / "incast.csv", "set": {"transport.congestion": "hpcc"}}),
    "TCP": (
        "tcp",
        {"collective": "broadcast", "size": "128KiB", "root": 2, "faults": ["drop=nic2->leaf0,nth=3"]},
    ),
    "a user's controller": (
        "htsim",
        {
            "collective": "alltoall",
            "ranks": 6,
            "size": "96KiB",
            "set": {"transport.congestion": str(EXAMPLES / "delay_controller.py")},
        },
    ),
    "flits and credits": ("ualink", {"program": PROGRAMS / "memory.py", "ranks": 3}),
    "software costs": ("nvlink", {"workload": "training", "size": "64KiB", "iters": 2}),
    "rails": ("hpn", {"set": {"shape.xpus": 16}, "size": "64KiB", "faults": ["down=nic0-tor0,at=2us"]}),
    "a torus": (
        "torus",
        {"collective": "reduce_scatter", "size": "64KiB", "faults": ["pause=r1,at=1us,duration=5us"]},
    ),
    "MoE": ("sue", {"workload": "moe", "params": {"tokens": 4, "hidden": 64, "skew": 1}}),
    "groups on hostile wires": ("plain", {"program": PROGRAMS / "groups.py", "ranks": 4, "set": HOSTILE}),
    "a spare": (
        "plain",
        {"program": PROGRAMS / "elastic.py", "ranks": 4, "spares": 1, "faults": ["kill=xpu2,step=2"]},
    ),
    "a user's algorithm": (
        "plain",
        {"algo": EXAMPLES / "one_shot.py", "size": "4KiB", "ranks": 4, "iters": 2, "set": LOSSY},
    ),
    "two jobs": (
        EXAMPLES / "two_racks.yaml",
        {
            "job": {
                "jobs": [
                    {
                        "name": "noise",
                        "workload": "permutation",
                        "size": "16KiB",
                        "xpus": [0, 1, 4],
                        "background": True,
                    },
                    {
                        "name": "serve",
                        "workload": "inference",
                        "iters": 2,
                        "xpus": [3, 7],
                        "reserve": {"priority": 7},
                    },
                ]
            }
        },
    ),
    "bursts": (
        "plain",
        {"size": "1MiB", "ranks": 3, "algo": "halving-doubling", "set": {"transport.burst": "auto"}},
    ),
    "swapped cables and random failures": (
        "infiniband",
        {
            "algo": "tree",
            "size": "16KiB",
            "iters": 3,
            "faults": ["miswire=[nic0-leaf0,nic4-leaf1]", "fail=leaf*-spine*,mtbf=20us,mttr=5us"],
        },
    ),
    "a partition that ends in errors": (
        "plain",
        {"size": "8KiB", "ranks": 3, "set": {"transport.give_up": "100us"}, "faults": ["partition=xpu1"]},
    ),
    "a switch that miscomputes": ("plain", {"size": "8KiB", "ranks": 3, "faults": ["miscompute=sw0"]}),
}


def digest_of(name):
    topology, options = JOBS[name]
    return fabriclab.run(topology, seed=5, check=False, **options).digest


@pytest.mark.parametrize("name", JOBS)
def test_a_run_has_its_pinned_digest(name):
    assert digest_of(name) == json.loads(PINNED.read_text())[name]


if __name__ == "__main__":
    warnings.simplefilter("error")
    PINNED.write_text(json.dumps({name: digest_of(name) for name in JOBS}, indent=2) + "\n")
