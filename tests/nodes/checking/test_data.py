"""The built-in job's check must be able to fail."""

import tracemalloc

import numpy as np
import pytest

from fabriclab import WrongResult
from fabriclab.nodes.checking.compare import require_equal
from fabriclab.nodes.checking.data import ReductionData
from fabriclab.numerics.dtypes import REDUCIBLE, item_size


def inputs(ranks, dtype, op="sum", step=0):
    data = ReductionData(seed=3, step=step, ranks=ranks, count=4096 // item_size(dtype), dtype=dtype, op=op)
    return data, np.stack([data.input_of(rank) for rank in range(ranks)])


@pytest.mark.parametrize("dtype", REDUCIBLE)
@pytest.mark.parametrize("ranks", [1, 3, 8, 129, 512])
def test_any_order_of_additions_in_the_dtype_gives_the_expected_bits(ranks, dtype):
    data, xs = inputs(ranks, dtype)
    for order in (np.arange(ranks), np.random.default_rng(0).permutation(ranks)):
        total = np.zeros_like(xs[0])
        for rank in order:
            total += xs[rank]
        assert total.tobytes() == data.result().tobytes()


@pytest.mark.parametrize("dtype", REDUCIBLE)
@pytest.mark.parametrize("op", ["min", "max"])
@pytest.mark.parametrize("ranks", [2, 8, 200])
def test_extremes_match_numpy_and_vary(ranks, op, dtype):
    data, xs = inputs(ranks, dtype, op)
    assert getattr(xs, op)(axis=0).tobytes() == data.result().tobytes()
    # FP8 has few values in that range.
    assert len(np.unique(data.result())) > (4 if dtype.startswith("float8") else 32)


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(512, "bf16"), (1024, "bf16"), (512, "int8"), (8, "fp16"), (2, "fp64")]
)
def test_one_lost_doubled_or_misplaced_contribution_of_any_rank_is_caught(ranks, dtype):
    data, xs = inputs(ranks, dtype)
    wide = xs.astype(np.int64)
    total, earlier = wide.sum(axis=0), inputs(ranks, dtype, step=1)[1].astype(np.int64)
    for rank in range(ranks):
        others = total - wide[rank]
        neighbours, shifted = wide[rank - 1], np.roll(wide[rank], 1)
        for instead in (0, 2 * wide[rank], neighbours, shifted, earlier[rank]):
            with pytest.raises(WrongResult):
                require_equal((others + instead).astype(xs.dtype), data.result(), "the result")


def test_every_rank_counts_in_even_the_smallest_piece_of_a_ring():
    _, xs = inputs(512, "bf16")
    assert (xs.reshape(512, 512, 4) != 0).any(axis=2).all()


def test_a_ranks_cost_does_not_grow_with_the_number_of_ranks():
    def peak(ranks):
        tracemalloc.start()
        data = ReductionData(seed=0, step=0, ranks=ranks, count=2**16, dtype="fp32", op="sum")
        data.input_of(1), data.result()
        allocated = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return allocated

    assert peak(8192) < 1.5 * peak(256)


def test_the_comparison_is_of_bits_and_names_the_element():
    with pytest.raises(WrongResult, match=r"element 1 is -0\.0, but should be 0\.0"):
        require_equal(np.array([1.0, -0.0]), np.array([1.0, 0.0]), "x")
