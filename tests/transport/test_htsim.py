"""Against the Ultra Ethernet Consortium's simulator, whose figures are in benchmarks/htsim.py."""

import runpy

import pytest

from tests.support import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/htsim.py"))
CASES = BENCHMARK["CASES"]
QUICK = [name for name in CASES if not any(word in name for word in ("127", "ECMP", "All-to-all"))]


@pytest.mark.parametrize(
    "case",
    [
        *(pytest.param(CASES[name]._replace(seeds=1), id=f"{name}, one seed") for name in QUICK),
        *(pytest.param(case, id=name, marks=pytest.mark.soak) for name, case in CASES.items()),
    ],
)
def test_the_last_flow_ends_when_theirs_does_and_as_many_frames_are_resent(case):
    end, resent = BENCHMARK["measure"](case)
    assert case.bounds[0] <= end <= case.bounds[1]
    assert case.resent / 2 <= resent <= 2 * case.resent
