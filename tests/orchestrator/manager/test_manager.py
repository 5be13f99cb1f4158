"""Routes follow failures and repairs, after the manager's delays. NICs do not wait for it."""

import asyncio

import numpy as np
import pytest

from fabriclab import PeerUnreachable
from fabriclab.transport import paths
from tests.support import LEAF_SPINE, PLANES, events, returned, run

NO_MANAGER = {"manager.detect": "1s"}
TRIANGLE = {
    "shape.kind": "custom",
    "shape.switches": ["a", "b", "c"],
    "shape.cables": [{"endpoints": ends.split()} for ends in ("nic0 a", "nic1 b", "a b", "a c", "c b")],
}


def putting(size, times, pause=0):
    async def main(xpu):
        window, took = await xpu.window(np.zeros(size, np.uint8)), []
        await asyncio.sleep(20e-6 - xpu.now)
        for _ in range(times * (xpu.rank == 0)):
            began = xpu.now
            await window.put(xpu.size - 1, 0, np.ones(size, np.uint8))
            took.append((xpu.now - began) * 1e6)
            await asyncio.sleep(pause)
        return took

    return main


@pytest.mark.parametrize("link", ["a-b", "a->b", "b->a"])
def test_a_detour_comes_after_detection_and_convergence(link):
    keys = TRIANGLE | {"manager.detect": "70us", "manager.converge": "200us"}
    result = run(putting(8, 1), 2, set=keys, faults=[{"down": link, "at": "20us"}])
    assert [(event.event, event.time_us) for event in result.timeline] == [
        ("fault", 20),
        ("detected", 90),
        ("rerouted", 290),
    ]
    # A probe goes out every give_up / 256.
    assert 270 < returned(result)[0][0] < 270 + 40 + 10
    with pytest.raises(PeerUnreachable):
        run(putting(8, 1), 2, set=TRIANGLE | NO_MANAGER, faults=[{"down": link, "at": "20us"}])


def test_a_mended_link_is_taken_back():
    faults = ["flap=a-b,at=30us,duration=170us"]
    before, during, after = returned(run(putting(8, 3, 150e-6), 2, set=TRIANGLE, faults=faults))[0]
    # The detour has one more cable and switch each way.
    assert during == pytest.approx(before + 2 * 0.35, abs=0.01) and after == pytest.approx(before)


def test_a_black_hole_is_found_only_once_an_endpoint_complains():
    result = run(putting(8, 2), 2, set=TRIANGLE, faults=["blackhole=a-b,at=15us"])
    (found,) = events(result, "detected")
    assert found.what == "a-b loses every frame" and found.time_us > 20 + 10 + 5 * 3
    assert returned(result)[0][1] < 4
    idle = run(lambda xpu: xpu.compute("1ms"), 2, set=TRIANGLE, faults=["blackhole=a-b"])
    assert not events(idle, "detected")


def test_a_flapping_link_is_damped_and_taken_back_once_steady():
    job = {"xpus": 2, "faults": ["flap=a-b,at=20us,duration=8us,every=10us,times=50"]}
    damped = run(putting(8, 60, 30e-6), set=TRIANGLE, **job)
    assert [event.time_us for event in events(damped, "damped")] == [20 + 2 * 10 + 10]
    assert [event.time_us for event in events(damped, "mended")] == [20 + 49 * 10 + 10 + 1000]
    assert max(returned(damped)[0][2:]) < 4
    undamped = run(putting(8, 60, 30e-6), set=TRIANGLE | {"manager.damping": 0}, **job)
    assert sum(returned(undamped)[0]) > 1.5 * sum(returned(damped)[0])


def test_a_damped_link_is_still_used_when_it_is_the_only_one():
    result = run(putting(8, 20, 10e-6), 2, faults=["flap=nic1-sw0,at=20us,duration=1us,every=3us,times=4"])
    assert events(result, "damped") and max(returned(result)[0][5:]) < 2


@pytest.mark.parametrize(
    ("shape", "fault", "counter"),
    [
        (PLANES, "down=nic0-sw0", "port_failovers"),
        (PLANES, "down=nic0->sw0", "port_failovers"),
        (PLANES, "blackhole=sw1", "port_failovers"),
        (LEAF_SPINE, "blackhole=spine0", "path_failovers"),
    ],
)
def test_a_nic_leaves_a_bad_port_or_path_by_itself(monkeypatch, shape, fault, counter):
    job = {"xpus": 4, "set": shape | NO_MANAGER, "faults": [f"{fault},at=15us"]}
    result = run(putting(2**17, 20), **job)
    assert result.counters[counter] and not events(result, "rerouted")
    # 128 KiB last 2.7 us on one cable, and a round trip over three switches 3.4 us more.
    assert np.median(returned(result)[0]) < 7
    monkeypatch.setattr(paths.Paths, "missed", lambda *_: None)
    monkeypatch.setattr(paths.Paths, "answered", lambda *_: None)
    monkeypatch.setattr(paths.Paths, "choose", lambda *_: None)
    assert np.median(returned(run(putting(2**17, 20), **job))[0]) > 10


def test_a_nic_tries_a_silent_port_again():
    job = {"xpus": 2, "set": PLANES | NO_MANAGER}
    took = returned(run(putting(2**19, 80), faults=["blackhole=sw1,at=15us,duration=100us"], **job))[0]
    assert (
        took[10]
        > 1.5 * took[-1]
        == pytest.approx(1.5 * returned(run(putting(2**19, 1), **job))[0][0], rel=0.02)
    )


OUTAGES = ["flap=nic1-sw0", "flap=nic1->sw0", "blackhole=nic1-sw0", "kill=sw0", "partition=xpu1", "pause=sw0"]


@pytest.mark.parametrize("give_up", [100, 10_000])
@pytest.mark.parametrize("algo", ["switch", "ring"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_on_the_only_path_costs_time_or_fails_by_its_length(outage, algo, give_up):
    def with_outage(share):
        faults = [f"{outage},at=1us,duration={share * give_up}us"]
        return run(xpus=3, algo=algo, size="64KiB", set={"transport.give_up": f"{give_up}us"}, faults=faults)

    assert 0.499 * give_up < with_outage(0.499).time_us < 0.75 * give_up
    with pytest.raises(PeerUnreachable):
        with_outage(2.001)


def test_an_outage_of_seconds_costs_few_events():
    result = run(size="64KiB", set={"transport.give_up": "5s"}, faults=["flap=nic3-sw0,at=1us,duration=2s"])
    assert 2e6 < result.time_us < 2.1e6 and result.counters.timeouts < 14 * 130
