"""Block-scaled FP8: the bytes that it saves, and its stated error bound."""

import ml_dtypes
import numpy as np
import pytest

from fabriclab import AccessError
from tests.nodes.collectives.reference import BF16, FLOATS
from tests.support import HOSTILE, returned


def assert_within_bound(got, sent):
    """Blocks are 128 values of one row. Rounding to the dtype comes on top of the bound."""
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    x, info = sent.astype(float), ml_dtypes.finfo(sent.dtype)
    largest = np.maximum.reduceat(abs(x), np.arange(0, x.shape[-1], 128), axis=-1)
    largest = np.repeat(largest, 128, axis=-1)[..., : x.shape[-1]]
    bound = np.maximum(np.maximum(abs(x) / 16, largest / 458_752), 2.0**-136)
    rounding = (abs(x) + bound) * max(float(info.eps), 2**-22) + float(info.smallest_subnormal)
    assert (abs(got.astype(float) - x) <= bound + rounding).all()


def moved(fabric, way, rows, compress, **options):
    """`rows` as they reach rank 1 from rank 0, and the bytes on the wire."""

    async def main(xpu):
        if way in ("switch", "direct"):
            mine = rows[: 0 if xpu.rank else None]
            return (await xpu.dispatch(mine, np.ones((len(mine), 1), int), 2, way, compress)).tokens
        memory = np.zeros_like(rows) if xpu.rank else rows.copy()
        window, width = await xpu.window(memory), rows.shape[1]
        if way == "pull" and xpu.rank:
            spans = [(row * width, width) for row in range(len(rows))]
            return np.array(await window.pull(0, spans, compress=compress))
        if way != "pull" and not xpu.rank:
            batch = [(row * width, x) for row, x in enumerate(rows)]
            (window.push if way == "push" else window.push_stream)(1, batch, compress=compress)
        return None if way == "pull" else await window.free() or memory

    result = fabric.run("plain", main, ranks=2, **options)
    return returned(result)[1], result.counters.wire_bytes


WAYS = ["push", "push_stream", "pull", "switch", "direct"]


@pytest.mark.parametrize("way", WAYS)
def test_fp8_saves_45_percent_against_bf16(fabric, way):
    rows = np.random.default_rng(0).standard_normal((32, 7168)).astype(BF16)
    (plain, plain_bytes), (got, fewer_bytes) = (moved(fabric, way, rows, each) for each in (None, "fp8"))
    assert plain.tobytes() == rows.tobytes()
    assert_within_bound(got, rows)
    assert fewer_bytes <= 0.55 * plain_bytes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_bound_holds_over_the_whole_range(fabric, way, dtype):
    rng, info = np.random.default_rng(0), ml_dtypes.finfo(dtype if dtype.itemsize < 8 else np.float32)
    top, bottom = float(info.max), float(info.smallest_subnormal)
    scales = [0, top, top / 3, 1, 1e-3, *(bottom * 2.0 ** np.arange(0, 40, 4))]
    rows = rng.choice([-1, 1], (len(scales), 300)) * 2 ** rng.uniform(-22, 0, (len(scales), 300))
    rows[:, 0] = 1
    rows = (rows * np.array(scales)[:, None]).astype(dtype)
    assert_within_bound(moved(fabric, way, rows, "fp8", set=HOSTILE)[0], rows)


def test_an_outlier_spoils_only_its_own_block(fabric):
    rows = np.ones((2, 256), np.float32)
    rows[0, 0] = 1e30
    got = moved(fabric, "push", rows, "fp8")[0]
    np.testing.assert_allclose(got.reshape(-1)[128:], 1, rtol=1e-6)


def test_pulling_what_fp8_cannot_hold_is_refused(fabric):
    with pytest.raises(AccessError, match="send it uncompressed"):
        moved(fabric, "pull", np.full((1, 4), np.inf), "fp8")
