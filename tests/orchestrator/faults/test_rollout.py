"""Firmware rollouts during a job: drains, the matrix, releases, the latency target and rollback."""

import pytest

import fabriclab
from fabriclab import ConfigError
from fabriclab.orchestrator.experiments.drill.outages import leave_a_way
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.topology.firmware.rollout_plan import rehearse
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import events, fingerprint, servers

pytestmark = pytest.mark.filterwarnings("ignore:the rollout")

SPINES = {
    "profile": "plain",
    "shape": {"kind": "leaf-spine", "xpus": 2, "xpus_per_leaf": 1, "spines": 3},
    # A quick manager keeps the jobs short.
    "manager": {"detect": "1us", "converge": "2us"},
    "devices": [{"match": "*", "firmware": "2.10"}],
}
UPGRADE = {"at": "3us", "upgrade": "spine*", "firmware": "2.11", "reboot": "3us"}
SLOW_RELEASE = {"firmware": {"releases": [{"firmware": "2.11", "set": {"latency": "4us"}}]}}
GUARDED = {"canary": 1, "slo": {"p99": "6us", "steps": 2}}


def roll(topology=(), upgrade=(), *, faults=(), iters=25, size="16KiB", workers=0, **job):
    all_faults = [UPGRADE | dict(upgrade), *faults]
    return fabriclab.run(
        SPINES | dict(topology), faults=all_faults, iters=iters, size=size, workers=workers, **job
    )


def check(topology=(), upgrade=()):
    return fabriclab.check(SPINES | dict(topology), faults=[UPGRADE | dict(upgrade)])


def devices(result, number=0):
    return [(device.state, device.firmware) for device in result.rollouts[number].devices]


def rebooted(result):
    return [event.what.split()[0] for event in events(result, "rebooting")]


def rule(**keys):
    return {"compatibility": [{"firmware": "2.11", **keys}]}


@pytest.mark.parametrize(
    "profile",
    [
        "plain",
        *(pytest.param(name, marks=pytest.mark.soak) for name in ("upn512", "rocev2", "uec", "infiniband")),
    ],
)
def test_a_drained_rollout_loses_and_resends_no_frame_and_an_undrained_one_does(profile):
    fabric = {"profile": profile, "transport": {"paths": "spray"} if profile == "plain" else {}}
    drained, undrained = (roll(fabric, {"drain": drain}, iters=30, size="32KiB") for drain in (True, False))
    for result in (drained, undrained):
        assert result.ok and devices(result) == [("upgraded", "2.11")] * 3
    assert (drained.rollouts[0].outcome, drained.warnings) == ("done", [])
    assert (drained.counters.lost, drained.counters.retransmitted) == (0, 0)
    assert undrained.counters.lost > 0 and undrained.counters.retransmitted > 0


@pytest.mark.parametrize(
    "badness",
    [SLOW_RELEASE, pytest.param(rule(action="degrade", rate="5Gbps"), marks=pytest.mark.slow)],
    ids=["release", "matrix"],
)
def test_a_bad_canary_is_rolled_back_and_the_rest_are_never_touched(badness):
    result = roll(badness, GUARDED)
    (rollout,) = result.rollouts
    assert rollout.outcome == "rolled back" and rebooted(result) == ["spine0", "spine0"]
    assert devices(result) == [("rolled back", "2.10"), ("untouched", "2.10"), ("untouched", "2.10")]
    assert {event.what.split()[0] for event in events(result, "drained")} == {"spine0"}
    (missed,) = rollout.checks
    assert not missed.met and missed.measured_us > 6 and missed.measured_us in result.steps_us
    assert result.steps_us[-1] == pytest.approx(result.steps_us[0], rel=0.05)
    assert result.counters.lost == 0


@pytest.mark.slow
def test_with_no_target_the_bad_version_reaches_every_spine_and_stays():
    result = roll(SLOW_RELEASE)
    assert result.rollouts[0].outcome == "done"
    starts_on_it = SPINES | SLOW_RELEASE | {"devices": [{"match": "spine*", "firmware": "2.11"}]}
    from_the_start = fabriclab.run(starts_on_it, iters=3, size="16KiB", workers=0)
    assert result.steps_us[-1] == pytest.approx(from_the_start.steps_us[-1], rel=0.05)
    assert result.steps_us[-1] > result.steps_us[0] + 3


