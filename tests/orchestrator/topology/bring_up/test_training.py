"""A cable runs at the rate that its ends have settled on."""

import math

import pytest

from fabriclab import ConfigError
from fabriclab.orchestrator.topology.planning.admission import require_admitted
from tests.orchestrator.topology.bring_up.fabrics import HEADER, MTU, found, load, per_frame, wire_ns


def with_rates(nic, switch):
    ends = {"nic0": nic, "sw0": switch}
    return {"devices": [{"match": name, "rates": [f"{n}Gbps" for n in each]} for name, each in ends.items()]}


def trains(outcome):
    return {"overrides": [{"match": "nic0-sw0", "set": {"training": outcome}}]}


def test_the_best_rate_that_both_have_and_the_cable_takes(tmp_path):
    settings = with_rates([800, 200, 100, 50], [800, 400, 100, 50])
    assert per_frame(tmp_path, settings)[1] == wire_ns(MTU + HEADER, 100)
    assert found(load(settings), "slowed") == [
        "nic0-sw0 trained to 100 Gb/s, not 400 Gb/s, the best that both ends have"
    ]


def test_a_stated_rate(tmp_path):
    assert per_frame(tmp_path, trains("160Gbps"))[1] == wire_ns(MTU + HEADER, 160)


@pytest.mark.parametrize(
    ("settings", "why"), [(trains("fail"), "failed to train"), (with_rates([200], [400]), "share no rate")]
)
def test_a_cable_that_does_not_train_is_out_of_service(settings, why):
    with pytest.raises(ConfigError, match=f"xpu0 is cut off from xpu1: .*nic0-sw0 {why}"):
        require_admitted(load(settings), range(8))


@pytest.mark.slow
def test_a_chance_of_failure_follows_its_closed_form_and_its_seed():
    cables, chance = 512, 0.7
    settings = {"shape.xpus": cables, "links.training_failure": chance}
    survey, again, other = (load(settings | {"manager.seed": seed}).survey for seed in (1, 1, 2))
    assert survey == again and survey.rates != other.rates
    # Two attempts at each of three rates.
    step, rates = chance**2, list(survey.rates.values())
    for count, share in (
        (rates.count(200 * 10**9), step * (1 - step)),
        (rates.count(100 * 10**9), step**2 * (1 - step)),
        (len(survey.shut), step**3),
    ):
        assert abs(count - cables * share) < 3.5 * math.sqrt(cables * share * (1 - share))
