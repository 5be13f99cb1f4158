"""Each file in examples/ gives what numpy or a closed form says."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.support import HOSTILE, ROOT, returned

EXAMPLES = ROOT / "examples"
ONE_SHOT = EXAMPLES / "one_shot.py"


def run(fabric, name, **options):
    return fabric.run("upn512", EXAMPLES / name, set=HOSTILE, **options)


@pytest.mark.slow
def test_allreduce(fabric):
    np.testing.assert_array_equal(returned(run(fabric, "allreduce.py")), [8 * np.arange(4) + 28] * 8)


@pytest.mark.slow
def test_counter(fabric):
    assert returned(run(fabric, "counter.py"))[0] == {"counter": 160, "each ticket drawn once": True}


@pytest.mark.fabric(seeds=3)
@pytest.mark.slow
def test_lock(fabric):
    assert returned(run(fabric, "lock.py", ranks=4, params={"rounds": 4})) == [4 * (1 + 2 + 3 + 4)] * 4


@pytest.mark.parametrize(("compress", "tolerance"), [(None, 1e-5), ("fp8", 0.15)])
@pytest.mark.slow
def test_moe(fabric, compress, tolerance):
    model = runpy.run_path(EXAMPLES / "moe.py")
    for rank in returned(run(fabric, "moe.py", params={"compress": compress})):
        for token, output in zip(rank["input"], rank["output"], strict=True):
            scores = np.exp(token @ model["GATE"])
            best = np.argsort(scores)[-2:]
            expected = np.average(np.tanh(token @ model["MATRICES"][best]), axis=0, weights=scores[best])
            np.testing.assert_allclose(output, expected, atol=tolerance)


@pytest.mark.slow
def test_training_finds_the_least_squares_fit_of_all_the_data(fabric):
    shards = map(runpy.run_path(EXAMPLES / "training.py")["shard"], range(8))
    x, y = map(np.concatenate, zip(*shards, strict=True))
    weights, squares, *_ = np.linalg.lstsq(x, y)
    result = run(fabric, "training.py")
    assert len(result.steps_us) == 40
    for rank in returned(result):
        np.testing.assert_allclose(rank["weights"], weights, atol=1e-5)
        assert rank["loss"] == pytest.approx(squares[0] / len(y))


@pytest.mark.parametrize(("dtype", "op"), [("fp32", "sum"), ("bf16", "max"), ("int8", "avg")])
@pytest.mark.fabric(seeds=2)
@pytest.mark.slow
def test_one_shot_as_the_built_in_job(fabric, dtype, op):
    assert fabric.run(
        "upn512", algo=ONE_SHOT, size=6000, dtype=dtype, op=op, iters=6, ranks=5, set=HOSTILE
    ).ok


@pytest.mark.slow
def test_one_shot_in_a_program_whose_tensors_grow(fabric):
    shapes, path = [(), (3, 2), (0,), (2000,), (5,)], str(ONE_SHOT)

    async def main(xpu):
        return [await xpu.allreduce(np.full(shape, xpu.rank), algo=path) for shape in shapes]

    for sums in returned(fabric.run("upn512", main, ranks=3, set=HOSTILE)):
        for total, shape in zip(sums, shapes, strict=True):
            np.testing.assert_array_equal(total, np.full(shape, 3), strict=True)


@pytest.mark.slow
def test_the_pytest_file_passes_wherever_it_is_copied(tmp_path):
    (tmp_path / "test_my_code.py").write_text((EXAMPLES / "test_my_code.py").read_text())
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "8 passed" in done.stdout
