"""What follows from a controller is declared by its class, and does not hang on its name."""

import pytest

from fabriclab.transport.congestion.built_in import REGISTERED, BuiltInController, Traits, register
from fabriclab.transport.congestion.choice import controller_names, fallback_order
from tests.traffic import MIB, incast, send


def test_the_controllers_register_themselves_in_a_fixed_order():
    assert controller_names() == ["dcqcn", "hpcc", "nscc", "rccc", "tcp"]
    assert fallback_order() == ["nscc", "hpcc", "dcqcn", "rccc", "tcp"]


@pytest.mark.parametrize("name", controller_names())
def test_under_another_name_a_controller_gives_the_same_run(name, monkeypatch):
    monkeypatch.setitem(REGISTERED, "other", type("Other", (REGISTERED[name],), {"name": "other"}))
    flows = incast(3, MIB // 2)
    own = send(flows, {"transport.congestion": name}, workers=0)
    other = send(flows, {"transport.congestion": "other"}, workers=0)
    assert other.digest == own.digest


def test_a_half_declared_controller_is_refused():
    with pytest.raises(TypeError, match="must set 'fallback_rank'"):
        register(type("Half", (BuiltInController,), {"name": "half", "traits": Traits()}))


def test_a_name_is_taken_only_once():
    with pytest.raises(TypeError, match="another controller is called 'hpcc'"):
        register(type("Twin", (REGISTERED["hpcc"],), {}))
