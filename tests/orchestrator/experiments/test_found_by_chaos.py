"""Each is a shrunk run on which a campaign found a bug of ours."""

import asyncio

import numpy as np
import pytest

import fabriclab
from fabriclab.orchestrator.experiments.chaos.trial import try_out
from fabriclab.orchestrator.run.launch import RunOptions

FOUND = {
    "a restarted NIC took an acknowledgement that was meant for the dead one": {
        "set": {"manager.detect": "1us", "manager.converge": "4us"},
        "job": {"program": "programs/elastic.py", "ranks": 5},
        "faults": ["flap=nic2-sw0,duration=8618ns,at=550ns", "kill=xpu0,duration=542ns,at=8157ns"],
    },
    "a window that opened on some ranks only gave AccessError, which hid the death": {
        "set": {"manager.detect": "1us", "manager.converge": "1us"},
        "job": {"program": "programs/memory.py", "ranks": 6},
        "faults": ["kill=nic3,at=6740ns"],
    },
    "engines kept their reductions when the last rank was killed": {
        "set": {"shape.planes": 3, "shape.parallel": 2},
        "job": {"program": "programs/elastic.py", "ranks": 2},
        "faults": ["kill=xpu1,at=1471ns", "kill=nic0,at=7438ns"],
    },
}


@pytest.mark.parametrize("bug", FOUND)
def test_it_is_mended(bug):
    trial = try_out({"topology": "plain", **FOUND[bug]}, RunOptions(seed=None, workers=0))
    assert trial.violation is None and not trial.outcome.result.warnings


@pytest.mark.slow
def test_frames_from_before_a_restart_do_not_set_the_count_of_a_cable_that_retries():
    job = {"program": "programs/groups.py", "ranks": 8}
    drill = {"topology": "ualink-racks", "set": {"transport.paths": "pinned", "switch.reduce_slots": 5}}
    drill |= {"job": job, "faults": ["restart=spine0,at=217053ns"], "seed": 448551102}
    trial = try_out(drill, RunOptions(seed=None, workers=0))
    assert trial.violation is None and not trial.outcome.result.warnings


@pytest.mark.parametrize("fault", ["kill=xpu1", "kill=xpu1,duration=5us", "restart=nic1"])
@pytest.mark.parametrize("wait", ["wait_until", "recv_any"])
def test_a_wait_for_anyone_names_a_dead_rank_also_if_its_xpu_has_come_back(wait, fault):
    async def main(xpu):
        flags = await xpu.window(np.zeros(1, np.int64))
        if xpu.rank:
            await asyncio.sleep(1)
        try:
            await (xpu.recv_any() if wait == "recv_any" else flags.wait_until(0, "==", 1))
        except fabriclab.PeerUnreachable as error:
            return list(error.ranks)

    result = fabriclab.run("plain", main, ranks=2, faults=[f"{fault},at=50us"], check=False)
    assert result.ranks[0].result == [1]


def test_a_round_trip_measured_across_a_pause_leaves_time_to_ask_again_before_giving_up():
    keys = {"links.corrupt": 0.03, "links.reorder": 0.2, "transport.recovery": "go-back-n"}
    keys |= {"qos.classes": [{}, {"match": "nic0", "priority": 1}], "manager.detect": "200ns"}
    keys |= {"shape.kind": "leaf-spine", "shape.spines": 2, "shape.xpus_per_leaf": 2}
    faults = ["down=leaf0->spine1,at=147849ns", "pause=spine0,duration=4ms,at=58981ns"]
    drill = {"topology": "plain", "set": keys, "job": {"program": "programs/groups.py", "ranks": 3}}
    trial = try_out(drill | {"faults": faults, "seed": 833187846}, RunOptions(seed=None, workers=0))
    assert trial.violation is None and not trial.outcome.result.warnings


@pytest.mark.parametrize("spine", ["spine0", "spine1"])
def test_pinned_paths_find_a_way_there_and_back_around_a_spine_that_stands_still(spine):
    keys = {"transport.paths": "pinned", "shape.kind": "leaf-spine", "shape.spines": 2}
    keys |= {"shape.xpus_per_leaf": 3, "shape.parallel": 2}
    faults = [f"pause={spine},duration=30ms,at=0us"]
    job = {"collective": "alltoall", "algo": "direct", "size": "1KiB"}
    assert fabriclab.run("plain", set=keys, faults=faults, **job).time_us < 5000


TWO_TIERS = {"shape.kind": "leaf-spine", "shape.spines": 2, "shape.xpus_per_leaf": 2}
CABLES = ["nic0-a", "nic1-b", "a-b", "a-top", "b-top"]
TRIANGLE = {
    "kind": "custom",
    "xpus": 2,
    "switches": ["a", "b", "top"],
    "cables": [{"endpoints": each.split("-")} for each in CABLES],
}
STALLS = {
    "trimmed headers filled a thin link, and no data ever crossed it": {
        "set": TWO_TIERS
        | {
            "transport.paths": "ecmp",
            "switch.trim": True,
            "switch.buffer": 8320,
            "overrides": [{"match": "leaf3-spine1", "set": {"rate": "1Gbps"}}],
        },
        "job": {"collective": "combine", "algo": "direct", "size": 24576},
        "seed": 809640324,
    },
    "link retry left so little of a long cable that its peer was given up": {
        "set": {
            "links.loss": 0.1,
            "links.retry": True,
            "overrides": [{"match": "nic4-sw0", "set": {"delay": "250us"}}],
        },
        "job": {"collective": "alltoall", "ranks": 5, "size": "2000KiB"},
    },
    "the replay timer grew with each replay, until probes alone filled the cable": {
        "set": {"links.reorder": 0.02, "switch.buffer": "32KiB", "links.retry": True, "transport.burst": 2},
        "job": {
            "collective": "combine",
            "algo": "switch",
            "size": 98304,
            "iters": 2,
            "dtype": "fp64",
            "ranks": 7,
        },
        "faults": [
            "degrade=nic3-sw0,loss=30%,at=53084ns",
            "degrade=nic2-sw0,corrupt=20%,duration=5952ns,at=60916ns",
            "flap=sw0-nic1,duration=2530ns,every=5061ns,times=7,at=51940ns",
        ],
        "seed": 146975875,
    },
    "nobody routed round a storm on the shortest path": {
        "set": {"shape": TRIANGLE, "links.flow_control": "pfc"},
        "job": {"size": "64KiB", "algo": "ring"},
        "faults": ["degrade=a->b,storm=true"],
    },
}


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=[] if "storm" in bug else pytest.mark.slow) for bug in STALLS]
)
def test_a_job_that_stalled_now_ends(bug):
    trial = try_out(
        {"topology": "plain", "time_limit": "1s", **STALLS[bug]}, RunOptions(seed=None, workers=0)
    )
    assert trial.violation is None and trial.outcome.result.ok
