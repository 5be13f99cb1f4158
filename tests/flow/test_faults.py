"""Faults at the flow fidelity: they cost what they cost frames, and a job that cannot end says why."""

import math

import pytest

import fabriclab
from benchmarks.flow_against_timing import FAULTS, PROFILES, SHAPES, draw_fault, draw_topology
from fabriclab.api.running import run_quietly
from fabriclab.nodes.all_ranks.repeats import Repeats
from fabriclab.orchestrator.experiments.chaos.draws import Dice
from tests.flow.helpers import LEAF_SPINE, MIB, US_PER_MIB, outcome, send
from tests.support import counted, errors, events, fingerprint, servers
from tests.traffic import PLAIN

ONE = [(0, 4, MIB)]
ACROSS = [(source, 4 + source, MIB // 2) for source in range(4)]
SOON = {"transport.give_up": "500us"}


def both(flows, topology, settings=(), **options):
    return (send(flows, topology, settings, fidelity, **options) for fidelity in ("timing", "flow"))


def collective(topology="plain", **options):
    options = {"collective": "allreduce", "algo": "ring", "size": "1MiB", "check": False, **options}
    return run_quietly(topology, None, fidelity="flow", **options)


@pytest.mark.parametrize(
    "fault",
    [
        "flap=nic0-sw0,at=10us,duration=20us",
        "blackhole=nic4-sw0,at=10us,duration=20us",
        "kill=sw0,at=10us,duration=50us",
        "partition=xpu4,at=10us,duration=50us",
        "degrade=nic0-sw0,at=5us,rate=100Gbps",
        "degrade=nic0-sw0,at=5us,duration=20us,mtu=1024",
        "pause=sw0,at=10us,duration=50us",
        "pause=xpu0,at=10us,duration=2ms",
        "pause=nic0,at=10us,duration=2ms",
        "flap=xpu4-nic4,at=10us,duration=2ms",
        "degrade=xpu0-nic0,at=5us,rate=100Gbps",
    ],
)
def test_a_fault_on_the_only_path_costs_what_it_costs_frames(fault):
    frames, flows = both(ONE, "plain", SOON, faults=[fault])
    assert flows.ok
    assert flows.time_us > 1.5 * send(ONE, "plain").time_us
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.08)


@pytest.mark.parametrize("paths", ["spray", "ecmp", "pinned"])
def test_a_lost_uplink_costs_what_it_costs_frames(paths):
    frames, flows = both(ACROSS, LEAF_SPINE, {"transport.paths": paths}, faults=["down=leaf0-spine0,at=20us"])
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.15)
    assert events(flows, "rerouted") == events(frames, "rerouted")


@pytest.mark.parametrize("paths", ["spray", "ecmp", "pinned"])
def test_connections_leave_a_silent_path_without_the_manager(paths):
    settings = {"transport.paths": paths, "manager.detect": "100ms", "transport.give_up": "10s"}
    result = send(ACROSS, LEAF_SPINE, settings, faults=["blackhole=leaf0-spine0,at=20us"])
    assert 1.5 * US_PER_MIB < result.time_us < 3000


def test_a_detour_waits_for_the_manager():
    ring = {"profile": "plain", "shape": {"kind": "torus", "xpus": 4, "dimensions": 1}}
    quick, slow = (
        send([(0, 1, MIB)], ring, {"manager.converge": delay}, faults=["down=r0-r1,at=5us"]).time_us
        for delay in ("20us", "300us")
    )
    assert quick < 100
    assert 315 < slow < 400


def test_a_black_hole_is_found_once_a_connection_complains():
    ring = {"profile": "plain", "shape": {"kind": "torus", "xpus": 4, "dimensions": 1}}
    frames, flows = both([(0, 1, MIB)], ring, faults=["blackhole=r0-r1,at=5us"])
    (found,) = events(flows, "detected")
    (in_frames,) = events(frames, "detected")
    # It takes five timeouts, and those of frames also allow for how their RTTs have varied.
    assert in_frames.time_us / 2 < found.time_us <= in_frames.time_us
    assert flows.ok


