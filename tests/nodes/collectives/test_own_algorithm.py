"""A user's algorithm in a file: it runs, and is verified, like the built-in ones."""

import asyncio

import numpy as np
import pytest

from fabriclab import CollectiveMismatch, ConfigError, WrongResult
from tests.nodes.collectives.reference import EVERY_PAIR, REDUCIBLE, check_calls, job_of, make_call
from tests.support import HOSTILE, ROOT, cli, cli_json, returned, write

BY_MESSAGES = """
    import numpy as np

    async def allreduce(group, x, op, state):
        for peer in range(group.size):
            group.start_send(peer, x)
        parts = [await group.recv(peer) for peer in range(group.size)]
        return np.array(getattr(np, op)(parts, axis=0)).astype(x.dtype)
"""
BY_PUTS = """
    import asyncio
    import numpy as np

    async def setup(group, max_bytes):
        await asyncio.sleep(1e-3)
        rows = np.zeros((group.size, max_bytes), np.uint8)
        return rows, await group.window(rows)

    async def allreduce(group, x, op, state):
        rows, window = state
        for peer in range(group.size):
            await window.put(peer, group.rank * rows.shape[1], x.reshape(-1).view(np.uint8))
        await group.barrier()
        total = rows[:, : x.nbytes].copy().view(x.dtype).sum(axis=0, dtype=x.dtype)
        await group.barrier()
        return total.reshape(x.shape)
"""


@pytest.mark.parametrize("source", [BY_MESSAGES, BY_PUTS], ids=["messages", "puts"])
def test_a_file_serves_the_built_in_job_and_its_setup_is_not_timed(fabric, tmp_path, source):
    algo = write(tmp_path, "mine.py", source)
    result = fabric.run("plain", algo=algo, size=600, dtype="int8", op="avg", iters=3, ranks=3)
    assert result.algorithms == {"allreduce": ["mine.py"]}
    assert len(result.steps_us) == 3 and max(result.steps_us) < 100


@pytest.mark.parametrize("source", [BY_MESSAGES, BY_PUTS], ids=["messages", "puts"])
def test_a_file_serves_a_program_whose_tensors_grow(fabric, tmp_path, source):
    algo, rng = write(tmp_path, "mine.py", source), np.random.default_rng(0)
    shapes = [(), (3,), (40, 30), (2,)]
    calls = [make_call(rng, "allreduce", algo, 3, shape, REDUCIBLE[0], "avg", False) for shape in shapes]
    check_calls(fabric.run, calls, HOSTILE)


