"""One schedule at three fidelities, and the reuse of calls at `flow`."""

import pytest

import fabriclab
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.llm import fast_forward, rehearsal
from tests.nodes.llm.support import GPT, MOE, SMALL, run, step
from tests.support import HOSTILE, fingerprint, servers

EVERY_KIND = {"model": {**SMALL, "experts": 4}, "tp": 2, "pp": 2, "cp": 2, "ep": 2, "global_batch": 2}
SHORT = {**GPT, "layers": 2}
# Its allgathers and reduce_scatters are under way while the tensor groups call, on the same cables.
CONTENDING = {
    "model": SHORT,
    "tp": 2,
    "zero": 3,
    "micro_batch": 16,
    "tflops": 10_000,
    "options": {"algo": "ring"},
}


def playing_every_call(monkeypatch):
    monkeypatch.setattr(AllRanks, "has_company", True)


@pytest.mark.slow
def test_every_kind_of_call_is_checked_and_takes_the_same_time_without_bytes():
    full, timing = (run(fidelity=each, zero=1, **EVERY_KIND) for each in ("full", "timing"))
    assert full.jobs[0].llm == timing.jobs[0].llm
    assert full.counters == timing.counters


@pytest.mark.slow
def test_through_a_hostile_fabric_in_any_placement():
    params = {**EVERY_KIND, "model": {**SMALL, "layers": 2, "experts": 2}, "zero": 3, "tflops": 1}
    inside, apart = (
        fabriclab.run("plain", set=HOSTILE, workload="llm", params=params, seed=3, workers=workers)
        for workers in (0, 2)
    )
    assert inside.counters.retransmitted
    assert fingerprint(inside) == fingerprint(apart)
    assert inside.jobs[0].llm == apart.jobs[0].llm


def test_a_wrong_sum_is_caught():
    with pytest.raises(fabriclab.WrongResult, match="allreduce for dp"):
        run(xpus=2, model=SMALL, fidelity="full", options={"faults": ["miscompute=sw0"]})


def test_a_wrong_activation_is_caught(monkeypatch):
    send = fabriclab.Xpu.send
    monkeypatch.setattr(fabriclab.Xpu, "send", lambda self, peer, x, tag: send(self, peer, x[::-1], tag))
    with pytest.raises(fabriclab.WrongResult, match="microbatch 0 from rank 0 to 1"):
        run(xpus=2, model=SMALL, pp=2, fidelity="full")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "params"),
    [
        (
            servers(8, 4),
            {"model": {**GPT, "layers": 4}, "tp": 2, "pp": 2, "vp": 2, "zero": 1, "global_batch": 4},
        ),
        (servers(8, 2), {"model": {**MOE, "layers": 2}, "ep": 4, "tp": 2, "zero": 2}),
        ("rocev2", {"model": SHORT, "cp": 2, "pp": 2, "zero": 3, "global_batch": 4}),
    ],
)
def test_flows_take_as_long_as_frames(topology, params):
    frames, flows = (run(topology, fidelity=each, tflops=10, **params) for each in ("timing", "flow"))
    assert flows.time_us == pytest.approx(frames.time_us, rel=0.05)
    assert flows.algorithms == frames.algorithms
    assert flows.counters.wire_bytes == pytest.approx(frames.counters.wire_bytes, rel=0.02)
    for kind, time_us in frames.jobs[0].llm.exposed_us.items():
        assert flows.jobs[0].llm.exposed_us[kind] == pytest.approx(time_us, abs=0.05 * frames.time_us)


def test_each_different_call_is_solved_once(monkeypatch):
    solved = []
    profile = rehearsal.Rehearsal.profile
    monkeypatch.setattr(rehearsal.Rehearsal, "profile", lambda *given: solved.append(1) or profile(*given))
    result = run(tp=8, global_batch=16, options={"iters": 2})
    # Those are an allgather and a reduce_scatter.
    assert len(solved) == 2
    assert result.steps_us[0] == result.steps_us[1]


def test_kinds_of_parallelism_contend(monkeypatch):
    counted = run(**CONTENDING)
    with monkeypatch.context() as patch:
        playing_every_call(patch)
        played = run(**CONTENDING)
    assert counted.time_us == pytest.approx(played.time_us, rel=0.03)
    assert counted.counters.wire_bytes == pytest.approx(played.counters.wire_bytes, rel=0.001)
    monkeypatch.setattr(rehearsal.Profile, "meets", lambda *_: False)
    assert run(**CONTENDING).time_us < 0.93 * played.time_us


