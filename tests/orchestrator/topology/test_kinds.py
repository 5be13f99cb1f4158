"""A kind of fault is found by itself, and one that is incomplete is refused as it is imported."""

import importlib
import sys

import pytest

from fabriclab.orchestrator.topology.faults.entries import FAULT_KINDS
from fabriclab.orchestrator.topology.faults.fault import Fault
from fabriclab.orchestrator.topology.keys.kinds import find_kinds, merged_keys

SOURCE = """
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.keys import FaultKeys

class DimKeys(FaultKeys):
    level: int = 1

class Dim(Fault):
    key = "dim"
    help = "Dims these links."
    takes = ("level",)
    names = Target.LINKS
    can_last = True
    effect = Effect.SLOWDOWN
    entry: DimKeys
    def act(self, fabric): pass
    def undo(self, fabric): pass
    def longest_outage(self): pass
"""


@pytest.fixture
def kinds_in(tmp_path, monkeypatch):
    """Finds the kinds in a package that has one module for each source."""

    def find(*sources):
        (tmp_path / "new_kinds").mkdir()
        for number, source in enumerate(sources):
            (tmp_path / f"new_kinds/kind{number}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return find_kinds(importlib.import_module("new_kinds"), Fault)

    yield find
    for name in [name for name in sys.modules if name.startswith("new_kinds")]:
        del sys.modules[name]


def test_a_new_module_is_found_and_its_keys_join_the_others(kinds_in):
    kinds = kinds_in(SOURCE)
    assert list(kinds) == ["dim"]
    keys = merged_keys([*FAULT_KINDS.values(), *kinds.values()])
    entry = keys.model_validate({"level": 3, "nth": 2})
    assert entry.given() == {"nth": 2, "level": 3}
    assert isinstance(entry, kinds["dim"].keys_model())


@pytest.mark.parametrize(
    ("left_out", "message"),
    [
        ("def act", "Dim lacks act"),
        ("def undo", "Dim lacks undo"),
        ("def longest_outage", "Dim lacks longest_outage"),
        ("key =", "Dim lacks key"),
        ("help =", "Dim lacks help"),
        ("names =", "Dim lacks names"),
        ("can_last =", "Dim lacks can_last"),
        ("effect =", "Dim lacks effect"),
        ("entry:", "Dim lacks a declaration of the key 'level'"),
    ],
)
def test_an_incomplete_kind_is_refused(kinds_in, left_out, message):
    lines = [line for line in SOURCE.splitlines() if not line.strip().startswith(left_out)]
    with pytest.raises(TypeError, match=message):
        kinds_in("\n".join(lines))


def test_two_kinds_cannot_have_one_key(kinds_in):
    with pytest.raises(TypeError, match="has the key 'dim', as Dim does"):
        kinds_in(SOURCE, SOURCE.replace("class Dim(", "class Dimmer("))


@pytest.mark.parametrize("key", ["nth", "duration"])
def test_a_kind_cannot_declare_a_key_that_is_declared_already(kinds_in, key):
    kinds = kinds_in(SOURCE.replace("level", key))
    with pytest.raises(TypeError, match=f"both declare the key '{key}'"):
        merged_keys([*FAULT_KINDS.values(), *kinds.values()])
