"""Survivors go on without a dead rank, or with a spare in its place."""

import runpy

import numpy as np
import pytest

from fabriclab import CollectiveMismatch, ConfigError, PeerUnreachable
from tests.support import EVERY_DEVICE, LEAF_SPINE, ROOT, counted, errors, fingerprint, returned, run

TRAINING = ROOT / "examples/elastic_training.py"


def surviving(replace=False):
    async def main(xpu):
        group, named = xpu, []
        while True:
            try:
                await group.compute("100us")
                members = await group.allgather(xpu.rank)
                return {"members": members.tolist(), "rank": group.rank, "named": named, "joined": xpu.joined}
            except PeerUnreachable as error:
                named += error.ranks
                group = await xpu.shrink(replace=replace)

    return main


def test_survivors_keep_their_order_and_the_job_is_ok(fabric):
    result = fabric.run("plain", surviving(), ranks=4, faults=["kill=xpu0,at=1us", "kill=nic2,at=150us"])
    assert result.ok and [rank.ok for rank in result.ranks] == [False, True, False, True]
    assert returned(result)[1::2] == [
        {"members": [1, 3], "rank": rank, "named": [0, 2], "joined": False} for rank in (0, 1)
    ]


def test_a_spare_takes_the_dead_ranks_place_and_can_be_replaced_in_turn(fabric):
    faults = ["kill=xpu1,at=1us", "kill=xpu3,at=150us", "kill=xpu4,at=2us"]
    result = fabric.run("plain", surviving(True), ranks=3, spares=3, faults=faults)
    assert [(rank.rank, rank.device, rank.ok) for rank in result.ranks] == [
        (0, "xpu0", True),
        (1, "xpu5", True),
        (2, "xpu2", True),
    ]
    assert returned(result)[0] == {"members": [0, 1, 2], "rank": 0, "named": [1, 1], "joined": False}
    assert returned(result)[1] == {"members": [0, 1, 2], "rank": 1, "named": [], "joined": True}


def test_a_spare_may_begin_with_the_shrink_that_started_it(fabric):
    async def main(xpu):
        if not xpu.joined:
            with pytest.raises(PeerUnreachable):
                await xpu.barrier()
        group = await xpu.shrink(replace=True)
        return (await group.allreduce(group.rank)).item(), (await xpu.allreduce(1)).item()

    assert returned(fabric.run("plain", main, ranks=3, spares=1, faults=["kill=xpu2"])) == [(3, 3)] * 3


def test_too_few_spares_is_an_error_on_every_survivor(fabric):
    result = fabric.run("plain", surviving(True), ranks=4, spares=1, faults=["kill=xpu1..2"], check=False)
    assert not result.ok and errors(result) == ["PeerUnreachable"] * 4
    assert "ranks 1, 2 cannot be replaced" in result.ranks[3].error.message


def test_survivors_must_agree_on_replacing(fabric):
    with pytest.raises(CollectiveMismatch, match="only rank 1 called shrink with replace=True"):
        fabric.run("plain", lambda xpu: xpu.shrink(replace=xpu.rank == 1), ranks=2)


def test_a_rank_that_dies_while_the_others_shrink_is_left_out_too(fabric):
    async def main(xpu):
        await xpu.compute("1ms" if xpu.rank == 2 else "50us")
        return (await xpu.shrink()).size

    result = fabric.run("plain", main, ranks=4, faults=["kill=xpu1", "kill=xpu2,at=500us"])
    assert returned(result) == [2, None, None, 2]


def test_a_rank_that_waits_for_one_that_has_gone_to_shrink_hears_why(fabric):
    async def main(xpu):
        with pytest.raises(PeerUnreachable) as caught:
            await xpu.recv(xpu.rank + 1 if xpu.rank < 3 else 0)
        return caught.value.ranks, (await xpu.shrink()).size

    assert returned(fabric.run("plain", main, ranks=4, faults=["kill=xpu3"]))[:3] == [([3], 3)] * 3


