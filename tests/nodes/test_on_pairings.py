"""A slice of the semantics and collective tests on two networks. `test_all_on_pairings` has the rest."""

import itertools
from unittest import mock

import numpy as np
import pytest

from tests.nodes.collectives.reference import TENSOR_PAIRS, check_calls, make_call
from tests.nodes.pairings import PAIRINGS, PairedFabric
from tests.nodes.services import (
    test_group_windows,
    test_load_store,
    test_memory,
    test_push_pull,
    test_send_recv,
)
from tests.support import EVERY_DEVICE


def collectives(fabric):
    """One call of each collective, by an algorithm that moves on from pairing to pairing."""
    rng = np.random.default_rng(0)
    pairs = TENSOR_PAIRS[list(PAIRINGS).index(fabric.pairing) :: 4]
    calls = [
        make_call(rng, *pair, 5, (300,), np.dtype(np.float32)) for pair in pairs if fabric.offers(pair[1])
    ]
    counters = check_calls(fabric.run, calls).counters
    assert min(counters.retransmitted, counters.duplicated, counters.reordered) > 0


def windows(fabric):
    with mock.patch.object(test_memory, "run", fabric.run_on):
        test_memory.test_a_lock_on_compare_swap_excludes()


SLICE = {
    "windows": windows,
    "load and store": test_load_store.test_no_later_access_passes_a_store,
    "send and recv": test_send_recv.test_small_messages_do_not_pass_large_ones_of_the_same_pair_and_tag,
    "push and pull": test_push_pull.test_implicit_pushes_and_stores_act_in_order,
    "group windows": lambda fabric: test_group_windows.test_neither_passes_an_earlier_store(fabric, "planes"),
    "collectives": collectives,
}


def cases():
    """Processes are slow to start, so CI tries each test in them on one pairing, and the soak on the rest."""
    for (row, test), (column, pairing) in itertools.product(enumerate(SLICE), enumerate(PAIRINGS)):
        yield test, pairing, ()
        marks = pytest.mark.slow if row % len(PAIRINGS) == column else pytest.mark.soak
        yield pytest.param(test, pairing, (2, EVERY_DEVICE), marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("test", "pairing", "placements"), list(cases()), ids=str)
def test_it_holds_with_loss_on_both_networks(test, pairing, placements):
    SLICE[test](PairedFabric(pairing, placements=placements))