@pytest.mark.slow
def test_a_miss_after_a_later_batch_rolls_back_all_in_reverse():
    only_spine1 = {
        "firmware": {"releases": [{"firmware": "2.11", "match": "spine1", "set": {"delay": "3us"}}]}
    }
    result = roll(only_spine1, GUARDED, iters=40)
    assert [each.met for each in result.rollouts[0].checks] == [True, False]
    assert rebooted(result) == ["spine0", "spine1", "spine1", "spine0"]
    assert devices(result) == [("rolled back", "2.10")] * 2 + [("untouched", "2.10")]


@pytest.mark.parametrize(
    ("topology", "slo", "why"),
    [
        ({}, {"p99": "1s", "steps": 1000}, "too few steps"),
        (
            {"shape": SPINES["shape"] | {"xpus": 4, "xpus_per_leaf": 2}},
            {"p99": "1s"},
            "no traffic had crossed",
        ),
    ],
)
def test_a_target_that_measured_nothing_is_not_met(topology, slo, why):
    result = roll(topology, {"slo": slo}, ranks=2, iters=20)
    (rollout,) = result.rollouts
    assert (rollout.outcome, rollout.checks, rollout.ended_us) == ("unfinished", [], None)
    assert why in rollout.reason and rollout.reason in result.warnings[0]
    assert rebooted(result) == ["spine0"]


def test_a_rollout_that_the_jobs_end_cuts_short_says_so():
    result = roll(upgrade={"reboot": "1s"}, iters=6)
    assert result.rollouts[0].outcome == "unfinished" and "(spine0) was rebooting" in result.warnings[0]
    assert devices(result) == [("rebooting", "2.10"), ("untouched", "2.10"), ("untouched", "2.10")]


@pytest.mark.slow
def test_a_quarantine_acts_and_stops_the_rollout_or_rolls_it_back(tmp_path):
    beside_old = rule(neighbour="<2.11", action="quarantine")
    stopped = roll(beside_old, iters=12, out=tmp_path / "stopped")
    assert stopped.rollouts[0].outcome == "stopped" and devices(stopped)[0] == ("quarantined", "2.11")
    assert events(stopped, "rerouted")[-1].what.startswith("around 2 of")
    undone = roll(beside_old, {"canary": "spine2"}, iters=16, out=tmp_path / "undone")
    assert undone.rollouts[0].outcome == "rolled back" and rebooted(undone) == ["spine2", "spine2"]
    assert events(undone, "rerouted")[-1].what == "over all cables"
    assert (
        fabriclab.diagnose(tmp_path / "stopped").findings[0].evidence.startswith("after an upgrade: spine0")
    )
    assert fabriclab.diagnose(tmp_path / "undone").findings == []


@pytest.mark.slow
def test_an_upgrade_ends_a_quarantine_and_a_limit():
    old = {
        "devices": [{"match": "*", "firmware": "2.10"}, {"match": "spine0", "firmware": "1.4"}],
        "compatibility": [
            {"firmware": "1.*", "action": "quarantine"},
            {"match": "spine*", "firmware": "2.10", "action": "degrade", "rate": "10Gbps"},
        ],
    }
    kills = [{"kill": "spine1..2", "step": 24}]
    result = roll(old, faults=kills, iters=30)
    assert result.ok and len(events(result, "admitted")) == 3
    assert result.steps_us[20] < result.steps_us[0] / 2


@pytest.mark.slow
def test_the_matrix_takes_engines_and_link_retry_from_the_new_version():
    lossy = {"profile": "upn512", "overrides": [{"match": "leaf*-spine*", "set": {"loss": 0.02}}]}
    job = {"iters": 40, "algo": "ring"}
    assert roll(lossy, **job).counters.retransmitted == 0
    assert roll(lossy | rule(action="degrade", without="retry"), **job).counters.retransmitted > 0
    engines = {"profile": "upn512", "shape": SPINES["shape"] | {"xpus": 4, "xpus_per_leaf": 2}}
    barred = engines | rule(action="degrade", without="engine")
    short, long = (roll(barred, size="4KiB", iters=iters) for iters in (16, 24))
    assert long.ok and short.rollouts[0].outcome == "done"
    assert 0 < short.counters.switch_reductions == long.counters.switch_reductions


@pytest.mark.slow
def test_it_waits_while_a_batch_is_the_only_way_and_passes_over_the_dead():
    faults = [{"kill": "spine1"}, {"kill": "spine2", "duration": "30us"}]
    result = roll(faults=faults, iters=35)
    assert "spine0" in events(result, "waiting")[0].what and events(result, "rebooting")[0].time_us > 30
    assert result.rollouts[0].outcome == "partial"
    assert devices(result) == [("upgraded", "2.11"), ("skipped", "2.10"), ("upgraded", "2.11")]