def test_a_standing_fault_is_routed_round_from_the_start():
    result = send(ACROSS, LEAF_SPINE, faults=["kill=spine0,standing=true"])
    assert result.time_us == pytest.approx(2 * US_PER_MIB + 9, rel=0.01)


def test_every_repeat_of_a_fault_acts_on_a_long_flow():
    stalls = "flap=xpu0-nic0,at=0us,duration=5ms,every=10ms"
    result = send([(0, 1, 1024 * MIB)], PLAIN, faults=[stalls])
    working = 1024 * US_PER_MIB
    assert result.time_us == pytest.approx(working + 5000 * math.ceil(working / 5000), rel=0.001)


def test_a_neighbour_relays_for_a_dead_nic():
    frames, flows = both([(0, 3, MIB)], servers(), faults=["kill=nic0,at=5us"])
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.1)
    assert flows.counters.relayed_bytes == pytest.approx(frames.counters.relayed_bytes, rel=0.2)


def test_a_nic_that_hangs_is_given_up_and_gone_round():
    frames, flows = both([(0, 3, MIB)], servers(), SOON, faults=["pause=nic3,at=5us,duration=1s"])
    assert flows.ok
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.1)


def test_a_restarted_engine_is_silent_until_the_next_generation():
    options = {
        "collective": "allreduce",
        "algo": "switch",
        "size": "512KiB",
        "faults": ["restart=sw0,at=3us"],
    }
    frames, flows = (
        fabriclab.run("plain", fidelity=each, workers=0, **options) for each in ("timing", "flow")
    )
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("down=nic4-sw0,at=5us", "nic4-sw0 is down"),
        ("blackhole=nic4-sw0,at=5us", "nic4-sw0 loses every frame"),
        ("degrade=nic4-sw0,at=5us,mtu=1024", "nic4-sw0 drops frames above its MTU of 1024 bytes"),
        ("kill=sw0,at=5us", "sw0 is dead"),
        ("pause=nic4,at=5us,duration=1s", "nic4 is paused"),
    ],
)
def test_a_peer_without_a_path_is_given_up(fault, cause):
    frames, flows = both(ONE, "plain", SOON, faults=[fault])
    error = flows.ranks[0].error
    assert (error.type, error.ranks) == (frames.ranks[0].error.type, frames.ranks[0].error.ranks)
    assert error.message == f"rank 4 did not answer within transport.give_up; {cause}"
    assert flows.ranks[0].time_us == pytest.approx(frames.ranks[0].time_us, rel=0.02)


def test_short_frames_pass_a_link_with_a_small_mtu():
    assert send([(0, 4, 1000)], "plain", faults=["degrade=nic4-sw0,mtu=1024"]).ok


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["plain", servers(8, 4)], ids=["one network", "two"])
def test_a_collective_names_the_rank_that_is_cut_off(topology):
    result = collective(topology, set=SOON, faults=["partition=xpu5,at=5us"])
    assert set(errors(result)) == {"PeerUnreachable"}
    assert result.ranks[0].error.ranks == [5]


@pytest.mark.parametrize("fault", ["kill=xpu4,at=5us", "restart=nic4,at=5us"])
def test_a_dead_rank_fails_its_job_once_the_manager_has_said_so(fault):
    frames, flows = both(ONE, "plain", faults=[fault])
    assert errors(flows) == errors(frames)
    assert (flows.time_us, flows.ranks[0].error.ranks) == (frames.time_us, [4])


def test_the_death_of_a_rank_with_no_flows_harms_nobody():
    assert send(ONE, "plain", faults=["kill=xpu5,at=5us"]).ok


