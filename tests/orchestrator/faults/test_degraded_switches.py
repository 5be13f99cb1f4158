"""A switch whose keys change while it runs, and faults that repeat."""

import numpy as np
import pytest

from fabriclab import ConfigError, Deadlock
from tests.support import PLANES, events, returned, run

INCAST = {"xpus": 4, "workload": "incast", "size": "128KiB", "iters": 1, "workers": 0}
SUM = {"xpus": 3, "size": "128KiB", "algo": "switch", "iters": 1, "workers": 0}
PFC = {"links.flow_control": "pfc"}
SHARED = {"switch.shared_buffer": "1MiB"}


async def one_way_times(xpu):
    """Of a short message at 0, 20 and 40 us."""
    times = []
    for start in (0, 20, 40):
        await xpu.compute(f"{max(0, start - xpu.now * 1e6):.6f}us")
        await (xpu.recv(0) if xpu.rank else xpu.send(1, np.zeros(1)))
        times.append(xpu.now * 1e6 - start)
    return times


@pytest.mark.parametrize(("latency", "change"), [("3.5us", 3), ("100ns", -0.4)])
def test_a_new_latency_is_added_once_and_is_undone(latency, change):
    fault = f"degrade=sw0,latency={latency},at=15us,duration=20us"
    result = run(one_way_times, 2, set={"switch.latency": "500ns"}, faults=[fault], workers=0)
    before, during, after = returned(result)[1]
    assert (during - before, after - before) == pytest.approx((change, 0), abs=0.01)


@pytest.mark.parametrize(
    ("job", "settings", "changes", "counter"),
    [
        (INCAST, {}, {"buffer": "9KiB"}, "congestion_drops"),
        (INCAST, SHARED, {"shared_buffer": "16KiB"}, "congestion_drops"),
        (INCAST, SHARED, {"alpha": 0.01}, "congestion_drops"),
        (INCAST, {}, {"ecn": [0, 4096]}, "marked"),
        (INCAST, PFC, {"pause_above": "9KiB"}, "pauses"),
        (INCAST, PFC, {"buffer": "9KiB"}, "pauses"),
        (INCAST, PFC | SHARED, {"pause_above": "9KiB"}, "pauses"),
    ],
)
def test_a_threshold_acts_only_while_the_fault_lasts(job, settings, changes, counter):
    def count(**when):
        fault = {"degrade": "sw0", "set": changes, **when}
        counters = run(set={"transport.window": "64KiB", **settings}, faults=[fault], **job).counters
        assert not (PFC.items() <= settings.items() and counters.get("congestion_drops"))
        return counters.get(counter, 0)

    assert count(at="1us") > 0 == count(duration="10ns")


@pytest.mark.parametrize("fidelity", ["full", "flow"])
@pytest.mark.parametrize("changes", [{"reduce_efficiency": 0.1}, {"latency": "5us"}])
def test_a_degraded_switch_is_as_slow_as_one_that_was_built_so(changes, fidelity):
    def time_with(**options):
        settings = {"transport.window": "1MiB", **options.pop("set", {})}
        return run(fidelity=fidelity, set=settings, **SUM, **options).time_us

    built = time_with(set={f"switch.{key}": value for key, value in changes.items()})
    assert time_with(faults=[{"degrade": "sw0", "set": changes}]) == pytest.approx(built, rel=0.02)
    assert built > 2 * time_with()


def test_a_switch_and_its_neighbours_keep_the_fault_through_a_restart():
    faults = ["degrade=sw0,latency=3.5us", "restart=sw0,at=15us"]
    result = run(one_way_times, 2, set={"switch.latency": "500ns"}, faults=faults, workers=0)
    before, _, after = returned(result)[1]
    assert after == pytest.approx(before, abs=0.01) and after > 3.5


