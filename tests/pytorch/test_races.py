"""`--races` in scripts. The cases are model-labelled, and all run in one launch."""

import ast
import shlex
from pathlib import Path

import pytest

import fabriclab

pytestmark = [pytest.mark.torch, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).parent / "scripts"
LABELLED = SCRIPTS / "labelled_races.py"
LINES = LABELLED.read_text().splitlines()
CASES = {
    node.name: range(node.lineno, node.end_lineno + 1)
    for node in ast.parse("\n".join(LINES)).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith(("racy_", "clean_"))
}


def marked(word, numbers):
    return [number for number in numbers if word in LINES[number - 1].partition("  # ")[2]]


def pairs(races):
    return {(race.first.line, race.second.line) for race in races}


def launch(script, **options):
    return fabriclab.run("upn512", script=script, ranks=2, workers=0, check=False, **options)


@pytest.fixture(scope="module")
def labelled():
    with pytest.warns(Warning, match="nothing waits"):
        return launch(LABELLED, races=True)


@pytest.mark.parametrize("case", CASES)
def test_a_case_has_the_races_of_its_labels(labelled, case):
    lines = CASES[case]
    expected = {(first, second) for first in marked("first", lines) for second in marked("second", lines)}
    assert bool(expected) == case.startswith("racy_")
    assert {pair for pair in pairs(labelled.races) if pair[1] in lines} == expected


def test_each_race_is_reported_once_at_the_scripts_own_lines(labelled):
    assert not labelled.ok
    assert {rank.error.type for rank in labelled.ranks if rank.error} == {"DataRace"}
    assert len(labelled.races) == len(marked("second", range(1, len(LINES))))
    assert {race[side].file for race in labelled.races for side in ("first", "second")} == {str(LABELLED)}
    words = shlex.split(labelled.races[0].command)
    assert words[:3] == ["fabriclab", "torchrun", "upn512"]
    assert "--races" in words and words[-1] == str(LABELLED)


@pytest.mark.parametrize(
    ("case", "accesses", "elements", "cure"),
    [
        ("racy_other_dtype", ("allreduce", "write"), "element 15", "wait() for the allreduce"),
        ("racy_forward_of_what_has_not_come", ("recv", "send"), "elements 0 to 7", "wait() for the recv"),
        ("racy_two_groups", ("allgather", "allreduce"), "elements 0 to 7", "one group"),
        ("racy_wait_on_another_stream", ("allreduce", "read"), "elements 0 to 7", "wait_stream()"),
        ("racy_side_stream_is_not_waited_for", ("write", "read"), "elements 0 to 7", "wait_stream()"),
    ],
)
def test_a_race_says_what_it_is(labelled, case, accesses, elements, cure):
    (race,) = (race for race in labelled.races if race.second.line in CASES[case])
    assert (race.first.access, race.second.access) == accesses
    assert race.elements == elements
    assert cure in race.cure


def test_a_call_that_nothing_waits_for_gives_a_warning(labelled):
    (line,) = marked("unawaited", range(1, len(LINES)))
    (warning,) = labelled.warnings
    assert f"nothing waits for the allreduce at {LABELLED}:{line}" in warning


def test_pytorchs_own_parallelism_has_no_race_and_checking_changes_nothing():
    checked, plain = (
        launch(SCRIPTS / "race_free.py", compute_rate="1TFLOPS", races=races) for races in (True, False)
    )
    assert checked.races == []
    assert checked.ok and not checked.warnings
    assert (checked.digest, checked.time_us) == (plain.digest, plain.time_us)


@pytest.mark.soak
@pytest.mark.parametrize("options", [{"as_gpu": True}, {"schedule": "hostile"}])
def test_the_verdicts_are_the_same_as_a_gpu_and_under_the_hostile_schedule(labelled, options):
    with pytest.warns(Warning, match="nothing waits"):
        again = launch(LABELLED, races=True, **options)
    assert pairs(again.races) == pairs(labelled.races)
    assert launch(SCRIPTS / "race_free.py", races=True, **options).ok