def test_a_flow_has_moved_on_until_its_switch_dies():
    finished = outcome([(0, 1, 64 * MIB)], settings=SOON, faults=["kill=sw0,at=2ms"])
    (switch,) = (device for device in finished.devices if device.name == "sw0")
    assert switch.counters.wire_bytes == pytest.approx(100e9 / 8 * 2e-3, rel=0.001)


@pytest.mark.parametrize(
    "fault",
    [
        "degrade=nic1-sw0,at=2000us,duration=100us,rate=100Gbps",
        "flap=nic1-sw0,step=30,duration=10us",
        "flap=nic1-sw0,at=1ms,duration=5us,every=700us",
        "pause=xpu1,at=1234us,duration=1us",
    ],
)
def test_replaying_steady_state_never_skips_a_fault(fault, monkeypatch):
    replayed = collective(iters=50, faults=[fault])
    monkeypatch.setattr(Repeats, "run", lambda _, key, work: work())
    solved = collective(iters=50, faults=[fault])
    assert replayed.steps_us == pytest.approx(solved.steps_us, rel=0.01)
    assert max(replayed.steps_us) > 1.01 * min(replayed.steps_us)


# Job files. Both jobs cross the one uplink of each leaf.

NARROW = {**LEAF_SPINE, "shape": {**LEAF_SPINE["shape"], "spines": 1}}


def two_jobs(first=(), second=(), **options):
    job = {"collective": "broadcast", "algo": "direct", "size": "16MiB"}
    jobs = [
        {"name": "first", "xpus": [0, 4], **job, **dict(first)},
        {"name": "second", "xpus": [1, 5], **job, **dict(second)},
    ]
    return run_quietly(
        NARROW, None, job={"version": 1, "jobs": jobs}, fidelity="flow", check=False, **options
    )


@pytest.mark.parametrize(
    ("reserve", "share"), [({}, 0.5), ({"bandwidth": "80Gbps"}, 0.8), ({"priority": 1}, 1)]
)
def test_a_job_has_what_it_reserves_beside_a_background_job(reserve, share):
    result = two_jobs({"reserve": reserve, "iters": 1}, {"background": True, "size": "1GiB"})
    assert result.time_us == pytest.approx(16 * US_PER_MIB / share, rel=0.02)


def test_a_job_that_fails_leaves_its_links_to_the_other():
    result = two_jobs(faults=["kill=xpu5,at=100us"])
    assert [job.ok for job in result.jobs] == [True, False]
    assert result.jobs[0].time_us == pytest.approx(16 * US_PER_MIB + 50, rel=0.02)


def test_a_starved_job_ends_in_an_error():
    result = two_jobs(second={"background": True, "size": "64GiB", "reserve": {"priority": 7}})
    assert result.ranks[0].error.type == "TimeLimit"
    assert "if a higher priority is meant to starve it" in result.ranks[0].error.message


@counted(4, 200)
def test_any_faults_end_in_a_time_or_a_typed_error_and_the_same_each_time(count):
    for seed in range(count):
        dice = Dice(seed, run=1)
        topology = draw_topology(dice, dice.pick(PROFILES), dice.pick(SHAPES), xpus=8)
        faults = [draw_fault(dice, dice.pick(FAULTS), topology, MIB) for _ in range(3)]
        if dice.chance(0.3):
            faults.append({dice.pick(["kill", "blackhole"]): f"nic{dice.below(8)}", "at": "9us"})
        options = {
            "collective": dice.pick(["allreduce", "alltoall", "broadcast", "allgather"]),
            "algo": dice.pick([None, None, "ring", "direct"]),
            "set": {"transport.connections": dice.pick([1, 1, 3]), "transport.give_up": "4ms"},
        }
        first, second = (collective(topology, iters=2, seed=seed, faults=faults, **options) for _ in range(2))
        assert fingerprint(first) == fingerprint(second), seed
        assert 0 < first.time_us < 1e6, seed
        assert set(errors(first)) <= {None, "PeerUnreachable"}, seed
