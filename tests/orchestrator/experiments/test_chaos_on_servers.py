"""Campaigns, their judge and drills, on fabrics in which xPUs choose their ways and relay."""

from collections import Counter

import pytest

from fabriclab.api.campaigns import plan_campaign
from fabriclab.api.listener import PYTHON
from fabriclab.nodes.services.base import failover
from fabriclab.orchestrator.experiments.chaos.trial import load
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.invariants import must_succeed, violated_invariant
from fabriclab.orchestrator.manager.shrink import ShrinkArbiter
from fabriclab.orchestrator.run.launch import RunOptions
from tests.orchestrator.experiments.server_fabrics import SERVER_FABRICS
from tests.orchestrator.experiments.test_chaos import passes
from tests.support import counted, servers

HERE = RunOptions(seed=None, workers=0)


@counted(12, 3000)
def test_a_campaign_across_fabrics_of_servers_passes(count):
    taken = Counter()
    for seed, topology in enumerate(SERVER_FABRICS.values()):
        campaign = plan_campaign(topology, {"seed": seed}, PYTHON)
        for report in map(campaign.run, range(count // len(SERVER_FABRICS))):
            assert report.violation is None, (seed, report.number)
            taken.update(report.paths)
    assert taken["relayed"] >= count // 6 and taken["xPU changed its way"] >= count // 6


def second_copies_not_dropped(patch):
    patch(failover._Seen, "is_new", lambda *_: True)


def relayed_parcels_not_sent_again(patch):
    real = failover.Failover._find_another_way

    def only_the_direct(self, peer, parcels, **options):
        real(self, peer, [parcel for parcel in parcels if len(parcel.way) == 1], **options)

    patch(failover.Failover, "_find_another_way", only_the_direct)


BUGS = {
    second_copies_not_dropped: ("WrongResult", "Crash", "Deadlock", "Leak"),
    relayed_parcels_not_sent_again: ("Deadlock", "PeerUnreachable", "Leak"),
}


@pytest.mark.slow
@pytest.mark.parametrize("plant", BUGS)
def test_a_bug_planted_in_the_failover_is_found_and_shrunk_to_a_drill_that_shows_it(plant, tmp_path):
    campaign = plan_campaign(SERVER_FABRICS["unjoined rails"], {"seed": 1}, PYTHON)
    with pytest.MonkeyPatch.context() as monkeypatch:
        plant(monkeypatch.setattr)
        small = campaign.shrunk(next(report for report in map(campaign.run, range(200)) if report.violation))
        assert small.violation.kind.startswith(BUGS[plant]) and len(small.scenario["faults"]) <= 3
        drill = campaign.save(small, tmp_path)
        assert not passes(drill)
    assert passes(drill)


def drill_of(faults, *, job=None, spines=1, **keys):
    """By default the ranks are xpu0 and xpu2, which are on one rail. Their neighbours are in no job."""
    job = job or {"jobs": [{"name": "a", "xpus": [0, 2], "size": 64}]}
    return load(
        {"topology": servers(4, 2, spines=spines, planes=1), "job": job, "faults": faults, **keys}, HERE
    )


BESIDE_ANOTHER = {
    "jobs": [{"name": "a", "xpus": [0, 2], "size": 64}, {"name": "b", "xpus": [1, 3], "size": 64}]
}
# At this rate a frame of 4 KiB is nearly always lost, and one of 256 bytes seldom.
BIT_ERRORS = "degrade=upnic0-upsw0,fec=none,ber=1e-4"


@pytest.mark.parametrize(
    ("faults", "keys", "owed"),
    [
        (["kill=nic0"], {}, True),
        (["kill=nic0", "kill=nic2"], {"spines": 0}, True),
        (["kill=xpu0"], {}, False),
        (["kill=host1"], {}, False),
        (["restart=nic0", "restart=upnic0"], {}, False),
        (["kill=nic0", "kill=xpu1,duration=1us"], {}, False),
        (["kill=nic0", "pause=xpu1,duration=30ms"], {}, True),
        (["kill=nic0"], {"job": BESIDE_ANOTHER}, False),
        (["pause=nic0,duration=30ms"], {}, True),
        (["pause=nic0,duration=30ms", "pause=nic1,duration=30ms"], {}, False),
        (["partition=host1,duration=4ms"], {}, True),
        (["partition=host1,duration=6ms"], {}, False),
        (["kill=nic0", "kill=upsw0,duration=4ms"], {}, True),
        (["kill=nic0", "kill=upsw0,duration=4ms"], {"set": {"scale_up.transport.give_up": "2ms"}}, False),
        (["kill=nic0", BIT_ERRORS], {}, False),
        (["kill=nic0", BIT_ERRORS], {"set": {"scale_up.transport.mtu": 256}}, True),
    ],
)
def test_the_judge_demands_success_wherever_a_way_was_left(faults, keys, owed):
    run = drill_of(faults, **keys).run
    outcome = run.execute()
    assert must_succeed(run, outcome) == owed
    assert violated_invariant(run, outcome) is None


def test_the_judge_sees_a_rank_that_a_shrink_left_out_for_no_reason(monkeypatch, tmp_path):
    monkeypatch.setattr(ShrinkArbiter, "_choose_cut_off", lambda *_: [3])
    program = tmp_path / "shrinks.py"
    program.write_text("async def main(xpu):\n    await xpu.shrink()\n")
    run = drill_of(["kill=nic3"], job={"program": str(program)}).run
    outcome = run.execute()
    assert outcome.result.ok
    assert "shrink stopped it" in violated_invariant(run, outcome).message


@pytest.mark.parametrize("fault", ["kill=upnic1", "partition=host1,duration=100us"])
def test_a_drill_times_the_recovery_of_a_nic_or_a_server(fault):
    # The manager takes 30 us to tell of a dead NIC, and a server that is cut off can only be waited for.
    least = 30 if fault.startswith("kill") else 100
    expect = {"same_results": True, "recovery": {"min": f"{least}us", "max": f"{least + 100}us"}}
    job = {"size": "4KiB", "iters": 8, "algo": "ring"}
    drill = drill_of([f"{fault},at=30us"], job=job, expect=expect)
    report = DrillReport(drill, drill.run.execute(), drill.without_faults().execute())
    assert [check for check in report.checks() if not check.ok] == []


@pytest.mark.parametrize(
    ("where", "places"),
    [
        ("host1", {"xpu2", "xpu3", "nic2", "nic3", "upnic2", "upnic3", "upsw1"}),
        ("upnic2", {"upnic2"}),
        ("upnic2-upsw1", {"upnic2-upsw1"}),
    ],
)
def test_a_diagnosis_may_be_expected_at_a_server_or_a_scale_up_nic(where, places):
    assert drill_of([], expect={"diagnosis": {"where": where}}).places >= places
    assert "nic0" not in drill_of([], expect={"diagnosis": {"where": where}}).places