def test_calls_in_flight_on_overlapping_groups_do_not_share_a_state(fabric, tmp_path):
    algo = write(tmp_path, "mine.py", BY_PUTS)

    async def main(xpu):
        pair = await xpu.split(xpu.rank // 2)
        calls = [group.allreduce(n * xpu.rank, algo=algo) for group in (xpu, pair) for n in (1, 10)]
        return list(map(int, await asyncio.gather(*calls)))

    assert returned(fabric.run("plain", main, ranks=4)) == [[6, 60, 1, 10]] * 2 + [[6, 60, 5, 50]] * 2


def test_a_file_that_computes_serves_any_group(fabric, tmp_path):
    source = """
        async def allreduce(group, x, op, state):
            await group.compute("1us")
            return await group.allreduce(x, op)
    """
    algo = write(tmp_path, "mine.py", source)

    async def main(xpu):
        return [int(await group.allreduce(1, algo=algo)) for group in (xpu, await xpu.split(0))]

    assert returned(fabric.run("plain", main, ranks=2)) == [[2, 2]] * 2


@pytest.mark.parametrize(("collective", "algo"), [pair for pair in EVERY_PAIR if pair[1] != "switch"])
def test_a_host_algorithm_also_runs_as_a_users_file(fabric, collective, algo):
    path = ROOT / "nodes" / "collectives" / f"{algo.replace('-', '_')}.py"
    result = fabric.run("plain", set={"shape.xpus": 3}, **job_of(collective, algo=path, size=96))
    assert result.ok and result.algorithms == {collective: [path.name]}


@pytest.mark.parametrize(
    ("collective", "arguments", "body"),
    [
        ("allreduce", "x, op", "return x"),
        ("allreduce", "x, op", "return None"),
        ("allreduce", "x, op", "return (await group.allreduce(x)).astype(float)"),
        ("allreduce", "x, op", "y = await group.allreduce(x); y[-1] += group.rank == 2; return y"),
        ("reduce", "x, root, op", "return await group.allreduce(x)"),
        ("reduce", "x, root, op", "return await group.reduce(x, 0)"),
        ("reduce_scatter", "x, op", "return (await group.allreduce(x))[0]"),
        ("broadcast", "x, root", "return await group.broadcast(x, 0)"),
        ("gather", "x, root", "y = await group.gather(x, root); return y if y is None else y[::-1]"),
        ("scatter", "x, root", "return await group.scatter(x if x is None else x[::-1], root)"),
        ("allgather", "x", "return (await group.allgather(x))[::-1]"),
        ("alltoall", "xs", "return xs"),
        ("alltoall", "xs", "return None"),
        ("dispatch", "tokens, experts, n", "return await group.dispatch(tokens, (experts + 1) % n, n)"),
        ("combine", "outputs, got, weights", "return await group.combine(outputs, got, abs(weights))"),
        ("barrier", "", "pass"),
    ],
)
def test_a_wrong_one_is_caught(fabric, tmp_path, collective, arguments, body):
    source = "async def dispatch(group, tokens, experts, n, state):\n"
    source += "    return await group.dispatch(tokens, experts, n)\n"
    source = source if collective == "combine" else ""
    source += f"async def {collective}({', '.join(filter(None, ['group', arguments, 'state']))}):\n    {body}"
    algo = write(tmp_path, "wrong.py", source)
    with pytest.raises(WrongResult, match=r"rank \d"):
        fabric.run("plain", **job_of(collective, algo=algo, size="12KiB", root=1, ranks=3))


@pytest.mark.slow
def test_run_and_bench_take_the_file_and_report_a_wrong_one(tmp_path):
    right = write(tmp_path, "right.py", BY_PUTS)
    wrong = write(tmp_path, "wrong.py", "async def allreduce(group, x, op, state):\n    return x")
    sweep = [
        "bench",
        "allreduce",
        "plain",
        "-g",
        2,
        "-b",
        64,
        "-e",
        128,
        "-f",
        2,
        "-n",
        2,
        "-w",
        1,
        "--algo",
    ]
    assert [row["wrong"] for row in cli_json(*sweep, right)["rows"]] == [0, 0]
    assert all(row["wrong"] for row in cli_json(*sweep, wrong)["rows"])
    done = cli("run", "plain", "--ranks=2", "--size=64", "--workers=0", "--algo", wrong)
    assert done.returncode == 1 and "WrongResult" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("async def reduce(group, x, root, op, state): ...", "defines no allreduce"),
        ("#\ndef allreduce(group, x, op, state): ...", r"mine.py:2: allreduce: write it as 'async def"),
        ("async def allreduce(group, x): ...", r"allreduce\(group, x, op, state\)"),
        ("async def allreduce(:", "mine.py:1: is not valid Python"),
    ],
)
def test_a_file_of_the_wrong_form_is_refused(fabric, tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        fabric.run("plain", algo=write(tmp_path, "mine.py", source))


def test_a_file_of_the_wrong_form_is_refused_in_a_program_too(fabric, tmp_path):
    algo = write(tmp_path, "mine.py", "async def allreduce(group, x): ...")
    with pytest.raises(ConfigError, match=r"allreduce\(group, x, op, state\)"):
        fabric.run("plain", lambda xpu: xpu.allreduce(1, algo=algo), ranks=2)


@pytest.mark.parametrize("source", [BY_MESSAGES, BY_PUTS], ids=["messages", "puts"])
def test_calls_that_differ_are_a_mismatch(fabric, tmp_path, source):
    algo = write(tmp_path, "mine.py", source)
    with pytest.raises(CollectiveMismatch):
        fabric.run("plain", lambda xpu: xpu.allreduce(np.ones(1 + xpu.rank), algo=algo), ranks=2)
