import functools
import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabriclab import ConfigError
from fabriclab.numerics.dtypes import REDUCIBLE, dtype_named
from tests.support import HOSTILE, LEAF_SPINE, returned, run

ALGOS = ["switch", "ring"]
NUMPY = {"sum": np.add, "min": np.minimum, "max": np.maximum}


async def reduce_given(xpu):
    x = xpu.params["xs"][xpu.rank]
    before = x.tobytes()
    y = await xpu.allreduce(x, xpu.params["op"], xpu.params["algo"])
    assert x.tobytes() == before
    return y


def allreduce(xs, op="sum", algo=None, **options):
    result = run(reduce_given, len(xs), params={"xs": list(xs), "op": op, "algo": algo}, **options)
    assert len({(y.tobytes(), y.shape, y.dtype) for y in returned(result)}) == 1
    return returned(result)[0], result


def integers(ranks, count, dtype="int32"):
    return np.random.default_rng(count).integers(-15, 16, (ranks, count)).astype(dtype_named(dtype))


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("count", [0, 1, 1023, 1024, 1025])
@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 8])
def test_sizes_around_a_frame(ranks, count, algo):
    xs = integers(ranks, count)
    for impairments in ({}, HOSTILE):
        np.testing.assert_array_equal(allreduce(xs, algo=algo, set=impairments)[0], xs.sum(axis=0))
    assert run(xpus=ranks, size=4 * count, algo=algo).ok


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 8])
def test_four_mebibytes(ranks, algo):
    xs = integers(ranks, 2**20)
    y, result = allreduce(xs, algo=algo)
    np.testing.assert_array_equal(y, xs.sum(axis=0))
    assert result.counters.retransmitted == 0
    assert result.counters.switch_reductions == (1024 if algo == "switch" else 0)


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("op", NUMPY)
@pytest.mark.parametrize("dtype", REDUCIBLE)
def test_every_dtype_and_op(dtype, op, algo):
    xs = integers(3, 2500, dtype)
    if dtype.startswith("float8"):
        # Sums of larger integers would be rounded, and so depend on the order.
        xs = xs.astype(np.float32).clip(-2, 2).astype(xs.dtype)
    assert allreduce(xs, op, algo)[0].tobytes() == functools.reduce(NUMPY[op], xs).tobytes()
    assert run(xpus=5, size="10KiB", dtype=dtype, op=op, algo=algo).ok


@pytest.mark.parametrize("algo", ALGOS)
def test_integers_wrap_and_specials_spread_as_in_numpy(algo):
    assert allreduce(np.full((3, 1), 100, np.int8), algo=algo)[0] == 44
    xs = np.array([[np.nan, np.inf, np.inf, 3e38], [1, 1, -np.inf, 3e38]], np.float32)
    np.testing.assert_array_equal(allreduce(xs, algo=algo)[0], [np.nan, np.inf, np.nan, np.inf])
    assert np.isnan(allreduce(xs, "min", algo)[0][0])


def test_the_engine_adds_16_bit_floats_in_fp32():
    xs = np.array([[256], [1], [1], [1], [1]]).astype(dtype_named("bf16"))
    assert allreduce(xs, algo="switch")[0] == 260


@pytest.mark.parametrize("algo", ALGOS)
def test_shapes_and_strides_are_kept(algo):
    async def main(xpu):
        grid = np.arange(24.0).reshape(4, 6) * (xpu.rank + 1)
        return [await xpu.allreduce(x, algo=algo) for x in (grid.T, grid[::2, 1::2], np.int64(2), [1, 2])]

    grid = np.arange(24.0).reshape(4, 6) * 6
    for got, expected in zip(returned(run(main, 3))[2], (grid.T, grid[::2, 1::2], 6, [3, 6]), strict=True):
        np.testing.assert_array_equal(got, np.array(expected), strict=True)


