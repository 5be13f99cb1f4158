"""Flows against frames, on the seeded cases of `benchmarks/flow_against_timing.py`."""

import pytest

from benchmarks.flow_against_timing import (
    FAULTS,
    PROFILES,
    REPORTED_SEEDS,
    SHAPES,
    draw_cases,
    measure,
    print_distribution,
    rankings,
    share_within_target,
)
from tests.support import ROOT


def measured_on(seeds):
    return [measure(case) for seed in seeds for case in draw_cases(seed)]


def healthy(measured):
    return [each for each in measured if each.case.fault == "healthy"]


@pytest.mark.slow
def test_a_few_cases_are_on_target():
    """These seeds draw a scatter and a gather, which are quick in frames."""
    measured = measured_on([1019, 1021])
    assert all(each.ends_alike for each in measured)
    assert healthy(measured) and share_within_target(healthy(measured)) == 1
    assert rankings(measured) and all(rankings(measured))


@pytest.mark.soak
@pytest.mark.timeout(3000)
def test_the_distribution_is_the_one_in_the_manual(capsys):
    measured = measured_on(REPORTED_SEEDS)
    assert {each.case.profile for each in measured} == set(PROFILES)
    assert {each.case.shape for each in measured} == set(SHAPES)
    assert {each.case.fault for each in measured} == {"healthy", *FAULTS}
    assert all(each.ends_alike for each in measured)
    for has_queue in (False, True):
        assert share_within_target([each for each in healthy(measured) if each.has_queue == has_queue]) >= 0.9
    assert all(rankings(healthy(measured)))
    print_distribution(measured)
    manual = (ROOT / "docs/fidelity.md").read_text()
    assert [line for line in capsys.readouterr().out.splitlines() if line not in manual] == []
