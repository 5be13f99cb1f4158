"""Calls that differ between ranks, and arguments that cannot be."""

import numpy as np
import pytest

from fabriclab import CollectiveMismatch, ConfigError
from tests.nodes.collectives.reference import ROOTED, TENSOR_PAIRS
from tests.support import errors, returned

X = np.ones((3, 2), np.float32)
TO_EXPERT_0 = np.zeros((3, 1), int)


async def layer(xpu, outputs=lambda got: got.tokens, weights=TO_EXPERT_0 + 1.0):
    got = await xpu.dispatch(X, [[0], [1], [2]], 3)
    return await xpu.combine(outputs(got), got, weights)


async def combine_of_another_dispatch(xpu, odd):
    gots = [await xpu.dispatch(X, TO_EXPERT_0, 3) for _ in range(2)]
    await xpu.combine(gots[odd].tokens, gots[odd], TO_EXPERT_0)


async def combine_on_another_group(xpu):
    got = await (await xpu.split(xpu.rank)).dispatch(X, TO_EXPERT_0, 3)
    await xpu.combine(got.tokens, got, TO_EXPERT_0)


DIFFERENCES = {
    "kind": lambda xpu, odd: (xpu.allgather if odd else xpu.allreduce)(X),
    "op": lambda xpu, odd: xpu.reduce_scatter(X, op="avg" if odd else "sum"),
    "algo": lambda xpu, odd: xpu.allreduce(X, algo="ring" if odd else "tree"),
    "dtype": lambda xpu, odd: xpu.broadcast(X.view(np.int32) if odd else X),
    "barrier": lambda xpu, odd: xpu.barrier() if odd else xpu.split(0),
    "alltoall's dtype": lambda xpu, odd: xpu.alltoall(X.view(np.int32) if odd else X),
    "num_experts": lambda xpu, odd: xpu.dispatch(X, TO_EXPERT_0, 3 + odd),
    "hidden": lambda xpu, odd: xpu.dispatch(X[:, odd:], TO_EXPERT_0, 3),
    "compression": lambda xpu, odd: xpu.dispatch(X, TO_EXPERT_0, 3, compress="fp8" if odd else None),
    "outputs' width": lambda xpu, odd: layer(xpu, lambda got: got.tokens[:, odd:]),
    "dispatch combined": combine_of_another_dispatch,
    "group window's length": lambda xpu, odd: xpu.group_window(np.ones(2 + odd)),
}


@pytest.mark.parametrize("what", DIFFERENCES)
def test_calls_that_differ_fail_on_every_rank(fabric, what):
    call = DIFFERENCES[what]
    result = fabric.run("plain", lambda xpu: call(xpu, int(xpu.rank == 2)), ranks=3, check=False)
    assert errors(result) == ["CollectiveMismatch"] * 3


@pytest.mark.parametrize(("collective", "algo"), [pair for pair in TENSOR_PAIRS if pair[0] != "alltoall"])
def test_every_algorithm_notices_another_root_or_size_and_the_group_goes_on(fabric, collective, algo):
    async def main(xpu):
        odd, call = int(xpu.rank == 2), getattr(xpu, collective)
        with pytest.raises(CollectiveMismatch, match=f"rank 2 called {collective}"):
            await (call(X, root=odd, algo=algo) if collective in ROOTED else call(X[:, odd:], algo=algo))
        return int(await xpu.allreduce(xpu.rank, algo=algo))

    assert returned(fabric.run("plain", main, ranks=3)) == [3] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda xpu: xpu.allreduce(X, op="summ"), "did you mean 'sum'"),
        (lambda xpu: xpu.allreduce(X.astype(bool)), "not a type that can be reduced"),
        (lambda xpu: xpu.allreduce(X, algo="nowhere/none.py"), "cannot be read"),
        (lambda xpu: xpu.allreduce(X, algo=3), "neither an algorithm nor"),
        (lambda xpu: xpu.allgather(None), "no fixed size"),
        (lambda xpu: xpu.allgather([[1], [2, 3]]), "array"),
        (lambda xpu: xpu.gather(X, algo="switch"), "'switch' has no gather"),
        (lambda xpu: xpu.broadcast(X, root=3), "there is no rank 3"),
        (lambda xpu: xpu.reduce(X, root=-1), "from 0"),
        (lambda xpu: xpu.reduce(X, "max"), "must be an integer"),
        (lambda xpu: xpu.reduce_scatter(X.T), r"shape \(3, ...\)"),
        (lambda xpu: xpu.scatter(1.0), r"shape \(3, ...\)"),
        (lambda xpu: xpu.alltoall([X, X]), "a list of 3 arrays"),
        (lambda xpu: xpu.split(1.5), "as color"),
        (lambda xpu: xpu.split(0, key="a"), "as key"),
        (lambda xpu: xpu.dispatch(X[0], TO_EXPERT_0, 3), r"tokens \(n, hidden\)"),
        (lambda xpu: xpu.dispatch(X, TO_EXPERT_0[:2], 3), r"experts \(n, k\)"),
        (lambda xpu: xpu.dispatch(X, [[0], [1, 2], [0]], 3), "array"),
        (lambda xpu: xpu.dispatch(X, TO_EXPERT_0 + 3, 3), "from 0 to 2"),
        (lambda xpu: xpu.dispatch(X, TO_EXPERT_0 - 2, 3), "or -1 for none"),
        (lambda xpu: xpu.dispatch(X, TO_EXPERT_0 + 0.5, 3), "are integers"),
        (lambda xpu: xpu.dispatch(X, TO_EXPERT_0, 0), "num_experts"),
        (lambda xpu: xpu.dispatch(X, TO_EXPERT_0, 3, compress="zip"), "not a compression"),
        (lambda xpu: xpu.dispatch(TO_EXPERT_0, TO_EXPERT_0, 3, compress="fp8"), "fp8 compresses"),
        (lambda xpu: xpu.dispatch(X * np.inf, TO_EXPERT_0, 3, compress="fp8"), "send it uncompressed"),
        (lambda xpu: xpu.combine(X, None, TO_EXPERT_0), "dispatch returned"),
        (combine_on_another_group, "this group's dispatch"),
        (lambda xpu: layer(xpu, lambda got: got.tokens[1:]), r"shape \(3, hidden\)"),
        (lambda xpu: layer(xpu, lambda got: got.tokens * 1j), "real outputs"),
        (lambda xpu: layer(xpu, weights=X), "the experts' shape"),
        (lambda xpu: layer(xpu, weights=TO_EXPERT_0 + 1j), "real weights"),
        (lambda xpu: layer(xpu, weights=[["a"]] * 3), "real weights"),
    ],
)
def test_a_bad_argument_is_named(fabric, call, message):
    with pytest.raises(ConfigError, match=message):
        fabric.run("plain", call, set={"shape.xpus": 3})


def test_an_empty_list_is_an_empty_part_of_any_type(fabric):
    async def main(xpu):
        return [y.tolist() for y in await xpu.alltoall([[], np.array([xpu.rank], np.int8)])]

    assert returned(fabric.run("plain", main, ranks=2)) == [[[], []], [[0], [1]]]
