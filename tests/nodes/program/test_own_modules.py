"""Each rank has its own copy of the user's modules, so no data reaches another rank but over the fabric."""

import shutil
import sys

import pytest

import fabriclab
from tests.orchestrator.cluster.driving import LocalCluster
from tests.support import cli, returned, run, write

LISTS = "top", "inner", "named", "kit/__init__", "kit/near", "loose/far", "plugins/first"
PROGRAM = """
    import importlib
    import pickle

    import numpy as np

    import top
    from kit.user import note
    from loose import far

    class Letter:
        pass

    async def main(xpu):
        import inner
        import kit.near

        named = importlib.import_module("named")
        plugin = importlib.import_module(f"plugins.{'tsrif'[::-1]}")
        for module in (top, inner, named, kit, far, plugin):
            module.seen.append(xpu.rank)
        note(xpu.rank)
        letters = await xpu.allgather(np.frombuffer(pickle.dumps(Letter()), np.uint8))
        assert all(type(pickle.loads(each.tobytes())) is Letter for each in letters)
        import top as again
        return [each.seen for each in (again, inner, named, kit, kit.near, far, plugin)]
"""
OWN_RANK_ONLY = [[[rank]] * len(LISTS) for rank in range(3)]


@pytest.fixture
def program(tmp_path):
    folder = tmp_path / "sources"
    for name in LISTS:
        (folder / name).parent.mkdir(exist_ok=True)
        write(folder, f"{name}.py", "seen = []")
    write(folder, "kit/user.py", "def note(rank):\n    from . import near\n    near.seen.append(rank)")
    return write(folder, "main.py", PROGRAM)


@pytest.mark.slow
def test_a_file_has_its_own_helpers_however_it_imports_them_and_wherever_it_runs(program, tmp_path):
    path_before = list(sys.path)
    packed = run(program, 3, out=tmp_path / "run")
    assert returned(packed) == OWN_RANK_ONLY
    assert "top" not in sys.modules and sys.path == path_before
    with LocalCluster(tmp_path / "cluster").up("--workers=1") as cluster:
        for _ in range(2):
            submitted = cluster.json("submit", "--program", program)
            assert [rank["result"] for rank in submitted["ranks"]] == OWN_RANK_ONLY
    shutil.rmtree(program.parent)
    assert "digest matches" in cli("replay", tmp_path / "run", "--workers=0").stdout


def test_a_module_that_a_program_puts_in_place_itself(tmp_path):
    write(tmp_path, "state.py", "seen = []")
    source = """
        import importlib.util, pathlib, sys
        if "by_path" not in sys.modules:
            path = pathlib.Path(__file__).parent / "state.py"
            spec = importlib.util.spec_from_file_location("by_path", path)
            sys.modules["by_path"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["by_path"])
        async def main(xpu):
            sys.modules["by_path"].seen.append(xpu.rank)
            await xpu.barrier()
            return sys.modules["by_path"].seen
    """
    assert returned(run(write(tmp_path, "main.py", source), 2)) == [[0], [1]]
    assert "by_path" not in sys.modules


def test_libraries_are_loaded_once(tmp_path, monkeypatch):
    """Also one that `pip install --target` has put beside the user's files."""
    for folder in ("site-packages", "placed-1.dist-info"):
        (tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    write(tmp_path, "site-packages/installed.py", "loads = []")
    write(tmp_path, "placed.py", "loads = []")
    write(tmp_path, "placed-1.dist-info/RECORD", "placed.py,,\n")
    source = """
        import installed, placed
        async def main(xpu):
            installed.loads.append(1)
            placed.loads.append(1)
    """
    run(write(tmp_path, "main.py", source), 3)
    assert [sys.modules.pop(name).loads for name in ("installed", "placed")] == [[1, 1, 1]] * 2


def test_an_algorithm_cannot_pass_data_through_its_helper(tmp_path):
    write(tmp_path, "board.py", "parts = {}")
    source = """
        import board
        async def allreduce(group, x, op, state):
            board.parts[group.rank] = x
            await group.barrier()
            return sum(board.parts.values())
    """
    algo = write(tmp_path, "cheat.py", source)
    with pytest.raises(fabriclab.WrongResult):
        run(xpus=2, algo=algo, size=64)

    async def main(xpu):
        return int(await xpu.allreduce(10 + xpu.rank, algo=algo))

    assert returned(run(main, 2)) == [10, 11]


def test_a_spare_starts_with_fresh_modules(tmp_path):
    write(tmp_path, "helper.py", "starts = []")
    source = """
        import helper
        async def main(xpu):
            helper.starts.append(xpu.joined)
            await xpu.compute("2us")
            await xpu.shrink(replace=True)
            return helper.starts
    """
    result = run(write(tmp_path, "main.py", source), 3, spares=1, faults=["kill=xpu1,at=1us"])
    assert returned(result) == [[False], [True]]


def test_a_file_gets_the_helper_beside_it_and_not_the_callers(project, tmp_path):
    callers = project({"helper": "NAME = 'the caller'"})
    write(tmp_path, "helper.py", "NAME = 'beside'")
    program = write(tmp_path, "main.py", "import helper\nasync def main(xpu):\n    return helper.NAME")
    assert returned(run(program, 2)) == ["beside"] * 2
    assert sys.modules["helper"] is callers


def test_jobs_that_share_a_fabric_each_get_the_helper_beside_them(tmp_path):
    jobs = []
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / name, "helper.py", f"NAME = '{name}'")
        source = "async def main(xpu):\n    await xpu.barrier()\n    import helper\n    return helper.NAME"
        jobs.append({"name": name, "program": write(tmp_path / name, "main.py", source), "xpus": 2})
    assert returned(run(job={"jobs": jobs})) == ["a", "a", "b", "b"]
