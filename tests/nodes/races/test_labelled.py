"""Programs that a model wrote from the manual, without sight of the checker. They are kept as written.

A `racy_` one marks its racing lines with `# racy`, and a `clean_` one has no race.
"""

from pathlib import Path

import pytest

import fabriclab
from tests.nodes.races.support import racing_lines

PROGRAMS = sorted((Path(__file__).parent / "labelled").glob("*.py"))
QUICK = {"racy_exit_stack_scrubs_early", "racy_halo_shared_counter", "clean_spin_lock"}
# docs/races.md lists its kind under what the checker cannot see.
UNSEEN = {"racy_countdown_raised_too_late"}


def case(path):
    return pytest.param(path, id=path.stem, marks=() if path.stem in QUICK else pytest.mark.slow)


def test_the_programs_are_those_that_the_manual_counts():
    labels = [path.stem.split("_")[0] for path in PROGRAMS]
    assert (labels.count("racy"), labels.count("clean")) == (66, 66)


@pytest.mark.parametrize("path", [case(path) for path in PROGRAMS])
def test_a_program_is_judged_as_it_is_labelled(path):
    lines = enumerate(path.read_text().splitlines(), 1)
    marked = {number for number, line in lines if line.endswith("# racy")}
    assert bool(marked) == path.stem.startswith("racy")
    result = fabriclab.run("plain", program=path, ranks=4, workers=0, races=True, check=False)
    assert {rank.error.type for rank in result.ranks if rank.error} <= {"DataRace", "Aborted"}
    assert racing_lines(result) == (set() if path.stem in UNSEEN else marked)