@pytest.mark.slow
def test_until_calls_it_off_and_a_second_rollout_waits_and_does_the_rest():
    result = roll(upgrade={"until": "9us"}, faults=[UPGRADE | {"at": "4us", "batch": 2}])
    assert [each.outcome for each in result.rollouts] == ["stopped", "done"]
    assert [state for state, _ in devices(result, 1)] == ["current", "upgraded", "upgraded"]
    assert result.counters.lost == 0


@pytest.mark.parametrize(
    ("topology", "upgrade", "message"),
    [
        ({}, {"batch": 3}, r"batch 1 \(spine0, spine1, spine2\) would leave xpu\d no path"),
        ({}, {"upgrade": ["spine0", "leaf1"], "drain": False}, r"batch 2 \(leaf1\) would leave"),
        (
            {"shape": SPINES["shape"] | {"spines": 9}},
            {"upgrade": ["spine0..6", "leaf0", "spine7..8"]},
            r"batch 8 \(leaf0\) would leave",
        ),
        ({}, {"upgrade": "xpu1", "canary": True}, r"the canary \(nic1\) would leave"),
        (
            {"compatibility": [{"firmware": "2.10", "neighbour": "2.11", "action": "quarantine"}]},
            {},
            r"batch 1 \(spine0\) would leave .*since leaf0 is quarantined .* beside spine0",
        ),
        ({}, {"firmware": 2.1}, "put the version in quotes"),
        ({}, {"canary": "leaf0"}, "leaf0 is not among those to upgrade"),
        ({}, {"drain": "spine0"}, "is true or false beside upgrade"),
        ({}, {"slo": "5us"}, "needs a percentile"),
        (
            {"firmware": {"releases": [{"firmware": 3, "set": {"trim": True}}]}},
            {},
            "cannot change during a job",
        ),
    ],
)
def test_a_bad_plan_is_refused(topology, upgrade, message):
    with pytest.raises(ConfigError, match=message):
        check(topology, upgrade)


def test_a_flag_keeps_the_versions_digits_and_a_target_must_name_a_job():
    result = fabriclab.run(SPINES, faults=["upgrade=spine0,firmware=2.10,drain=no"], size=8, workers=0)
    assert devices(result) == [("current", "2.10")]
    with pytest.raises(ConfigError, match="there is no job 'serve'"):
        roll(upgrade={"slo": {"p99": "1us", "job": "serve"}})


@pytest.mark.slow
def test_a_rollback_is_the_same_in_workers_and_in_a_replay(tmp_path):
    alone = roll(SLOW_RELEASE, GUARDED, iters=16, out=tmp_path / "run")
    spread = roll(SLOW_RELEASE, GUARDED, iters=16, workers=3)
    assert alone.rollouts[0].outcome == "rolled back"
    assert (fingerprint(spread), spread.rollouts) == (fingerprint(alone), alone.rollouts)
    assert fabriclab.replay(tmp_path / "run", workers=0).matches
    assert "dead-device" not in [each.cause for each in fabriclab.diagnose(tmp_path / "run").findings]


@pytest.mark.parametrize("fidelity", ["flow", pytest.param("timing", marks=pytest.mark.soak)])
def test_the_cheaper_fidelities_roll_a_bad_canary_back_too(fidelity):
    assert roll(SLOW_RELEASE, GUARDED, fidelity=fidelity).rollouts[0].outcome == "rolled back"


@pytest.mark.slow
def test_with_two_networks_a_nic_and_a_scale_up_plane_are_upgraded_under_a_job():
    topology = servers(4, 2) | {"manager": SPINES["manager"]}
    topology["scale_up"]["manager"] = SPINES["manager"]
    upgrade = UPGRADE | {"upgrade": ["nic0", "upsw0"]}
    result = fabriclab.run(topology, faults=[upgrade], iters=12, size="8KiB", workers=0)
    assert result.ok and result.rollouts[0].outcome == "done" and result.counters.lost == 0
    with pytest.raises(ConfigError, match="could never be held to slo"):
        fabriclab.check(topology, faults=[upgrade | GUARDED])
    with pytest.raises(ConfigError, match=r"batch 2 \(nic1\) would leave"):
        fabriclab.check(topology, faults=[upgrade | {"upgrade": "nic0..1"}])


