"""A program is not ok if its asserts were left out, or its calls never ran."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

import fabriclab
from tests.support import errors, run, write

UNDER_OPTIMISATION = """
    import fabriclab
    import checks

    def nested(wanted):
        async def main(xpu):
            assert xpu.rank == wanted
        return main

    async def helped(xpu):
        checks.check()

    for job in (
        {"program": "own.py"},
        {"program": "helped.py"},
        {"program": "helped.py", "workers": 1},
        {"algo": "algo.py", "size": 64},
        {"program": nested(-1)},
        {"program": helped},
    ):
        print(fabriclab.run("plain", ranks=2, check=False, **job).ranks[0].error.type)
    try:
        fabriclab.run("plain", size=64, algo="ring", set={"transport.congestion": "controller.py"})
    except fabriclab.ProgramError as error:
        print(str(error).split(": ")[1])
    exec("async def typed(xpu): assert False")
    fabriclab.run("plain", typed)
"""


@pytest.mark.slow
def test_asserts_run_under_python_optimize(tmp_path):
    write(tmp_path, "checks.py", "def check():\n    assert False")
    write(tmp_path, "own.py", "async def main(xpu):\n    assert False")
    write(tmp_path, "helped.py", "import checks\nasync def main(xpu):\n    checks.check()")
    write(tmp_path, "algo.py", "async def allreduce(group, x, op, state):\n    assert False")
    controller = "import fabriclab\nclass C(fabriclab.CongestionController):\n    assert False"
    write(tmp_path, "controller.py", controller)
    done = subprocess.run(
        [sys.executable, write(tmp_path, "caller.py", UNDER_OPTIMISATION)],
        cwd=tmp_path,
        env=os.environ | {"PYTHONOPTIMIZE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["AssertionError"] * 7, done.stderr
    assert "typed: Python has left out its asserts" in done.stderr


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("xpu.allreduce(1)", "allreduce"),
        ("unused = xpu.allreduce(1)", "allreduce"),
        ("win.put(0, 0, [1])", "put"),
        ("calls = [xpu.send(peer, 1) for peer in range(2)]", "send"),
        ("kept.append(Box(xpu.barrier()))", "barrier"),
        ("own_step(xpu)", "own_step"),
        ("asyncio.sleep(1)", "sleep"),
        ("asyncio.ensure_future(xpu.recv(0)).cancel(); xpu.barrier()", "barrier"),
        ("xpu.barrier(); raise SystemExit", "barrier"),
    ],
)
def test_a_call_that_is_never_awaited_fails_its_rank(tmp_path, line, name):
    source = f"""
        import asyncio, numpy
        async def main(xpu):
            win = await xpu.window(await xpu.allreduce(numpy.zeros(1)))
            if xpu.rank == 1:
                {line}
        async def own_step(xpu):
            await xpu.barrier()
        kept = []
        class Box:
            def __init__(self, call):
                self.call = call
    """
    result = run(write(tmp_path, "p.py", source), 2, check=False)
    assert errors(result)[1] == "ProgramError" and errors(result)[0] in (None, "Aborted")
    assert result.ranks[1].error.message.startswith(f"{tmp_path / 'p.py'}:5: {name}() was never awaited")


def test_a_function_fails_for_it_at_once_and_alike_in_a_worker():
    async def main(xpu):
        if xpu.rank == 0:
            xpu.barrier()
        await xpu.compute("1ms")

    packed, apart = (run(main, 2, check=False, workers=workers) for workers in (0, 1))
    assert errors(packed) == errors(apart) == ["ProgramError", "Aborted"]
    assert packed.digest == apart.digest and packed.ranks[0].time_us == 0
    assert f"{__file__}:{main.__code__.co_firstlineno + 2}: barrier()" in apart.ranks[0].error.message


# A traceback keeps such calls until the collector frees them, and Python then gives its own warning.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_calls_that_a_correct_program_does_not_reach_are_no_fault():
    async def in_turn(*calls):
        for call in calls:
            await call

    async def main(xpu):
        xpu.barrier().close()
        xpu.start_send(xpu.rank, np.zeros(1), tag=1)
        if xpu.rank == 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(in_turn(xpu.recv(0), xpu.recv(0)), 1e-6)
        elif xpu.rank == 1:
            asyncio.ensure_future(in_turn(xpu.barrier())).cancel()
            await xpu.compute("1us")
        elif xpu.rank == 2:
            with contextlib.suppress(fabriclab.PeerUnreachable):
                await in_turn(xpu.recv(4), xpu.recv(4))
        elif xpu.rank == 3:
            asyncio.ensure_future(in_turn(xpu.recv(3), xpu.barrier()))  # noqa: RUF006
            await xpu.compute("1us")
        else:
            await in_turn(xpu.compute("1ms"), xpu.barrier())

    async def stopped(xpu):
        later = xpu.barrier()
        await xpu.compute("1ms" if xpu.rank else "1us")
        if xpu.rank == 0:
            raise KeyError
        await later

    assert errors(run(main, 5, faults=["kill=xpu4,at=1us"], check=False))[:4] == [None] * 4
    assert errors(run(stopped, 2, check=False)) == ["KeyError", "Aborted"]
    gc.collect()


@pytest.mark.parametrize("how", ["gather", "task", "cancelled"])
def test_a_task_that_main_returns_without_starting_fails_unless_it_was_cancelled(how):
    async def main(xpu):
        forgotten = (asyncio.gather if how == "gather" else asyncio.create_task)(xpu.barrier())
        if how == "cancelled":
            forgotten.cancel()

    assert errors(run(main, 2, check=False)) == [None if how == "cancelled" else "ProgramError"] * 2
