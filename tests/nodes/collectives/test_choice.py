"""Which algorithm runs, and the built-in job for each."""

import numpy as np
import pytest

from fabriclab import ConfigError
from tests.nodes.collectives.reference import ALGORITHMS, EVERY_PAIR, OPS, REDUCING, job_of
from tests.support import HOSTILE, LEAF_SPINE, returned

NO_ENGINE = {"switch.reduce_slots": 0}


@pytest.mark.parametrize(("collective", "algo"), EVERY_PAIR)
def test_the_built_in_job(fabric, collective, algo):
    job = job_of(collective, algo=algo, size=5000, dtype="bf16", root=3, iters=2)
    result = fabric.run("plain", ranks=5, set=HOSTILE | LEAF_SPINE, **job)
    assert result.ok and len(result.steps_us) == 2 and min(result.steps_us) > 0
    assert result.algorithms == {collective: [algo]}
    used_the_engine = result.counters.switch_reductions + result.counters.switch_copies > 0
    assert used_the_engine == (algo == "switch" and collective != "barrier")


@pytest.mark.parametrize("collective", ALGORITHMS)
@pytest.mark.parametrize(("ranks", "size"), [(1, 64), (3, 0), (3, 12)])
def test_the_built_in_job_with_next_to_nothing(fabric, collective, ranks, size):
    assert fabric.run("plain", set={"shape.xpus": ranks}, **job_of(collective, size=size)).ok


@pytest.mark.parametrize("collective", ["allreduce", "reduce", "broadcast", "dispatch", "combine"])
def test_the_built_in_job_with_fewer_elements_than_ranks(fabric, collective):
    assert fabric.run("plain", collective=collective, size=4, set={"shape.xpus": 3}).ok


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["int8", "uint64", "fp16"])
def test_the_built_in_job_with_every_op(fabric, op, dtype):
    for collective, algo in zip(REDUCING, ("switch", "ring", "halving-doubling"), strict=True):
        job = {"collective": collective, "algo": algo, "op": op, "dtype": dtype, "size": 960}
        assert fabric.run("plain", set={"shape.xpus": 3}, **job).ok


@pytest.mark.parametrize("collective", ALGORITHMS)
def test_the_switch_is_chosen_where_there_is_one_and_the_hosts_elsewhere(fabric, collective):
    job = job_of(collective, size=96, ranks=3)
    (with_engine,), (without,) = (
        fabric.run("plain", set=keys, **job).algorithms[collective] for keys in ({}, NO_ENGINE)
    )
    assert (with_engine == "switch") == ("switch" in ALGORITHMS[collective] and collective != "barrier")
    assert without in set(ALGORITHMS[collective]) - {"switch"}


@pytest.mark.parametrize("size", [64, 2**16, 2**19])
def test_the_choice_on_the_hosts_is_near_the_fastest(fabric, size):
    def took(algo):
        return fabric.run("plain", size=size, algo=algo, ranks=4, set=NO_ENGINE).time_us

    assert took(None) <= 1.5 * min(map(took, ["ring", "tree", "halving-doubling", "direct"]))


@pytest.mark.parametrize("topology", ["uec", "tcp"])
def test_a_ring_is_not_chosen_while_its_steps_are_mostly_latency(fabric, topology):
    chosen, ring = (fabric.run(topology, size="256KiB", algo=algo).time_us for algo in (None, "ring"))
    assert chosen < ring / 2


def test_a_program_is_told_every_choice_but_not_the_inner_calls(fabric):
    async def main(xpu):
        for count in (1, 2**16):
            await xpu.allreduce(np.ones(count))
        await xpu.window(np.ones(1))

    result = fabric.run("plain", main, ranks=2, set=NO_ENGINE)
    assert result.algorithms == {"allreduce": ["direct", "ring"]}


def test_ranks_with_very_different_loads_choose_alike(fabric):
    async def main(xpu):
        ys = await xpu.alltoall([np.ones(30_000 * xpu.rank)] * 2)
        part = await xpu.scatter(np.ones((2, 30_000)) if xpu.rank else None, root=1)
        return [len(y) for y in (*ys, part)]

    assert returned(fabric.run("plain", main, ranks=2, set=NO_ENGINE)) == [[0, 30_000, 30_000]] * 2


def test_a_group_under_one_leaf_uses_its_engine_when_the_spines_have_none(fabric):
    async def main(xpu):
        leaf = await xpu.split(xpu.rank // 3)
        return int(await leaf.allreduce(xpu.rank)), int(await xpu.reduce_scatter(np.ones(xpu.size)))

    keys = LEAF_SPINE | {"overrides": [{"match": "spine*", "set": {"reduce_slots": 0}}]}
    result = fabric.run("plain", main, ranks=6, set=keys)
    assert returned(result) == [(3, 6)] * 3 + [(12, 6)] * 3
    assert result.algorithms["allreduce"] == ["switch"] != result.algorithms["reduce_scatter"]


@pytest.mark.parametrize("collective", [name for name, algo in EVERY_PAIR if algo == "switch"])
def test_demanding_a_switch_that_has_no_engine_is_refused(fabric, collective):
    with pytest.raises(ConfigError, match=r"'switch' needs engines .* leave the choice out"):
        fabric.run("plain", collective=collective, algo="switch", set=NO_ENGINE)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"collective": "alltoall", "algo": "tree"}, "'tree' has no alltoall; choose from ring, direct"),
        ({"algo": "rign"}, "did you mean 'ring'"),
        ({"collective": "brodcast"}, "did you mean 'broadcast'"),
        ({"collective": "reduce", "root": 8}, "root"),
        ({"collective": "combine", "dtype": "int8"}, "combine adds weighted floats"),
    ],
)
def test_a_job_that_cannot_be_is_refused(fabric, job, message):
    with pytest.raises(ConfigError, match=message):
        fabric.run("plain", **job)
