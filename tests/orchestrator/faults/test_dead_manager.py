"""While the manager is dead nothing is rerouted, announced or decided, and no job hangs on it."""

import numpy as np
import pytest

from fabriclab import Deadlock, PeerUnreachable
from tests.support import LEAF_SPINE, PLANES, events, returned, run

TIMES = {"manager.detect": "10us", "manager.converge": "20us"}
# Connections keep to one path, which only new routes can move off a dead spine.
PINNED = LEAF_SPINE | TIMES | {"transport.paths": "ecmp", "transport.give_up": "1ms"}
JOB = {"xpus": 6, "collective": "alltoall", "size": "24KiB", "iters": 2, "workers": 0}


def times_of(result, kind):
    return [event.time_us for event in events(result, kind)]


async def idle(xpu):
    await xpu.compute("300us")


def test_a_healthy_fabric_does_not_miss_it():
    assert run(set=PINNED, faults=["kill=manager"], **JOB).digest == run(set=PINNED, **JOB).digest


@pytest.mark.parametrize(
    ("faults", "heard", "rerouted"),
    [
        ([], [15], [35]),
        (["kill=manager"], [], []),
        (["kill=manager,duration=100us"], [100], [120]),
        (["kill=manager,until=100us"], [100], [120]),
        (["kill=manager", "restart=manager,at=100us"], [100], [120]),
        (["kill=manager,at=20us,duration=80us"], [15], [100]),
    ],
)
def test_routes_change_only_once_it_is_back(faults, heard, rerouted):
    result = run(idle, 2, set=PLANES | TIMES, faults=["down=nic0-sw0,at=5us", *faults], workers=0)
    assert (times_of(result, "detected"), times_of(result, "rerouted")) == (heard, rerouted)


def test_a_flap_that_came_and_went_while_it_was_dead_moves_no_route():
    faults = ["kill=manager,duration=200us", "flap=nic0-sw0,duration=20us,every=50us,times=3"]
    result = run(idle, 2, set=PLANES | TIMES | {"manager.damping": "60us"}, faults=faults, workers=0)
    assert not events(result, "rerouted") and not events(result, "damped")


@pytest.mark.parametrize(("order", "reroutes"), [(1, 1), (-1, 0)])
def test_it_knows_just_the_standing_faults_that_come_before_its_death(order, reroutes):
    faults = ["kill=sw0,standing=true", "kill=manager,standing=true"][::order]
    assert len(events(run(idle, 2, set=PLANES, faults=faults, workers=0), "rerouted")) == reroutes


@pytest.mark.parametrize("fidelity", ["full", "flow"])
@pytest.mark.parametrize("victim", ["xpu1", "sw0"])
def test_a_job_that_needs_it_ends_with_an_error_that_names_it(victim, fidelity):
    job = {"xpus": 3, "algo": "switch", "size": "64KiB", "iters": 9, "fidelity": fidelity, "workers": 0}
    faults = ["kill=manager", f"kill={victim},at=3us", "flap=nic2-sw1,duration=1us,every=1ms"]
    with pytest.raises(PeerUnreachable, match="the manager is dead"):
        run(set=PLANES, faults=faults, **job)


@pytest.mark.parametrize("fidelity", ["full", "flow"])
def test_a_reduction_that_lost_its_engine_ends_once_the_manager_is_back(fidelity):
    faults = ["kill=manager,duration=2ms", "restart=sw0,at=3us"]
    result = run(xpus=3, algo="switch", size="64KiB", iters=9, fidelity=fidelity, faults=faults, workers=0)
    assert 2000 < result.time_us < 2200


async def shrinking(xpu):
    try:
        await xpu.compute("10us")
        await xpu.allreduce(np.ones(4), algo="direct")
    except PeerUnreachable:
        group = await xpu.shrink()
        return group.size, xpu.now * 1e6


@pytest.mark.parametrize("death", ["duration=1s", "duration=1s,every=1.00000001s"])
def test_a_shrink_waits_for_its_restart(death):
    result = run(shrinking, 3, faults=[f"kill=manager,{death}", "kill=xpu2,at=1us"], workers=0)
    for size, time_us in returned(result)[:2]:
        assert size == 2 and 1e6 < time_us < 4e6


def test_a_shrink_fails_if_no_restart_is_planned():
    with pytest.raises(PeerUnreachable, match=r"the manager is dead.* waits in shrink"):
        run(shrinking, 3, faults=["kill=manager", "kill=xpu2,at=1us"], workers=0)


@pytest.mark.parametrize("death", ["", ",duration=1y", ",duration=1us,every=2us"])
def test_a_programs_own_deadlock_is_not_blamed_on_it(death):
    with pytest.raises(Deadlock):
        run(lambda xpu: xpu.recv(1 - xpu.rank), 2, faults=[f"kill=manager{death}"], workers=0)


def test_a_drain_waits_for_it_and_holds_no_traffic_meanwhile():
    job = {"xpus": 2, "algo": "ring", "size": "256KiB", "iters": 12, "workers": 0}
    settings = PLANES | {"manager.converge": "5us"}
    (moved,) = times_of(run(set=settings, faults=["drain=sw0,at=1us"], **job), "drained")
    assert moved > 6, "connections must be held at the time of the kill"
    with pytest.warns(UserWarning, match="moved no traffic"):
        result = run(set=settings, faults=["drain=sw0,at=1us", "kill=manager,at=6.1us,duration=1ms"], **job)
    assert result.time_us < 1000 and not [time for time in times_of(result, "drained") if time < 1000]