def test_a_drill_fails_on_each_wrong_expectation():
    expect = {"rollout": {"outcome": "Rolled-Back", "firmware": {"spine0": "2.10"}, "untouched": "spine*"}}
    faults = [UPGRADE | {"upgrade": "spine0"}]
    drill = {"topology": SPINES, "job": {"size": 8, "iters": 10}, "faults": faults, "expect": expect}
    (verdict,) = fabriclab.drill(drill, workers=0).drills
    assert [check.name for check in verdict.checks if not check.ok] == ["rollout", "firmware", "untouched"]


def at_flow(*faults, **upgrade):
    return roll(upgrade={"reboot": "10us"} | upgrade, faults=faults, iters=40, fidelity="flow")


@pytest.mark.parametrize(
    ("fault", "stays_dead"),
    [
        ({"kill": "spine0"}, True),
        ({"kill": "spine0", "duration": "1us"}, False),
        ({"restart": "spine0"}, False),
    ],
)
def test_a_device_that_fails_while_it_reboots_keeps_its_version_and_stops_the_rollout(fault, stays_dead):
    result = at_flow(fault | {"at": "12us"})
    assert result.ok and result.rollouts[0].outcome == "stopped"
    assert devices(result) == [("interrupted", "2.10")] + [("untouched", "2.10")] * 2
    assert bool(events(result, "mended")) != stays_dead


def test_a_failed_reboot_rolls_the_canary_back_and_is_a_finding(tmp_path):
    upgrade = {"canary": 1, "batch": 2, "upgrade": "spine0..1"}
    second = events(roll(upgrade=upgrade, iters=9), "rebooting")[1].time_us
    kill = {"kill": "spine1", "at": f"{second + 1}us"}
    result = roll(upgrade=upgrade, faults=[kill], iters=16, out=tmp_path / "run")
    assert devices(result) == [("rolled back", "2.10"), ("interrupted", "2.10")]
    assert result.rollouts[0].outcome == "rolled back" and result.counters.lost == 0
    found = fabriclab.diagnose(tmp_path / "run").findings
    assert [(each.cause, each.where) for each in found] == [("dead-device", "spine1")]


def test_a_dead_canary_lets_no_other_device_be_touched():
    result = at_flow({"kill": "spine0"}, canary=1)
    assert result.rollouts[0].outcome == "stopped"
    assert devices(result) == [("skipped", "2.10")] + [("untouched", "2.10")] * 2


def test_a_rehearsal_refuses_a_canary_that_is_known_to_be_dead():
    topology = load_topology(SPINES | {"faults": [UPGRADE | {"canary": 1}]})
    plan = topology.faults[0].rollout
    with pytest.raises(ConfigError, match=r"the canary \(spine0\) is dead"):
        rehearse(plan, topology.fleet, topology.fleet.versions, dead=plan.addresses[:1])


def test_a_manager_that_missed_a_reboots_end_tells_of_it_before_it_undrains():
    def with_reductions(*faults):
        return roll({"profile": "upn512"}, {"upgrade": "spine1"}, faults=faults, size="4KiB", iters=12)

    (upgraded,) = events(with_reductions(), "upgraded")
    result = with_reductions({"kill": "manager", "at": f"{upgraded.time_us + 0.5}us", "duration": "4us"})
    assert result.rollouts[0].outcome == "done" and result.counters.switch_reductions
    assert (result.counters.host_fallbacks, result.counters.retransmitted) == (0, 0)


def test_a_rollout_that_waits_for_a_dead_manager_says_so():
    assert at_flow({"kill": "manager"}).rollouts[0].reason.endswith("was draining, and the manager was dead")


def test_an_undrain_calls_off_a_batch_that_is_draining():
    result = roll(faults=[{"at": "4us", "undrain": "spine0"}], iters=4)
    assert result.rollouts[0].outcome == "stopped" and devices(result) == [("untouched", "2.10")] * 3


@pytest.mark.parametrize(
    ("topology", "killed", "must_succeed"),
    [
        ({}, "spine1", True),
        ({}, "spine1..2", False),
        ({"firmware": {"releases": [{"firmware": "2.11", "set": {"loss": 1}}]}}, "spine1", False),
    ],
)
def test_the_judge_counts_one_batch_at_a_time_as_out(topology, killed, must_succeed):
    loaded = load_topology(SPINES | topology | {"faults": [UPGRADE, {"kill": killed}]})
    job_set = build_job_set({}, loaded, str)
    assert leave_a_way(loaded, job_set, [(fault, 0) for fault in loaded.faults]) == must_succeed
