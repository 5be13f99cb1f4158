"""Dispatch, experts and combine against a plain numpy MoE layer."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fabriclab
from tests.nodes.collectives.reference import BF16, FABRICS, FLOATS, FP8, any_bits, assert_same, with_gaps
from tests.support import HOSTILE, LEAF_SPINE, fingerprint, returned

ALGOS = ["switch", "direct"]


class Layer:
    """Expert e is a scale and a shift. Small integers and halves keep every sum exact, also in bf16."""

    def __init__(self, seed, counts, num_experts, k, hidden=6, dtype=np.float32, skew=0, dropped=0):
        rng = np.random.default_rng(seed)
        self.num_experts = num_experts
        self.scales = rng.choice([-1, 1], (num_experts, hidden))
        self.shifts = rng.integers(-4, 5, (num_experts, hidden))
        self.tokens = [rng.integers(-4, 5, (n, hidden)).astype(dtype) for n in counts]
        self.weights = [rng.choice([0.5, 1, -1], (n, k)) for n in counts]
        scores = [rng.gumbel(size=(n, num_experts)) - skew * np.arange(num_experts) for n in counts]
        self.experts = [np.argsort(-each, axis=1)[:, :k] for each in scores]
        for chosen in self.experts:
            chosen[rng.random(chosen.shape) < dropped] = -1

    def output(self, rank):
        tokens, experts = self.tokens[rank], self.experts[rank]
        outputs = tokens.astype(float)[:, None] * self.scales[experts] + self.shifts[experts]
        weights = np.where(experts < 0, 0, self.weights[rank])
        return np.einsum("nkh,nk->nh", outputs, weights).astype(tokens.dtype)

    def arrivals(self, rank):
        """The expert, source and token of each row, in that order."""
        return sorted(
            (int(expert), source, token)
            for source, chosen in enumerate(self.experts)
            for (token, _), expert in np.ndenumerate(chosen)
            if expert >= 0 and expert * len(self.tokens) // self.num_experts == rank
        )

    def check(self, run, algos, keys=(), **options):
        tokens, experts, weights = self.tokens, self.experts, self.weights
        scales, shifts = self.scales, self.shifts

        async def main(xpu):
            mine = with_gaps(tokens[xpu.rank])
            got = await xpu.dispatch(mine, with_gaps(experts[xpu.rank]), len(scales), algo=algos[0])
            outputs = (got.tokens.astype(float) * scales[got.experts] + shifts[got.experts]).astype(
                mine.dtype
            )
            y = await xpu.combine(with_gaps(outputs), got, weights[xpu.rank], algo=algos[1])
            return got.tokens, got.experts, got.sources, y

        result = run("plain", main, set={"shape.xpus": len(tokens), **dict(keys)}, **options)
        for rank, (rows, their_experts, sources, y) in enumerate(returned(result)):
            arrivals = self.arrivals(rank)
            assert list(zip(their_experts, sources, strict=True)) == [each[:2] for each in arrivals]
            sent = np.array([tokens[source][token] for _, source, token in arrivals], tokens[0].dtype)
            assert_same(rows, sent.reshape(len(arrivals), scales.shape[1]))
            assert_same(y, self.output(rank), bits=False)
        return result


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("k", range(1, 9))
def test_top_k_with_skew_an_idle_expert_an_idle_rank_and_uneven_homes(fabric, algo, k):
    layer = Layer(k, [7, 0, 1, 12, 3], 13, k, skew=1.5)
    loads = np.bincount(np.concatenate(layer.experts).ravel(), minlength=13)
    assert loads.min() == 0 and loads.max() >= 15
    layer.check(fabric.run, (algo, algo))


@pytest.mark.parametrize("examples", [10, pytest.param(240, marks=pytest.mark.soak)])
@pytest.mark.parametrize("algos", list(itertools.product(ALGOS, ALGOS)), ids="-".join)
def test_a_drawn_layer_equals_numpy(algos, examples):
    @settings(max_examples=examples)
    @given(
        counts=st.lists(st.integers(0, 6), min_size=1, max_size=8),
        k=st.integers(1, 8),
        more_experts=st.integers(0, 12),
        hidden=st.sampled_from([6, 0, 1, 129, 2049]),
        dtype=st.sampled_from(FLOATS),
        skew=st.sampled_from([0, 3]),
        dropped=st.sampled_from([0, 0.3, 1]),
        wiring=st.sampled_from(list(FABRICS)),
        hostile=st.booleans(),
        seed=st.integers(0, 2**32),
    )
    def holds(seed, counts, k, more_experts, wiring, hostile, **data):
        layer = Layer(seed, counts, k + more_experts, k, **data)
        layer.check(fabriclab.run, algos, FABRICS[wiring] | (HOSTILE if hostile else {}), seed=seed)

    holds()


@pytest.mark.parametrize("algo", ALGOS)
def test_tokens_of_several_frames_on_a_hostile_fabric(fabric, algo):
    layer = Layer(0, [3, 2, 0, 4], 6, 3, hidden=7168, dtype=BF16, dropped=0.2)
    assert layer.check(fabric.run, (algo, algo), HOSTILE | LEAF_SPINE).counters.retransmitted


@pytest.mark.parametrize("algo", ALGOS)
def test_a_token_may_choose_an_expert_twice_or_none_whatever_the_unused_weight(fabric, algo):
    layer = Layer(0, [2, 2, 2], 2, 2)
    layer.experts = [np.array([[1, 1], [-1, -1]]), np.array([[0, -1], [0, 0]]), np.array([[1, 0], [-1, 1]])]
    layer.weights = [np.where(experts < 0, np.nan, 0.5) for experts in layer.experts]
    layer.check(fabric.run, (algo, algo))


@pytest.mark.slow
def test_placement_changes_nothing(fabric):
    layer = Layer(0, [3, 2, 0, 4], 6, 3)
    packed, spread = (
        layer.check(fabric.run, ["switch"] * 2, HOSTILE | LEAF_SPINE, workers=n) for n in (0, 2)
    )
    assert fingerprint(spread) == fingerprint(packed)


@pytest.mark.parametrize("algo", ALGOS)
def test_a_layer_of_matrices_and_softmax_weights(fabric, algo):
    rng = np.random.default_rng(0)
    tokens, matrices = rng.standard_normal((3, 9, 16)), rng.standard_normal((7, 16, 16))
    scores = np.exp(rng.standard_normal((3, 9, 7)))
    experts = np.argsort(-scores)[..., :3]
    weights = np.take_along_axis(scores / scores.sum(axis=2, keepdims=True), experts, axis=2)

    async def main(xpu):
        got = await xpu.dispatch(tokens[xpu.rank], experts[xpu.rank], 7, algo=algo)
        outputs = np.tanh(np.einsum("nh,nhg->ng", got.tokens, matrices[got.experts]))
        return await xpu.combine(outputs, got, weights[xpu.rank], algo=algo)

    outputs = np.tanh(np.einsum("rnh,rnkhg->rnkg", tokens, matrices[experts]))
    wanted = np.einsum("rnkg,rnk->rng", outputs, weights)
    np.testing.assert_allclose(returned(fabric.run("plain", main, ranks=3)), wanted, atol=1e-12)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("dtype", [FP8, np.dtype("int8"), np.dtype(">f4")], ids=str)
def test_tokens_of_any_type_arrive_bit_for_bit(fabric, algo, dtype):
    tokens = any_bits(np.random.default_rng(0), (2, 3, 5), dtype)

    async def main(xpu):
        return (
            await xpu.dispatch(tokens[xpu.rank], [[69_999 * (1 - xpu.rank)]] * 3, 70_000, algo=algo)
        ).tokens

    assert_same(returned(fabric.run("plain", main, ranks=2)), [tokens[1], tokens[0]])
