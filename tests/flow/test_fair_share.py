"""The solver, against closed forms and against progressive filling done literally."""

import numpy as np
import pytest

from fabriclab.flow.fair_share import fair_rates
from fabriclab.flow.segments import Segments
from fabriclab.model.settings import TrafficClass

ONE_CLASS = [TrafficClass(priority=0, weight=1)]


def solve(paths, capacities, limits=None, class_of=None, classes=ONE_CLASS):
    """A path is its channels, or maps each to the share of the flow that crosses it."""
    segments = Segments(len(capacities) + 1, unlimited_channel=len(capacities))
    shares = [path if isinstance(path, dict) else dict.fromkeys(path, 1) for path in paths]
    rows = [
        np.array([[segments.number({channel: share}) for channel, share in each.items()]]) for each in shares
    ]
    crossings = segments.crossings(segments.stacked(rows))
    return fair_rates(
        crossings,
        np.array([*capacities, np.inf], float)[crossings.channels],
        np.full(len(paths), 1e9) if limits is None else np.array(limits, float),
        np.zeros(len(paths), int) if class_of is None else np.array(class_of),
        classes,
    )


def filled_literally(shares, capacities, limits):
    """`shares` is by flow and channel. All flows speed up until the next channel or limit stops some."""
    rates = np.zeros(len(shares))
    is_free = np.ones(len(shares), bool)
    while is_free.any():
        demand = shares[is_free].sum(axis=0)
        room = (capacities - rates @ shares)[demand > 0] / demand[demand > 0]
        rates[is_free] += min(room.min(), (limits - rates)[is_free].min())
        is_full = capacities - rates @ shares < 1e-9
        is_free &= ~shares[:, is_full].any(axis=1) & (limits - rates > 1e-9)
    return rates


def test_a_long_flow_has_the_share_of_its_most_crowded_link():
    rates = solve([[0, 1], [0], [1], [1]], [12, 12])
    assert rates == pytest.approx([4, 8, 4, 4])


def test_what_a_limited_flow_leaves_goes_to_the_others():
    assert solve([[0], [0], [0]], [12], limits=[2, 100, 100]) == pytest.approx([2, 5, 5])


def test_a_sprayed_flow_is_held_by_its_slowest_branch():
    assert solve([{0: 0.5, 1: 0.5}], [10, 1]) == pytest.approx([2])


def test_a_flow_on_a_dead_channel_takes_nothing_from_the_others():
    assert solve([[0, 1], [1]], [0, 10]) == pytest.approx([0, 10])


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_have_the_rates_of_literal_filling(seed):
    random = np.random.default_rng(seed)
    shares = random.choice([0, 0, 0, 0, 0.25, 1], size=(30, 12))
    shares[np.arange(30), random.integers(12, size=30)] = 1
    capacities = random.choice([1.0, 4, 10], size=12)
    limits = random.choice([0.05, 0.5, 100], size=30)
    paths = [{int(channel): row[channel] for channel in np.flatnonzero(row)} for row in shares]
    rates = solve(paths, capacities, limits)
    assert rates == pytest.approx(filled_literally(shares, capacities, limits), rel=0.01)
    assert np.all(rates @ shares <= capacities * (1 + 1e-9))


def test_a_lower_priority_has_only_what_the_higher_leaves():
    classes = [TrafficClass(priority=0, weight=100), TrafficClass(priority=1, weight=1)]
    rates = solve([[0], [0, 1], [1]], [10, 4], class_of=[0, 1, 0], classes=classes)
    assert rates == pytest.approx([6, 4, 0])


def test_classes_share_a_link_by_weight_however_many_flows_they_have():
    classes = [TrafficClass(priority=0, weight=3), TrafficClass(priority=0, weight=1)]
    rates = solve([[0], [0], [0], [0]], [12], class_of=[0, 1, 1, 1], classes=classes)
    assert rates == pytest.approx([9, 1, 1, 1])


def test_what_a_class_cannot_use_goes_to_the_others_by_their_weights():
    classes = [TrafficClass(priority=0, weight=weight) for weight in (6, 3, 1)]
    rates = solve([[0, 1], [0], [0]], [10, 2], class_of=[0, 1, 2], classes=classes)
    assert rates == pytest.approx([2, 6, 2], rel=0.01)


def test_flows_of_one_class_stay_fair_where_only_one_of_them_meets_another_class():
    classes = [TrafficClass(priority=0, weight=1), TrafficClass(priority=0, weight=1)]
    rates = solve([[0, 1], [1], [0]], [20, 10], class_of=[0, 0, 1], classes=classes)
    assert rates == pytest.approx([5, 5, 15], rel=0.01)