@pytest.mark.parametrize(
    ("fault", "left"), [("down=nic0-sw0", [1, 2, 3, 4]), ("partition=[leaf1, xpu3..5]", [0, 1, 2])]
)
def test_the_larger_side_of_a_cut_goes_on(fabric, fault, left):
    result = fabric.run(
        "plain", surviving(), ranks=5, set=LEAF_SPINE if "leaf" in fault else {}, faults=[fault]
    )
    assert [rank.rank for rank in result.ranks if rank.ok] == left == returned(result)[1]["members"]


def test_a_subgroup_shrinks_alone_but_takes_no_spares(fabric):
    async def main(xpu):
        half = await xpu.split(xpu.rank % 2)
        await xpu.compute("100us")
        with pytest.raises(ConfigError, match="only the group of all ranks"):
            await half.shrink(replace=True)
        return (await (await half.shrink()).allgather(xpu.rank)).tolist()

    result = fabric.run("plain", main, ranks=5, faults=["kill=xpu2,at=50us"])
    assert returned(result) == [[0, 4], [1, 3], None, [1, 3], [0, 4]]


@pytest.mark.parametrize(("options", "ranks"), [({"spares": 2}, 6), ({"spares": 2, "ranks": 3}, 3)])
def test_spares_come_out_of_the_topologys_xpus(fabric, options, ranks):
    assert len(fabric.run("plain", size=8, **options).ranks) == ranks
    with pytest.raises(ConfigError, match="7 ranks and 2 spares do not fit 8 xPUs"):
        fabric.run("plain", ranks=7, spares=2)


def trained_by_numpy(ranks):
    example = runpy.run_path(str(TRAINING))
    weights = np.zeros(example["FEATURES"])
    for step in range(example["STEPS"]):
        batches = [example["batch"](rank, step) for rank in range(ranks)]
        gradients = [x.T @ (x @ weights - y) / len(y) for x, y in batches]
        weights = weights - example["LEARNING_RATE"] * (sum(gradients[1:], gradients[0]) / ranks)
    return weights


@counted(8, 200)
def test_training_takes_a_spare_and_ends_with_the_same_weights(count):
    expected, clean = trained_by_numpy(4).tobytes(), run(TRAINING, 5, spares=1)
    assert {weights.tobytes() for weights in returned(clean)} == {expected}
    for index in range(count):
        fault = {"kill": f"xpu{index % 4}", "at": f"{(clean.time_us - 3) * index / count:.4f}us"}
        result = run(TRAINING, 5, spares=1, faults=[fault], set={"links.loss": 0.01}, seed=index)
        assert {weights.tobytes() for weights in returned(result)} == {expected}, fault
        assert result.ranks[index % 4].device == "xpu4" and len(result.steps_us) == 30


@pytest.mark.slow
def test_taking_a_spare_repeats_in_any_placement():
    job = {"spares": 1, "faults": ["kill=xpu1,step=10,after=5.5us"]}
    assert fingerprint(run(TRAINING, 4, workers=EVERY_DEVICE, **job)) == fingerprint(run(TRAINING, 4, **job))


@pytest.mark.parametrize("outage", ["flap=nic0-sw0", "flap=nic3-sw0", "kill=sw0"])
def test_a_short_outage_does_not_cost_the_spare(fabric, outage):
    faults = ["kill=xpu1,at=5us", f"{outage},at=90us,duration=50us"]
    assert fabric.run("plain", surviving(True), ranks=3, spares=1, faults=faults).ranks[1].device == "xpu3"


def test_a_short_outage_while_shrinking_costs_no_rank(fabric):
    faults = ["down=nic3-sw0", "kill=sw0,at=10150us,duration=150us"]
    assert returned(fabric.run("plain", surviving(), ranks=4, faults=faults))[0]["members"] == [0, 1, 2]


def test_no_spare_is_taken_into_a_group_that_would_be_numbered_otherwise(fabric):
    async def main(xpu):
        if xpu.rank:
            await xpu.compute("50us")
            with pytest.raises(PeerUnreachable, match="rank 0 has ended"):
                await xpu.shrink(replace=True)
            return (await xpu.shrink()).size
        return None

    assert returned(fabric.run("plain", main, ranks=4, spares=1, faults=["kill=xpu2"])) == [None, 2, None, 2]
