"""The constants of the built-in controllers, as a topology sets them."""

import functools

import pytest

import fabriclab
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.keys.controller_keys import given_constants, tunable_controllers
from fabriclab.orchestrator.topology.loading.load import load_topology
from fabriclab.transport.congestion.choice import constants_of, make_controller
from fabriclab.transport.congestion.controller import Ack, NetworkPath
from tests.support import servers
from tests.traffic import FRAME_US, MIB, incast, send

PATH = NetworkPath(rate=10**11, round_trip=10e-6, frame=4160, trims=False)
# For each constant: its default as the manual gives it, and another value.
VALUES = {
    "dcqcn": {
        "g": ("1/16", "1/2"),
        "f": (5, 1),
        "rai": ("1%", "10Gbps"),
        "rhai": ("5%", "20%"),
        "rmin": ("0.25%", "30Gbps"),
        "alpha_interval": ("3rtt", "1us"),
        "decrease_interval": ("3rtt", "20us"),
        "increase_interval": ("3rtt", "1rtt"),
    },
    "hpcc": {"eta": (0.95, 0.7), "max_stage": (5, 0), "rai": ("0.4%", "2Gbps"), "rmin": ("0.25%", "30%")},
    "nscc": {
        "target_qdelay": ("1rtt", "1us"),
        "alpha": (4, 40),
        "fi": (5, 500),
        "fi_scale": (0.25, 2),
        "eta": (0.15, 5),
        "gamma": (0.8, 0.1),
        "delay_alpha": (0.0125, 0.5),
        "maxwnd": (1.5, 0.5),
        "qa_threshold": (4, 100),
        "qa_gate": (3, 10),
    },
}
EACH = [(controller, key) for controller, keys in VALUES.items() for key in keys]


def loaded(settings, topology="plain"):
    return load_topology(topology, [(key, Document.of(value, "set")) for key, value in settings.items()])


def controller_with(name, **constants):
    keys = loaded({f"transport.{name}": constants}).keys.transport
    return make_controller(name, PATH, given_constants(keys))


def ack(now, *, marked=False, delay=0.0):
    return Ack(now, 4160, PATH.round_trip + delay, delay, marked, hops=(), in_flight=0)


@functools.cache
def digest(controller, *constants):
    """Of an incast whose short flows end early, so that the long one must slow down and then recover."""
    flows = [*incast(14, MIB // 16), (15, 0, 2 * MIB)]
    settings = {"transport.congestion": controller, f"transport.{controller}": dict(constants)}
    settings["switch.ecn"] = ["40KiB", "400KiB"]
    if controller == "dcqcn":
        settings["links.delay"] = "100ns"
    return send(flows, settings, workers=0).digest


def test_every_constant_is_tried_here():
    assert {name: set(constants_of(name)) for name in tunable_controllers()} == {
        name: set(keys) for name, keys in VALUES.items()
    }


@pytest.mark.parametrize("controller", VALUES)
def test_the_defaults_written_out_give_the_same_run(controller):
    defaults = [(key, default) for key, (default, _) in VALUES[controller].items()]
    assert digest(controller, *defaults) == digest(controller)


@pytest.mark.parametrize(("controller", "key"), EACH)
def test_each_constant_changes_a_run(controller, key):
    _, other = VALUES[controller][key]
    # In so short an incast, quick adapt would cut the cwnd before any multiplicative decrease is due.
    beside = [("qa_gate", 30), ("delay_alpha", 1)] if key == "gamma" else []
    assert digest(controller, (key, other), *beside) != digest(controller, *beside)


def test_dcqcn_follows_the_published_steps_in_absolute_units():
    controller = controller_with(
        "dcqcn", f=1, rai="40Mbps", rhai="400Mbps", decrease_interval="4us", increase_interval="300us"
    )
    for now in (0, 301e-6):
        controller.on_ack(ack(now, marked=True))
    # The first cut halves the rate, and one step of fast recovery leaves the second cut a target of 75%.
    target = 75e9
    rate = controller.rate
    for step, raised_by in enumerate([0, 40e6, 400e6, 400e6], 1):
        controller.on_ack(ack(302e-6 + step * 300e-6))
        target += raised_by
        rate = (rate + target) / 2
        assert controller.rate == pytest.approx(rate)


def test_a_least_rate_above_the_line_rate_is_the_line_rate():
    controller = controller_with("dcqcn", rmin="1Tbps")
    controller.on_ack(ack(0, marked=True))
    assert controller.rate == PATH.rate


def test_hpcc_holds_the_link_at_eta():
    result = send(incast(2, 4 * MIB), {"transport.congestion": "hpcc", "transport.hpcc.eta": 0.6}, workers=0)
    assert 2048 * FRAME_US / result.time_us == pytest.approx(0.6, abs=0.02)


def test_nscc_decreases_by_gamma_times_the_excess_over_the_target():
    controller = controller_with("nscc", target_qdelay="5us", gamma=0.5, delay_alpha=1, eta=0, maxwnd=2)
    controller.on_ack(ack(0, marked=True, delay=8e-6))
    assert controller.window == pytest.approx(2 * PATH.bdp * (1 - 0.5 * 3 / 8))


@pytest.mark.parametrize(
    ("key", "value", "told"),
    [
        ("dcqcn.g", 2, "transport.dcqcn.g: expected a number from"),
        ("dcqcn.f", 1.5, "transport.dcqcn.f: .*whole number"),
        ("dcqcn.rai", 40, "transport.dcqcn.rai: .*such as 40Mbps or 1%"),
        ("dcqcn.rai", "200%", "such as 40Mbps or 1%"),
        ("dcqcn.alpha_interval", 55, "such as 55us or 3rtt"),
        ("dcqcn.alpha_interval", "0rtt", "such as 55us or 3rtt"),
        ("hpcc.eta", "nan", "expected a number"),
        ("hpcc.maxstage", 0, "unknown key.*max_stage"),
        ("gamma", 0.5, "it belongs under 'nscc'"),
    ],
)
def test_a_bad_constant_is_refused(key, value, told):
    with pytest.raises(fabriclab.ConfigError, match=told):
        loaded({f"transport.{key}": value})


def test_constants_of_a_controller_that_is_not_in_use_get_a_warning():
    settings = {"transport.congestion": "hpcc", "transport.hpcc.eta": 0.9, "scale_up.transport.hpcc.eta": 0.9}
    (warning,) = advice_on(loaded(settings, servers()))
    assert "scale_up.transport.hpcc does nothing without scale_up.transport.congestion: hpcc" in warning


def test_those_of_a_controller_that_some_nics_fall_back_on_get_none():
    settings = {"transport.congestion": "hpcc", "transport.dcqcn.f": 1}
    settings["devices"] = [{"match": "nic0", "controllers": ["dcqcn"]}]
    assert not any("does nothing" in line for line in advice_on(loaded(settings)))
