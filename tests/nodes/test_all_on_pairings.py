"""The semantics and collective tests once more, on each pairing of profiles and with loss on both networks.

pytest collects the tests that are imported here, and gives them this file's `fabric`. Those that time one
network, or break a part of it by name, are left out.
"""
# ruff: noqa: F401

from functools import partial

import pytest

from tests.nodes.collectives.test_against_numpy import (
    test_a_mean_of_fp16_does_not_overflow_on_the_way,
    test_awkward_shapes_and_types,
    test_every_dtype_with_every_op,
    test_general_floats_give_the_same_bits_on_every_rank_and_under_loss,
    test_nobody_leaves_a_barrier_before_the_last_has_come,
    test_tensors_of_several_bursts_on_a_hostile_fabric,
)
from tests.nodes.pairings import PAIRINGS, PairedFabric
from tests.nodes.services import test_memory
from tests.nodes.services.test_group_windows import (
    test_a_bad_access_changes_nothing,
    test_a_pull_gives_the_reduction_in_every_dtype,
    test_a_push_reaches_every_member_before_its_signal,
    test_free_waits_for_a_push_and_a_pull_under_way,
    test_free_waits_for_a_push_that_is_behind_a_store,
    test_neither_passes_an_earlier_store,
)
from tests.nodes.services.test_load_store import (
    test_a_bad_access_is_refused_at_once_and_changes_nothing,
    test_after_a_flush_everything_is_in_every_peers_memory,
    test_an_element_comes_back_as_it_was_stored,
    test_no_later_access_passes_a_store,
    test_stores_act_in_order_when_frames_are_sprayed_and_lost,
)
from tests.nodes.services.test_push_pull import (
    test_a_batch_signals_once_when_all_of_it_has_landed,
    test_a_batch_that_reaches_outside_changes_nothing,
    test_a_pulled_batch_gives_arrays_of_ones_own,
    test_a_refused_push_is_heard_of_though_only_a_flush_waits_for_it,
    test_each_tensor_of_a_stream_is_whole_when_its_flag_is_set,
    test_implicit_pushes_and_stores_act_in_order,
)
from tests.nodes.services.test_send_recv import (
    test_cancelled_receives_keep_the_order_of_messages,
    test_only_a_large_send_waits_for_its_recv,
    test_recv_any_gets_each_message_once_and_each_senders_in_order,
    test_small_messages_do_not_pass_large_ones_of_the_same_pair_and_tag,
    test_waiting_receivers_are_served_oldest_first,
)

pytestmark = pytest.mark.soak


@pytest.fixture(params=PAIRINGS)
def pairing(request):
    return request.param


@pytest.fixture
def fabric(request, pairing):
    """With `--fabric-workers`, each run is also made in that placement, and must come out the same."""
    workers = request.config.getoption("fabric_workers")
    made = PairedFabric(pairing, seed=getattr(request, "param", 0), placements=(workers,) if workers else ())
    if not made.offers(request.node.callspec.params.get("algo")):
        pytest.skip("no tree spans the rails")
    return made


WINDOW_TESTS = {
    "fetch_add": partial(test_memory.test_fetch_add_is_applied_exactly_once, seed=0),
    "lock": test_memory.test_a_lock_on_compare_swap_excludes,
    "signal": partial(test_memory.test_a_signal_never_overtakes_its_data, fabric={}),
    "third rank": test_memory.test_a_put_that_returned_is_seen_by_a_third_rank_after_the_owner_has_ended,
    "free": test_memory.test_free_waits_for_puts_under_way_and_then_closes_the_window,
}


@pytest.mark.parametrize("test", WINDOW_TESTS)
def test_windows(fabric, monkeypatch, test):
    monkeypatch.setattr(test_memory, "run", fabric.run_on)
    WINDOW_TESTS[test]()