def test_a_call_of_many_flows_gets_more_of_a_link_than_a_call_of_one(monkeypatch):
    """Each rank's allgather has seven flows, and its tensor group's call has one."""
    model = {**GPT, "layers": 4, "hidden": 4096, "ffn": 16384, "seq": 8192}
    params = {"xpus": 16, "model": model, "tp": 2, "zero": 3, "tflops": 500, "options": {"algo": "direct"}}
    counted = run(**params).time_us
    playing_every_call(monkeypatch)
    assert counted == pytest.approx(run(**params).time_us, rel=0.02)


# They strike in the middle of a step of about 2.3 ms.
@pytest.mark.parametrize(
    "fault",
    [
        "degrade=nic1-*,rate=5Gbps,at=900us,duration=700us",
        "flap=nic1-*,at=900us,duration=700us",
        "blackhole=nic1-*,at=900us,duration=400us",
        "pause=xpu1,at=900us,duration=700us",
    ],
)
def test_a_fault_acts_on_counted_calls_as_on_played_ones(fault, monkeypatch):
    params = {"model": SHORT, "xpus": 4, "tp": 2, "zero": 3, "tflops": 0.33}
    healthy = run(**params).time_us
    counted = run(options={"faults": [fault]}, **params).time_us
    with monkeypatch.context() as patch:
        playing_every_call(patch)
        played = run(options={"faults": [fault]}, **params).time_us
    assert counted - healthy == pytest.approx(played - healthy, rel=0.1)
    assert counted > 1.02 * healthy


def test_a_fault_of_a_step_slows_only_the_steps_after_it(monkeypatch):
    options = {"iters": 3, "faults": ["degrade=nic1-*,rate=1Gbps,step=1"]}
    first, second, third = run(tp=2, options=options).steps_us
    assert first == run(tp=2).time_us
    assert min(second, third) > 1.5 * first
    monkeypatch.setattr(fast_forward.FastForward, "_follow_the_fabric", lambda _: None)
    assert run(tp=2, options=options).steps_us == [first] * 3


def test_a_dead_tor_is_gone_round_and_a_dead_xpu_is_not():
    params = {"topology": servers(8, 4), "tp": 4, "tflops": 100}
    healthy = run(**params)
    faulty = run(options={"faults": [f"kill=tor1,at={healthy.time_us / 2:.0f}us"]}, **params)
    assert faulty.counters.relayed_bytes > 0 == healthy.counters.relayed_bytes
    assert faulty.time_us > healthy.time_us
    dead = run(options={"faults": ["kill=xpu5,at=50us"], "check": False}, **params)
    assert {rank.error.type for rank in dead.ranks} == {"PeerUnreachable"}
    assert dead.jobs[0].llm is None


def test_a_stalled_host_link_is_waited_for():
    params = {"xpus": 2, "model": SHORT, "tp": 2, "sequence_parallel": False}
    healthy = run(options={"algo": "direct"}, **params)
    stalled = run(options={"algo": "direct", "faults": ["flap=xpu0-nic0,at=1us,duration=2ms"]}, **params)
    assert 2000 < stalled.time_us < 2000 + healthy.time_us


def test_a_link_that_stays_down_ends_in_an_error():
    with pytest.raises(fabriclab.PeerUnreachable):
        run(xpus=2, tp=2, keys={"transport.give_up": "100us"}, options={"faults": ["down=nic1-*,at=1ms"]})


def test_a_paused_xpu_is_not_taken_for_communication():
    options = {"faults": ["pause=xpu0,at=1us,duration=500us"]}
    llm = step(xpus=2, model=SMALL, tflops=0.001, fidelity="timing", options=options)
    assert llm.paused_us > 400 > sum(llm.exposed_us.values())


def test_another_job_slows_the_step():
    shape = {"kind": "leaf-spine", "xpus": 8, "xpus_per_leaf": 4, "spines": 1}
    train = {"name": "train", "workload": "llm", "xpus": [0, 4], "params": {"model": SHORT, "tflops": 100}}
    noise = {"name": "noise", "xpus": [1, 5], "size": "4MiB", "algo": "ring", "background": True}
    alone, beside = (
        fabriclab.run({"shape": shape}, job={"jobs": jobs}, fidelity="flow").jobs[0].llm
        for jobs in ([train], [train, noise])
    )
    assert beside.exposed_us.dp > 1.5 * alone.exposed_us.dp
