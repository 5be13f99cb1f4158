"""What follows from a controller is declared by its class, and does not hang on its name."""

import pytest

from fabriclab.transport.congestion.built_in import REGISTERED, BuiltInController, Traits, register
from fabriclab.transport.congestion.choice import controller_names, fallback_order


def test_the_controllers_register_themselves_in_a_fixed_order():
    assert controller_names() == ["dcqcn", "hpcc", "nscc", "rccc", "tcp"]
    assert fallback_order() == ["nscc", "hpcc", "dcqcn", "rccc", "tcp"]


def test_a_half_declared_controller_is_refused():
    with pytest.raises(TypeError, match="must set 'fallback_rank'"):
        register(type("Half", (BuiltInController,), {"name": "half", "traits": Traits()}))


def test_a_name_is_taken_only_once():
    with pytest.raises(TypeError, match="another controller is called 'hpcc'"):
        register(type("Twin", (REGISTERED["hpcc"],), {}))