def test_link_keys_on_a_switch_are_those_of_all_that_it_sends():
    by_switch, by_links = (
        run(xpus=3, size="32KiB", algo="ring", iters=2, faults=[f"degrade={name},loss=5%"], workers=0)
        for name in ("sw0", "sw0->*")
    )
    assert by_switch.digest == by_links.digest and by_switch.counters["lost"] > 0


@pytest.mark.parametrize(
    ("fault", "options", "complaint"),
    [
        ("degrade=sw0,reduce_slots=1", {}, "set.reduce_slots: cannot change during a job"),
        ("degrade=sw0,trim=true", {}, "set.trim: cannot change"),
        ("degrade=sw0,speed=0.5", {}, "no key of set applies to sw0"),
        ("degrade=xpu0,loss=1%", {}, "an xPU takes speed"),
        ("degrade=nic0,latency=1us", {}, "a NIC takes link keys"),
        ("degrade=nic0-sw0,latency=1us", {}, "names links, and set has no link key"),
        ("degrade=nic0-sw0,loss=1%,speed=0.5", {}, "set.speed: is for xPUs"),
        ("degrade=xpu0,speed=0", {}, "to stop an xPU, use pause"),
        ("degrade=xpu0,speed=2", {}, "from 0.001 to 1"),
        ("degrade=sw0,buffer=100", {}, "could not hold one frame"),
        ("degrade=sw0,alpha=1", {}, "sw0 has no shared buffer"),
        ("degrade=sw0,pause_above=9KiB", {}, "no port with PFC"),
        ("degrade=sw0,buffer=9KiB", {"set": {"links.flow_control": "credits"}}, "granted its buffer"),
        ("degrade=sw0,buffer=9KiB", {"fidelity": "flow"}, "'buffer' in the fault .*timing"),
        ("miscompute=xpu0", {"fidelity": "timing"}, "miscompute xpu0.*full"),
        ("pause=manager,duration=1us", {}, "only kill and restart take the manager"),
        ("kill=sw0,every=5us", {}, "needs 'duration'"),
        ("down=nic0-sw0,every=5us", {}, "does not go with down"),
    ],
)
def test_what_could_have_no_effect_is_refused_by_name(fault, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        run(xpus=2, faults=[fault], **options)


async def chatting(xpu):
    while await xpu.allreduce(xpu.now, "max", algo="direct") < 60e-6:
        pass


@pytest.mark.parametrize("end", [{"times": 3}, {"until": "30us"}])
@pytest.mark.parametrize(
    "fault",
    [
        {"kill": "sw0"},
        {"kill": "manager"},
        {"pause": "nic1"},
        {"blackhole": "nic0-sw0"},
        {"partition": "sw1"},
        {"degrade": "sw0", "set": {"latency": "1us"}},
    ],
    ids=str,
)
def test_every_repeats_any_fault_that_has_a_duration(fault, end):
    faults = [{**fault, "at": "2us", "duration": "1us", "every": "10us", **end}]
    result = run(chatting, 2, set=PLANES, faults=faults, workers=0)
    assert [event.time_us for event in events(result, "fault")] == [2, 12, 22]
    assert [event.time_us for event in events(result, "over")][:3] == [3, 13, 23]


def test_endless_pauses_that_take_turns_hide_no_deadlock():
    faults = ["pause=nic0,duration=6us,every=10us", "pause=nic1,at=5us,duration=6us,every=10us"]

    async def stuck(xpu):
        await xpu.compute("20us")
        await xpu.recv(1 - xpu.rank)

    with pytest.raises(Deadlock):
        run(stuck, 2, faults=faults, time_limit="5ms", workers=0)


def test_random_failures_start_only_in_each_repeat_of_their_window():
    fault = "fail=nic0-sw0,mtbf=1us,mttr=1us,duration=8us,every=20us,times=2"
    times = [
        event.time_us for event in events(run(chatting, 2, set=PLANES, faults=[fault], workers=0), "fault")
    ]
    first, second = ([time % 20 for time in times if time // 20 == repeat] for repeat in (0, 1))
    assert first and second and first != pytest.approx(second) and max(first + second) < 8
