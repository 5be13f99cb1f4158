"""An xPU that computes slowly, and one that adds wrongly."""

import numpy as np
import pytest

import fabriclab
from fabriclab import WrongResult
from fabriclab.model.speeds import Pace
from tests.nodes.llm.support import SMALL
from tests.support import EVERY_DEVICE, ROOT, fingerprint, returned, run


def slow(xpu="xpu1", speed=0.5, **when):
    return {"degrade": xpu, "set": {"speed": speed}, **when}


async def computing(xpu):
    await xpu.compute("100us")
    return round(xpu.now * 1e6, 6)


@pytest.mark.parametrize(
    ("faults", "end"),
    [
        ([slow()], 200),
        ([slow(speed="80%", standing=True)], 125),
        ([slow(at="40us")], 160),
        ([slow(at="40us", duration="30us")], 115),
        ([slow(at="40us", until="70us")], 115),
        ([slow(duration="10us", every="20us", times=3)], 115),
        ([slow(duration="10us", every="20us")], 135),
        ([slow(), slow(speed=0.25, at="20us", duration="40us")], 220),
        ([slow(duration="10us"), {"pause": "xpu1", "at": "5us", "duration": "200us"}], 205),
    ],
)
def test_computing_that_is_under_way_follows_each_change_of_speed(faults, end):
    assert returned(run(computing, 2, faults=faults, workers=0)) == [100, end]


def test_a_pace_agrees_with_stepping_through_its_speeds():
    speeds = np.random.default_rng(0).choice([0.25, 0.5, 1], 50)
    pace = Pace()
    for stretch, speed in enumerate(speeds):
        pace.set(100 * stretch, float(speed))
    done = np.cumsum(np.repeat(speeds, 100))
    for start, work in [(0, 7), (400, 900), (1200, 1500)]:
        before = done[start - 1] if start else 0
        assert pace.end_of(start, work) == np.searchsorted(done, before + work) + 1


JOBS = {
    "training": {"workload": "training", "size": "1KiB", "params": {"compute": "3ms"}},
    "inference": {"workload": "inference", "size": "1KiB", "params": {"compute": "3ms", "interval": "1us"}},
    "moe": {"workload": "moe", "params": {"compute": "1ms", "tokens": 4, "hidden": 16}},
    "llm": {"workload": "llm", "params": {"model": SMALL, "tflops": 0.0001, "global_batch": 2}},
    "trace": {
        "trace": ROOT / "examples/two_layers.txt",
        "params": {"size_scale": 2**-10, "compute_scale": 99},
        "ranks": 2,
    },
}


@pytest.mark.parametrize(
    "fidelity", ["flow", *(pytest.param(each, marks=pytest.mark.slow) for each in ("timing", "full"))]
)
@pytest.mark.filterwarnings("ignore:.*a group of one rank")
@pytest.mark.parametrize("job", JOBS)
def test_one_slow_xpu_holds_up_each_kind_of_job(job, fidelity):
    def time_with(*faults):
        return run(xpus=2, iters=2, fidelity=fidelity, faults=list(faults), workers=0, **JOBS[job]).time_us

    healthy = time_with()
    assert time_with(slow("xpu*")) == pytest.approx(2 * healthy, rel=0.05)
    # Half speed for a third of the healthy time costs half of that third, wherever the computing stood.
    passing = slow("xpu*" if job == "moe" else "xpu1", at=f"{healthy / 4}us", duration=f"{healthy / 3}us")
    assert time_with(passing) == pytest.approx(healthy * 7 / 6, rel=0.02)


@pytest.mark.parametrize("algo", ["ring", "tree", "halving-doubling"])
@pytest.mark.parametrize(
    ("dtype", "op"), [("fp32", "sum"), ("bf16", "max"), ("int8", "min"), ("uint8", "prod"), ("int32", "avg")]
)
def test_a_wrong_addition_is_found_by_the_check_of_the_result(algo, dtype, op):
    with pytest.raises(WrongResult):
        run(xpus=4, size=256, iters=1, algo=algo, dtype=dtype, op=op, faults=["miscompute=xpu0"], workers=0)


def test_a_slow_xpu_in_a_job_that_never_computes_is_warned_of():
    with pytest.warns(UserWarning, match="slowed nothing"):
        run(xpus=2, size=8, faults=[slow()], workers=0)


async def three_sums(xpu):
    sums = [await xpu.allreduce(np.ones(8, np.float32), algo="ring") for _ in range(3)]
    return [int((each != xpu.size).sum()) for each in sums]


def test_just_one_element_is_wrong_and_a_job_that_checks_nothing_is_warned():
    with pytest.warns(UserWarning, match="made an addition wrong, and no rank noticed"):
        result = run(three_sums, 3, faults=["miscompute=xpu1"], workers=0)
    assert returned(result) == [[1, 0, 0]] * 3
    assert not result.counters.get("crc_drops")


def test_an_xpu_that_leaves_the_adding_to_a_switch_gets_nothing_wrong():
    with pytest.warns(UserWarning, match="never fired: it gave no result"):
        assert run(xpus=3, size=256, algo="switch", faults=["miscompute=xpu1"], workers=0).ok


@pytest.mark.slow
def test_gray_failures_give_the_same_run_in_every_placement():
    faults = [
        slow(at="3us", duration="5us", every="9us"),
        "degrade=sw0,latency=1ns,at=2us,duration=20us",
        "degrade=sw1,latency=3us,buffer=9KiB,at=9us",
        "kill=manager,at=4us,duration=40us",
        "kill=sw0,at=30us,duration=5us",
    ]
    job = {"workload": "training", "size": "32KiB", "iters": 3, "faults": faults}
    shape = {"shape.xpus": 2, "shape.planes": 2}
    runs = [fabriclab.run("plain", set=shape, workers=workers, **job) for workers in (0, EVERY_DEVICE)]
    assert fingerprint(runs[0]) == fingerprint(runs[1])
