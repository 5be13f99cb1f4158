"""Streams and events. Expected times come from the operations and from each collective when it runs alone."""

import json
from pathlib import Path

import pytest

from tests.pytorch.gloo import under_gloo
from tests.support import cli

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

SCRIPTS = Path(__file__).parent / "scripts"
# In us: a product of two 500 x 500 matrices at 10 TFLOPS, and the time that a rank takes to react.
PRODUCT, REACTION = 2 * 500**3 / 1e7, 1


def run(path, *flags):
    job = "torchrun", "upn512", "--nproc-per-node=4", "--compute-rate=10TFLOPS", *flags
    done = cli(*job, SCRIPTS / "overlap.py", path)
    assert done.returncode == 0, done.stderr
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    return run(tmp_path_factory.mktemp("overlap") / "seen.json")


@pytest.mark.parametrize("way", ["on_a_stream", "with_a_future", "chained", "functionally", "between_stages"])
def test_computing_hides_a_shorter_call(seen, way):
    assert seen["compute"] == pytest.approx(PRODUCT) and seen["reduce"] > 5 * REACTION
    assert seen[way] == pytest.approx(PRODUCT + REACTION)


def test_with_streams_off_it_hides_nothing(seen):
    assert seen["off"]["on_a_stream"] == pytest.approx(PRODUCT + seen["reduce"])


def test_a_side_streams_computing_is_charged_at_the_one_rate(seen):
    assert seen["two_streams_computing"] == pytest.approx(2 * PRODUCT)
    assert seen["computing_beside_a_wait"] == pytest.approx(PRODUCT)
    # Its all-reduce of a megabyte comes first, and is nearly four times the size of the other.
    assert 2 * seen["reduce"] < seen["computing_after_a_wait"] - PRODUCT < 4 * seen["reduce"]


def test_a_stream_goes_on_the_instant_its_wait_ends_while_the_default_stream_computes(seen):
    relay, one = seen["relay"], seen["reduce"] - REACTION
    assert relay["ends"] == pytest.approx([one, 2 * one], abs=0.05)
    assert (relay["was ready"], relay["is ready"], relay["values"]) == (False, True, [12])


def test_the_host_runs_ahead_of_a_long_operator(seen):
    assert 7 * PRODUCT < seen["lead"] < 10 * PRODUCT - seen["reduce"]


def test_no_way_to_a_value_reads_what_has_not_arrived(seen):
    twos, threes = [2] * 4, [3] * 4
    assert seen["values"] == {
        "item": 8,
        "numpy": threes,
        "print": "tensor([2., 2., 2., 2.])",
        "mask": 4,
        "list of tensors": [2, 2],
        "pickle": twos,
        "two results": [6, 3],
        "out": threes,
        "overwritten": threes,
        "freed": threes,
        "autograd": twos,
        "inference": twos,
        "complex": 2,
        "save": threes,
        "address": twos,
        "from an array": threes,
        "into an array": twos,
        "record_stream": threes,
        "check": "raised",
        "split": [2, 3],
        "sparse": 3,
        "packed": [4, 4],
        "slice": 2,
        "thread": threes,
        "trace": threes,
        "copy": twos,
    }


def test_layers_give_the_same_bits_on_a_stream_that_waits(seen):
    assert seen["layers that differ"] == []


def test_a_failure_on_a_side_stream_is_raised_where_its_result_is_needed(seen):
    assert seen["failure"]["told"].startswith("CollectiveMismatch")
    assert seen["failure"]["afterwards"] == seen["after giving up"] == [2] * 4


def test_prefetching_hides_over_half_of_fsdps_communication(seen):
    # Six layers forward and backward, but the first has no gradient for its input.
    computing = (3 * 6 - 1) * 2 * 640 * 256**2 / 1e7
    communication = seen["off"]["prefetching"] - computing
    assert 0.5 * computing < communication < computing
    assert computing < seen["prefetching"] < computing + communication / 2
    assert seen["not prefetching"] > 1.05 * seen["prefetching"]


@pytest.mark.parametrize(("way", "exposed"), [("GPipe", 4), ("receiving ahead", 1)])
def test_a_pipeline_hides_the_transfers_that_it_asks_for_ahead(seen, way, exposed):
    # PyTorch's schedule asks for an input only when it has finished with the one before, as it does on GPUs.
    times = seen["pipeline"]
    assert round((times[way] - 5 * PRODUCT) / times["transfer"]) == exposed


def test_streams_change_no_bit_of_any_loss(seen):
    assert seen["losses"] == seen["off"]["losses"]
    assert all(losses[-1] < losses[0] for losses in seen["losses"].values())


@pytest.mark.soak
def test_the_losses_are_gloos(seen, tmp_path):
    under_gloo(4, SCRIPTS / "sharded_variants.py", tmp_path / "gloo.json")
    assert seen["losses"] == json.loads((tmp_path / "gloo.json").read_text())


@pytest.mark.soak
def test_all_repeats_in_another_placement(seen, tmp_path):
    assert run(tmp_path / "seen.json", "--workers=2") == seen


@pytest.mark.soak
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("flap=nic1-sw0,duration=20us", None),
        ("kill=xpu1", "PeerUnreachable"),
        ("blackhole=nic1", "PeerUnreachable"),
    ],
)
def test_a_fault_under_deferred_operators_gives_the_right_values_or_a_typed_error(fault, error):
    job = "torchrun", "upn512", "--nproc-per-node=2", "--as-gpu", f"--fault={fault},step=2,after=3us"
    done = cli(*job, SCRIPTS / "deferred_fault.py")
    told = done.stdout + done.stderr
    assert done.returncode == (1 if error else 0), told
    assert (error or "every rank exited with 0") in told and "AssertionError" not in told
