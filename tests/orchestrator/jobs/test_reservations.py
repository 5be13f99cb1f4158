"""What a job reserves acts on its frames, and what is not free is refused."""

import pytest

import fabriclab
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from tests.orchestrator.jobs.support import TWO_RACKS, share
from tests.support import ROOT, counted, run

# Payload bytes in a microsecond, over the 100 Gb/s between the racks.
UPLINK = 12_500 * 4096 / 4160
CLASSES = {"qos.classes": [{"name": "bulk"}, {"name": "gold", "priority": 3}]}


@counted(1, 10)
def test_a_reservation_keeps_inference_near_its_idle_latency_beside_training(count):
    train, serve = read_yaml(ROOT / "examples/train_and_serve.yaml").data["jobs"]
    for seed in range(count):
        idle, reserved, unreserved = (
            fabriclab.run(ROOT / "examples/two_racks.yaml", job={"jobs": jobs}, seed=seed).jobs[-1]
            for jobs in ([serve], [train, serve], [train, serve | {"reserve": {}}])
        )
        assert reserved.p99_us < 2 * idle.p99_us
        assert unreserved.p99_us > 10 * idle.p99_us
        for job in (reserved, unreserved):
            assert job.late == sum(step > 40 for step in job.steps_us)


def across(reserve, fabric=(), **keys):
    """The share of the uplink that one job gets while another fills it."""
    keys = {"size": "1MiB"} | (keys or {"workload": "incast"})
    rival = keys | {"size": "4MiB", "xpus": [1, 5], "background": True}
    options = {"set": TWO_RACKS | {"transport.window": "256KiB"} | dict(fabric)}
    # The rival is so large that it fills the uplink from start to end, without ever ending a step.
    with pytest.warns(UserWarning, match="nothing of the background job 'rival' was checked"):
        result = share(rival=rival, job=keys | {"xpus": [0, 4], "reserve": reserve}, options=options)
    return 2**20 / result.time_us / UPLINK


@pytest.mark.parametrize(
    ("reserve", "expected"),
    [
        ({}, 0.5),
        ({"bandwidth": "80Gbps"}, 0.8),
        ({"bandwidth": "25Gbps"}, 0.25),
        ({"priority": 1}, 1),
        ({"traffic_class": "Gold"}, 1),
    ],
)
def test_the_share_of_a_cable(reserve, expected):
    assert across(reserve, CLASSES) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(("reserve", "expected"), [({}, 0.5), ({"bandwidth": "80Gbps"}, 0.8)])
def test_a_reservation_also_holds_between_engines(reserve, expected):
    assert across(reserve, algo="switch") == pytest.approx(expected, rel=0.1)


def test_reserved_slots_are_all_that_a_job_has_and_no_other_gets_them():
    def alone(slots):
        return run(xpus=2, size="128KiB", set={"switch.reduce_slots": slots}).time_us

    keys, options = {"size": "128KiB", "xpus": 2}, {"set": {"switch.reduce_slots": 8}}
    result = share(a=keys | {"reserve": {"reduce_slots": 6}}, b=keys, options=options)
    assert [job.time_us for job in result.jobs] == [alone(6), alone(2)]
    assert alone(2) > 2 * alone(6)


def test_jobs_in_different_racks_can_each_reserve_a_whole_switch():
    keys = {"size": 64, "xpus": 4, "reserve": {"reduce_slots": 256, "bandwidth": "400Gbps"}}
    assert share(a=keys, b=keys, options={"set": TWO_RACKS}).counters.switch_reductions == 2


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"bandwidth": "60Gbps"}, {"bandwidth": "50Gbps"}, "'b' asks for 50 Gb/s.* 40 Gb/s is free"),
        ({}, {"bandwidth": "100Gbps"}, "some of which 'a' needs"),
        ({}, {"bandwidth": "500Gbps"}, "nic1 has 400 Gb/s"),
        ({"reduce_slots": 200}, {"reduce_slots": 57}, "leaf0 has 56 of its 256 free"),
        ({}, {"reduce_slots": 256}, "255 of its 256 free, since 'a' needs one"),
        ({"traffic_class": "gold"}, {"traffic_class": "gold"}, "'gold' is not free: 'a' is in it"),
        ({}, {"traffic_class": "bulk"}, "'bulk' is not free: 'a' is in it"),
        ({}, {"traffic_class": "glod"}, "did you mean 'gold'"),
        ({}, {"traffic_class": "gold", "priority": 1}, "leave one out"),
    ],
)
def test_what_is_not_free_is_refused(first, second, words):
    jobs = {"a": {"xpus": [0, 4], "reserve": first}, "b": {"xpus": [1, 5], "reserve": second}}
    with pytest.raises(fabriclab.ConfigError, match=rf"jobs\[1\].reserve.*{words}"):
        share(**jobs, options={"set": TWO_RACKS | CLASSES})


def test_only_the_rate_that_a_link_achieves_can_be_reserved():
    job = {"size": 64, "xpus": [0, 1], "reserve": {"bandwidth": "300Gbps"}}
    assert share(a=job, options={"set": TWO_RACKS}).ok
    with pytest.raises(fabriclab.ConfigError, match="has 200 Gb/s"):
        share(a=job, options={"set": TWO_RACKS | {"links.efficiency": "50%"}})


def test_classes_and_engines_can_be_lacking():
    with pytest.raises(fabriclab.ConfigError, match=r"jobs\[6\].*all 7 are in use"):
        share(**{name: {"reserve": {"priority": 1}} for name in "abcdefg"})
    with pytest.raises(fabriclab.ConfigError, match="no switch can reduce"):
        share(a={"reserve": {"reduce_slots": 1}}, options={"set": {"switch.reduce_slots": 0}})
