"""Every collective by every algorithm, against numpy."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import fabriclab
from tests.nodes.collectives.reference import (
    ALGORITHMS,
    BF16,
    FABRICS,
    HOSTS,
    ONLY_MOVED,
    OPS,
    REDUCIBLE,
    REDUCING,
    TENSOR_PAIRS,
    Call,
    check_calls,
    make_call,
)
from tests.support import EVERY_DEVICE, HOSTILE, LEAF_SPINE, fingerprint, returned

SHAPES = [(5, 7), (), (0,), (1,), (2,), (3, 0, 2), (2, 3, 4), (257,), (1025,)]
FP32 = np.dtype(np.float32)


@pytest.mark.parametrize(
    "examples", [3, pytest.param(8, marks=pytest.mark.slow), pytest.param(120, marks=pytest.mark.soak)]
)
@pytest.mark.parametrize(("collective", "algo"), TENSOR_PAIRS)
def test_a_drawn_call_gives_what_numpy_does(collective, algo, examples):
    @seed(zlib.crc32(f"{collective} {algo}".encode()))
    @settings(max_examples=examples)
    @given(
        ranks=st.sampled_from([3, 1, 2, 4, 5, 6, 7, 8, 11, 13, 16]),
        shape=st.sampled_from(SHAPES),
        dtype=st.sampled_from(REDUCIBLE + ([] if collective in REDUCING else ONLY_MOVED)),
        op=st.sampled_from(OPS),
        specials=st.booleans(),
        strided=st.booleans(),
        wiring=st.sampled_from(list(FABRICS)),
        hostile=st.booleans(),
        mtu=st.sampled_from([4096, 1000]),
        number=st.integers(0, 2**32),
    )
    def holds(ranks, wiring, hostile, mtu, number, **data):
        call = make_call(np.random.default_rng(number), collective, algo, ranks, **data)
        keys = FABRICS[wiring] | (HOSTILE if hostile else {}) | {"transport.mtu": mtu}
        check_calls(fabriclab.run, [call], keys, seed=number)

    holds()


@pytest.mark.parametrize("algo", ALGORITHMS["allreduce"])
def test_every_dtype_with_every_op(fabric, algo):
    rng = np.random.default_rng(0)
    cases = zip(itertools.product(REDUCIBLE, OPS), itertools.cycle(REDUCING))
    calls = [make_call(rng, name, algo, 3, (40,), dtype, op) for (dtype, op), name in cases]
    check_calls(fabric.run, calls, LEAF_SPINE | {"shape.xpus_per_leaf": 2})


@pytest.mark.parametrize(("collective", "algo"), TENSOR_PAIRS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_awkward_shapes_and_types(fabric, collective, algo, ranks):
    rng = np.random.default_rng(1)
    cases = [(shape, BF16) for shape in [(), (0,), (2,), (3, 0, 2), (2, 3, 4)]]
    cases += [] if collective in REDUCING else [((), dtype) for dtype in ONLY_MOVED]
    calls = [make_call(rng, collective, algo, ranks, *case, op="avg", strided=True) for case in cases]
    check_calls(fabric.run, calls)


@pytest.mark.parametrize(("collective", "algo"), TENSOR_PAIRS)
def test_tensors_of_several_bursts_on_a_hostile_fabric(fabric, collective, algo):
    count = 35_001 if collective in ("allreduce", "reduce", "broadcast") else 17_001
    call = make_call(np.random.default_rng(2), collective, algo, 3, (count,), FP32)
    counters = check_calls(fabric.run, [call], HOSTILE | LEAF_SPINE | {"shape.xpus_per_leaf": 2}).counters
    assert min(counters.retransmitted, counters.duplicated, counters.reordered) > 0


@pytest.mark.parametrize("workers", [2, pytest.param(EVERY_DEVICE, marks=pytest.mark.soak)])
def test_placement_changes_nothing(fabric, workers):
    rng = np.random.default_rng(3)
    calls = [make_call(rng, *pair, 4, (3,), FP32, "avg") for pair in TENSOR_PAIRS]
    packed, spread = (check_calls(fabric.run, calls, HOSTILE | LEAF_SPINE, workers=n) for n in (0, workers))
    assert fingerprint(spread) == fingerprint(packed)


@pytest.mark.parametrize("algo", ALGORITHMS["allreduce"])
def test_general_floats_give_the_same_bits_on_every_rank_and_under_loss(fabric, algo):
    xs = np.random.default_rng(4).standard_normal((7, 1500), np.float32)

    async def main(xpu):
        return await xpu.allreduce(xs[xpu.rank], algo=algo)

    runs = [fabric.run("plain", main, ranks=7, set=LEAF_SPINE | faults) for faults in ({}, HOSTILE)]
    ys = returned(runs[0]) + returned(runs[1])
    assert len({y.tobytes() for y in ys}) == 1
    assert (abs(ys[0] - xs.sum(axis=0, dtype=float)) <= 7 * 2**-24 * abs(xs).sum(axis=0)).all()


@pytest.mark.parametrize("algo", ["switch", *HOSTS])
def test_a_mean_of_fp16_does_not_overflow_on_the_way(fabric, algo):
    check_calls(fabric.run, [Call("allreduce", algo, [np.full(4, 30_000, np.float16)] * 4, {"op": "avg"})])


@pytest.mark.parametrize("algo", ALGORITHMS["barrier"])
@pytest.mark.parametrize("ranks", [1, 2, 5, 8])
def test_nobody_leaves_a_barrier_before_the_last_has_come(fabric, algo, ranks):
    async def main(xpu):
        times = []
        for late in range(xpu.size):
            await xpu.compute("1ms" if xpu.rank == late else 0)
            came = xpu.now
            await xpu.barrier(algo=algo)
            times.append((came, xpu.now))
        return times

    times = np.array(returned(fabric.run("plain", main, ranks=ranks, set=HOSTILE | LEAF_SPINE)))
    assert (times[..., 1].min(axis=0) >= times[..., 0].max(axis=0)).all()
