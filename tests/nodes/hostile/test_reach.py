"""The hostile schedule breaks orders that a natural run keeps, and the manual does not guarantee."""

import pytest

import fabriclab
from tests.nodes.hostile.programs import ASSUMPTIONS
from tests.support import errors


def run(program, **options):
    return fabriclab.run("upn512", program, set={"shape.xpus": 3}, workers=0, check=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("assumption", ASSUMPTIONS)
def test_it_is_broken_within_twenty_seeds(assumption):
    program = ASSUMPTIONS[assumption]
    assert run(program).ok
    assert any("AssertionError" in errors(run(program, schedule="hostile", seed=seed)) for seed in range(20))
