"""A job has recovered when its stall is over, and not when some step happens to end."""

import asyncio
import itertools

import numpy as np
import pytest

from tests.support import events, run

TWO_PLANES = {"shape.planes": 2}


async def steps(xpu):
    """Returns when each step ended. Only those that `params` names use the fabric."""
    ends = []
    for step in range(xpu.params.get("steps", 8)):
        if step in xpu.params.get("talking", range(100)):
            await xpu.allreduce(np.ones(2000, np.float32))
        await asyncio.sleep(xpu.params.get("long", {}).get(step, 2e-6))
        xpu.step()
        ends.append(xpu.now * 1e6)
    if xpu.params.get("closing"):
        await xpu.barrier()
    return ends


def ends_of(result):
    return np.max([rank.result for rank in result.ranks], axis=0)


def struck_late_in_step_2(fault, *more, check=True, **params):
    """The fault fires while that step only computes, half a microsecond before its end."""
    at = ends_of(run(steps, 3, set=TWO_PLANES, params=params))[2] - 0.5
    faults = [f"{fault},at={round(at * 1000)}ns", *more]
    return run(steps, 3, set=TWO_PLANES, params=params, faults=faults, check=check)


def recovered(result):
    return [event.time_us for event in events(result, "recovered")]


@pytest.mark.parametrize(
    ("fault", "params", "stalled_step"),
    [
        ("kill=sw0", {}, 3),
        ("flap=nic1-*,duration=15us", {}, 3),
        ("degrade=nic1-*,rate=1Gbps", {}, 3),
        ("flap=nic1-*,duration=15us", {"talking": [0, 1, 2, 6]}, 6),
        ("degrade=nic1-*,rate=1Gbps", {"talking": [6]}, 6),
        # A stall of a tenth of a step still dwarfs the half microsecond that was left of the step before.
        ("flap=nic1-*,duration=15us", {"long": dict.fromkeys(range(8), 200e-6)}, 3),
        # A step that is long by itself, once the fault has been dealt with, is not its stall.
        ("kill=sw0", {"steps": 40, "long": {35: 500e-6}}, 3),
    ],
)
def test_the_step_that_stalled_is_the_one_that_counts(fault, params, stalled_step):
    result = struck_late_in_step_2(fault, **params)
    assert recovered(result) == pytest.approx([ends_of(result)[stalled_step]])


def test_a_fault_that_stalls_nothing_is_over_with_the_step_under_way():
    result = struck_late_in_step_2("flap=nic1-sw0,duration=100ns")
    assert recovered(result) == pytest.approx([ends_of(result)[2]])


def test_a_stall_after_the_last_step_lasts_until_the_job_ends():
    result = struck_late_in_step_2("flap=nic1-*,duration=15us", steps=3, closing=True)
    assert [(each.time_us, each.what) for each in events(result, "recovered")] == [
        (result.time_us, "the job has ended")
    ]


def test_a_job_that_the_fault_brings_down_has_not_recovered():
    result = struck_late_in_step_2("kill=xpu1", check=False)
    assert not result.ok and len(result.steps_us) == 3 and recovered(result) == []


def test_each_fault_has_its_own_stall():
    result = struck_late_in_step_2("flap=nic1-*,duration=5us", "pause=xpu2,step=20,duration=300us", steps=24)
    assert recovered(result) == pytest.approx(ends_of(result)[[3, 20]])


def test_a_repeat_that_stalls_the_job_counts_though_the_first_firing_did_not():
    params = {"steps": 60, "talking": [51]}
    result = run(steps, 3, params=params, faults=["flap=nic1-sw0,at=1us,duration=15us,every=100us,times=2"])
    assert recovered(result) == pytest.approx(ends_of(result)[[0, 51]])


def test_of_two_stalled_steps_the_first_ends_the_stall():
    job = {"collective": "alltoall", "size": "32KiB", "iters": 6, "ranks": 8}
    fabric = {"shape.kind": "leaf-spine", "shape.xpus_per_leaf": 4, "shape.spines": 2}
    healthy = list(itertools.accumulate(run(set=fabric, **job).steps_us))
    result = run(set=fabric, faults=[f"kill=spine0,at={round(healthy[2] * 1000) - 300}ns"], **job)
    stall = max(result.steps_us) - result.steps_us[0]
    assert stall > 10
    assert stall <= recovered(result)[0] - result.faults[0].fired_us < 2 * stall
