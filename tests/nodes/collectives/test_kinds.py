"""A collective that is added in part fails at once."""

import dataclasses
import inspect

import pytest

from fabriclab import Group
from fabriclab.nodes.collectives import choice
from fabriclab.nodes.collectives.kinds import ALLREDUCE, COLLECTIVES


@pytest.mark.parametrize("collective", COLLECTIVES.values(), ids=COLLECTIVES)
def test_the_group_and_every_algorithm_take_the_declared_arguments(collective):
    method = list(inspect.signature(getattr(Group, collective.name)).parameters)
    assert tuple(method[1 : method.index("algo")]) == collective.arguments
    for algo in choice.algorithms_of(collective):
        function = list(inspect.signature(getattr(choice.ALGORITHMS[algo], collective.name)).parameters)
        assert tuple(function[1 : function.index("state")]) == collective.arguments


def test_a_collective_without_algorithms_is_refused(monkeypatch):
    monkeypatch.setitem(COLLECTIVES, "scan", dataclasses.replace(ALLREDUCE, name="scan"))
    with pytest.raises(TypeError, match=r"scan\(group, x, op, state\)' to: direct, halving-doubling, ring"):
        choice._require_the_usual_algorithms()