@pytest.mark.parametrize("slots", [1, 256])
@pytest.mark.parametrize("algo", ALGOS)
def test_general_floats_have_the_same_bits_with_and_without_faults(algo, slots):
    xs = (
        np.random.default_rng(1).standard_normal((8, 20_000), np.float32)
        * 10.0 ** np.arange(8, dtype="f")[:, None]
    )
    clean, _ = allreduce(xs, algo=algo)
    np.testing.assert_allclose(clean, xs.astype(float).sum(axis=0), atol=8)
    impairments = {**HOSTILE, "switch.reduce_slots": slots, "links.jitter": "300ns"}
    harmed, result = allreduce(xs, algo=algo, set=impairments, faults=["flap=nic3-sw0,at=2us,duration=5us"])
    assert harmed.tobytes() == clean.tobytes()
    assert min(result.counters[key] for key in ("lost", "crc_drops", "duplicate_drops", "reordered")) > 0


def drop_each_frame(ranks, size, algo):
    dropped = 0
    for link in [each for nic in range(ranks) for each in (f"nic{nic}->sw0", f"sw0->nic{nic}")]:
        for nth in itertools.count(1):
            with warnings.catch_warnings(action="ignore"):
                result = run(xpus=ranks, size=size, algo=algo, faults=[{"drop": link, "nth": nth}])
            if result.faults[0].fired_us is None:
                break
            assert result.counters.lost == 1
            assert result.counters.retransmitted <= 1
            dropped += 1
    # Acknowledgements were dropped too, so there were more than the data frames.
    assert dropped > run(xpus=ranks, size=size, algo=algo).counters.frame_hops


@pytest.mark.parametrize("algo", ALGOS)
def test_each_single_frame_dropped_in_turn(algo):
    drop_each_frame(3, "13KiB", algo)


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("algo", ALGOS)
def test_each_single_frame_of_a_larger_run_dropped_in_turn(algo):
    drop_each_frame(8, "160KiB", algo)


def test_the_default_is_the_switch_only_where_engines_serve_every_rank():
    assert run(size=4).counters.switch_reductions == 1
    # Three leaves and a spine.
    assert run(size=4, set=LEAF_SPINE).counters.switch_reductions == 4
    assert run(size=4, set=LEAF_SPINE, ranks=3).counters.switch_reductions == 1
    assert run(size=4, set={"switch.reduce_slots": 0}).counters.switch_reductions == 0
    with pytest.raises(ConfigError, match="use 'ring'"):
        run(algo="switch", set={"switch.reduce_slots": 0})


def test_iterations_are_steps():
    result = run(size="64KiB", iters=3)
    assert len(result.steps_us) == 3
    assert sum(result.steps_us) == pytest.approx(result.time_us)


chances = st.sampled_from([0, 0, 0.01, 0.1, 0.2])
fabrics = st.fixed_dictionaries(
    {
        "shape": st.fixed_dictionaries({"planes": st.integers(1, 3), "parallel": st.integers(1, 2)})
        | st.fixed_dictionaries(
            {"kind": st.just("leaf-spine"), "xpus_per_leaf": st.integers(1, 4), "spines": st.integers(1, 3)}
        ),
        "links": st.fixed_dictionaries(
            dict.fromkeys(("loss", "corrupt", "duplicate", "reorder"), chances)
            | {"jitter": st.sampled_from([0, "2us"]), "delay": st.sampled_from([0, "100ns", "3us"])}
        ),
        "host.rate": st.sampled_from(["50Gbps", "2Tbps"]),
        "switch.reduce_slots": st.sampled_from([0, 1, 5, 256]),
        "switch.buffer": st.sampled_from(["10KiB", "1MiB"]),
        "transport.mtu": st.sampled_from([250, 1500, 4096, 9000]),
    }
)
jobs = st.tuples(fabrics, st.integers(1, 9), st.integers(0, 20_000), st.integers(0, 99), st.integers(0, 4000))


def check_random_job(job, workers=0):
    fabric, ranks, count, seed, flap_at = job
    xs, flap = integers(ranks, count), {"flap": "nic0-*", "at": f"{flap_at}ns", "duration": "7us"}
    with warnings.catch_warnings(action="ignore"):
        y, result = allreduce(xs, set=fabric, seed=seed, faults=[flap], workers=workers)
    np.testing.assert_array_equal(y, xs.sum(axis=0))
    return result


@pytest.mark.slow
@settings(max_examples=100)
@given(jobs)
def test_random_fabrics(job):
    check_random_job(job)


@pytest.mark.soak
@pytest.mark.timeout(1800)
@settings(max_examples=3000)
@given(jobs)
def test_many_random_fabrics(job):
    check_random_job(job)
