"""Campaigns with gray failures and maintenance are clean, and the judge knows what each may cause."""

from collections import Counter

import pytest

from fabriclab.api.campaigns import plan_campaign
from fabriclab.api.listener import PYTHON
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.experiments.chaos import gray_draws
from fabriclab.orchestrator.experiments.chaos.trial import try_out
from fabriclab.orchestrator.experiments.drill.invariants import must_succeed
from fabriclab.orchestrator.run.launch import RunOptions
from tests.support import LEAF_SPINE, PLANES, counted, servers

FABRICS = [("plain", PLANES), ("plain", LEAF_SPINE), ("rocev2", {}), (servers(), {})]
KINDS = {"switch", "slow xPU", "miscompute", "manager", "drain", "upgrade", "every"}


def new_kinds_in(scenario):
    for fault in scenario["faults"]:
        degraded = fault.get("degrade", "-")
        if "-" not in degraded:
            yield "slow xPU" if "speed" in fault["set"] else "switch"
        if fault.get("kill") == "manager":
            yield "manager"
        if "upgrade" in fault:
            yield "upgrade"
        elif "flap" not in fault:
            yield from KINDS.intersection(fault)


@pytest.mark.slow
@counted(4, 2000)
def test_runs_with_the_new_faults_are_clean(count, monkeypatch):
    """Only runs that have drawn one of them count."""
    monkeypatch.setattr(gray_draws, "_CHANCE_OF_ANY", 1)
    drawn = Counter()
    for seed, (topology, settings) in enumerate(FABRICS):
        campaign = plan_campaign(topology, {"set": settings, "seed": 2100 + seed}, PYTHON)
        number, left = 0, count // len(FABRICS)
        while left:
            report = campaign.run(number)
            assert not report.violation, (campaign.seed, number, report.scenario)
            kinds = set(new_kinds_in(report.scenario))
            drawn.update(kinds)
            left -= bool(kinds)
            number += 1
    assert len(drawn) >= (len(KINDS) if count > 100 else 2), drawn


def trial(*faults, **job):
    job = {"collective": "allreduce", "algo": "ring", "size": "16KiB", "iters": 3, "ranks": 2, **job}
    scenario = {"version": 1, "topology": "plain", "set": PLANES, "job": job, "faults": list(faults)}
    return try_out({**scenario, "expect": {"invariants": True}}, RunOptions(workers=0))


@pytest.mark.parametrize(
    ("faults", "owed"),
    [
        ([{"kill": "manager"}], True),
        ([{"kill": "manager"}, {"kill": "sw0"}], False),
        ([{"kill": "manager", "duration": "1ms"}, {"kill": "sw0"}], True),
        ([{"kill": "manager", "duration": "6ms"}, {"kill": "sw0"}], False),
        ([{"kill": "manager"}, {"kill": "sw0"}, {"restart": "manager", "at": "1us"}], True),
        ([{"degrade": "sw*", "set": {"latency": "5us", "buffer": "9KiB", "loss": "2%"}}], True),
        ([{"degrade": "sw*", "set": {"loss": 1}}], False),
    ],
)
def test_what_the_judge_demands(faults, owed):
    tried = trial(*faults)
    assert must_succeed(tried.drill.run, tried.outcome) == owed


def test_a_wrong_addition_excuses_a_wrong_result_and_no_success(monkeypatch):
    assert not trial({"miscompute": "xpu0"}).violation
    monkeypatch.setattr("fabriclab.numerics.miscomputing._far_from", lambda _, value: value)
    assert trial({"miscompute": "xpu0"}).violation.kind == "Unnoticed"


def test_a_manager_that_never_catches_up_is_caught(monkeypatch):
    faults = [{"kill": "manager", "duration": "1ms"}, {"restart": "sw*", "at": "1us"}]
    assert not trial(*faults, algo="switch").violation
    monkeypatch.setattr(ManagerLife, "restart", lambda self: None)
    assert trial(*faults, algo="switch").violation.kind == "PeerUnreachable"
