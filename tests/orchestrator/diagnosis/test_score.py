import pytest

from fabriclab.orchestrator.diagnosis.finding import Cause
from tests.orchestrator.diagnosis.causes import DRAWS
from tests.orchestrator.diagnosis.score import PAIRS, RUNS, score, score_aloud, with_a_second_fault

# These seeds give small trials, of old causes and new.
SLICE = [4, 8, 10, 11, 13, 14, 17, 70, 72, 77]


def test_every_cause_is_drawn():
    assert {draw.cause for draw in DRAWS} == set(Cause)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SLICE)
def test_a_drawn_fault_is_named_and_its_absence_is_not(seed):
    run = score(seed)
    assert run.is_right and not run.clean.findings, run


def test_two_drawn_faults_are_both_named():
    pair = with_a_second_fault(score(122))
    assert len(pair.truths) == 2 and pair.is_right, pair


@pytest.mark.soak
@pytest.mark.timeout(3000)
def test_the_score_on_seeds_and_fabrics_that_the_rules_never_saw():
    runs = score_aloud()
    singles = [run for run in runs if len(run.truths) == 1]
    pairs = [run for run in runs if len(run.truths) == 2]
    assert len(singles) == RUNS and len(pairs) >= 0.9 * PAIRS
    assert sum(run.is_right for run in singles) >= 0.95 * RUNS
    assert sum(not run.clean.findings for run in singles) >= 0.98 * RUNS
    assert sum(run.is_right for run in pairs) >= 0.85 * len(pairs)
