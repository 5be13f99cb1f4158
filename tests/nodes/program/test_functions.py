"""A function from Python, and the modules of the user's that it uses."""

import asyncio
import importlib
import shutil
import sys
import threading
from unittest import mock

import pytest

import fabriclab
from tests.support import cli, returned, run

HELPER = """
    import functools
    import threading
    import uuid

    FACTOR = 1
    MISSING = object()
    seen = []
    count = 0
    guarded = threading.Lock(), uuid.uuid4()
    connection = None

    class Refused(Exception):
        pass

    class Settings:
        size = 1
        everyone = []

    def add(rank, default=MISSING):
        assert default is MISSING
        with guarded[0]:
            seen.append(rank)

    def counter():
        def bump():
            global count
            count += 1
        return bump

    @functools.cache
    def double(x):
        return 2 * x

    def scaled(x):
        return FACTOR * Settings.size * x
"""
TESTS = """
    import dataclasses
    import functools
    import pickle

    import helper
    from helper import MISSING, add, double, seen

    bump = helper.counter()

    @dataclasses.dataclass
    class Local:
        rank: int
        everyone = []

    @functools.cache
    def triangle(n):
        return n and n + triangle(n - 1)

    async def main(xpu):
        import late

        add(xpu.rank, MISSING)
        bump()
        for each in (late.seen, helper.Settings.everyone, Local.everyone):
            each.append(xpu.rank)
        assert pickle.loads(pickle.dumps(Local(3))) == Local(3)
        assert (double(2), triangle(3)) == (4, 6)
        await xpu.barrier()
        return seen, helper.seen, late.seen, helper.Settings.everyone, Local.everyone, helper.count

    async def scale(xpu):
        return helper.scaled(1), helper.seen

    async def connect(xpu):
        return helper.connection.send(1)

    async def refuse(xpu):
        raise helper.Refused("no")
"""


@pytest.fixture
def tests(project):
    return project({"helper": HELPER, "late": "seen = []", "their_tests": TESTS})


def test_each_rank_has_its_own_state_and_the_folder_replays_without_the_sources(tests, project, tmp_path):
    result = run(tests.main, 3, out=tmp_path / "run")
    assert returned(result) == [(*[[rank]] * 5, 1) for rank in range(3)]
    assert tests.seen == tests.Local.everyone == [] and tests.helper.count == 0
    assert sys.modules["helper"] is tests.helper and "late" not in sys.modules
    shutil.rmtree(project.folder)
    assert "digest matches" in cli("replay", tmp_path / "run", "--workers=2").stdout


def test_ranks_get_what_the_caller_has_changed(tests, monkeypatch):
    monkeypatch.setattr(tests.helper, "FACTOR", 5)
    monkeypatch.setattr(tests.helper.Settings, "size", 7)
    tests.helper.seen.append("before")
    assert returned(run(tests.scale, 2)) == [(35, ["before"])] * 2
    assert returned(run(tests.main, 2))[1][:2] == (["before", 1], ["before", 1])
    monkeypatch.setattr(tests.helper, "scaled", lambda x: -x)
    assert returned(run(tests.scale, 2)) == [(-1, ["before"])] * 2
    with mock.patch("helper.scaled", return_value=9):
        assert returned(run(tests.scale, 2)) == [(9, ["before"])] * 2


def test_ranks_run_the_code_that_the_caller_has_and_not_a_later_edit(tests, project):
    (project.folder / "helper.py").write_text(
        (project.folder / "helper.py").read_text().replace("return FACTOR *", "return 100 + FACTOR *")
    )
    assert returned(run(tests.scale, 2))[0][0] == tests.helper.scaled(1) == 1


def test_a_change_that_cannot_be_copied_fails_only_where_it_is_used(tests):
    tests.helper.connection = threading.Lock()
    assert run(tests.scale, 2).ok
    with pytest.raises(fabriclab.ConfigError, match=r"helper\.connection: was changed after its import"):
        run(tests.connect, 2)


def test_the_caller_catches_a_helpers_own_exception(tests):
    with pytest.raises(tests.helper.Refused):
        run(tests.refuse, 2)


def test_a_function_in_a_package_shares_its_globals_with_the_rest_of_its_rank(project):
    train = """
        seen = []
        async def main(xpu):
            from . import util
            util.note(xpu.rank)
            await xpu.barrier()
            return seen
    """
    util = "from kit import train\ndef note(rank):\n    train.seen.append(rank)"
    module = project({"kit/__init__": "", "kit/util": util, "kit/train": train})
    assert returned(run(module.main, 2)) == [[0], [1]]


async def test_runs_on_threads_and_their_caller_keep_their_modules_apart(project):
    source = """
        import time
        seen = []
        async def main(xpu):
            for _ in range(10):
                import busy
                busy.seen.append(xpu.rank)
                # Gives the other threads time, while this rank's modules are in place.
                time.sleep(0.002)
                await xpu.barrier()
            return busy.seen
    """
    callers = project({"busy": source})
    runs = asyncio.gather(*(fabriclab.run_async("plain", callers.main, ranks=2) for _ in range(2)))
    while not runs.done():
        import busy

        assert busy is callers is importlib.import_module("busy")
        await asyncio.sleep(0.001)
    assert list(map(returned, await runs)) == [[[0] * 10, [1] * 10]] * 2
    assert callers.seen == []
