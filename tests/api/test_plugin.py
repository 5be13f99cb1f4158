"""The pytest plugin, in a project of its own."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import write

PROGRAMS = """
    import numpy as np
    import pytest

    async def draw(xpu):
        return await xpu.allreduce(xpu.rng.integers(10**9))

    async def fail(xpu):
        secret = 41 + xpu.rank
        assert xpu.rank != 1

    async def stop(xpu):
        secret = 41 + xpu.rank
        if xpu.rank == 1:
            breakpoint()
        await xpu.barrier()
"""
SETTINGS = """
    [pytest]
    addopts = --strict-markers -m 'not slow'
    markers = slow
    asyncio_default_fixture_loop_scope = function
"""


@pytest.fixture
def project(tmp_path):
    """Writes a test file, and gives a function that runs pytest from the folder above the project's."""
    folder = tmp_path / "my project"
    folder.mkdir()
    write(folder, "pytest.ini", SETTINGS)
    # Only the two plugins that matter, since loading the others takes most of the time.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "fabriclab", "-p", "asyncio"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONBREAKPOINT": "", "PYTHONHASHSEED": "7"}

    def run(*arguments, typed=""):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(
            [*command, *(arguments or [folder.name])], cwd=tmp_path, env=environment, input=typed, **options
        ).stdout

    def create(tests):
        write(folder, "test_it.py", PROGRAMS + re.sub(r"(?m)^    ", "", tests))
        return run

    return create


def repeat_commands(output):
    return [shlex.split(line) for line in re.findall(r"- repeat this run with -+\n(.*)", output)]


@pytest.mark.slow
def test_seeds_reach_sync_and_async_tests(project):
    run = project("""
        import fabriclab

        def check(fabric, result):
            assert (result.seed, result.processes) == (fabric.seed, 0)
            assert result.digest == fabriclab.run("plain", draw, seed=fabric.seed).digest

        def test_plain(fabric):
            check(fabric, fabric.run("plain", draw))
            assert fabric.run("plain", draw, seed=9).seed == 9

        @pytest.mark.fabric(seeds=2)
        def test_count(fabric):
            check(fabric, fabric.run("plain", draw))

        @pytest.mark.asyncio
        @pytest.mark.fabric(seeds=[7, 3, 7])
        async def test_list(fabric):
            check(fabric, await fabric.run_async("plain", draw))
            check(fabric, fabric.run("plain", draw))
        """)
    passed = re.findall(r"PASSED .*::test_(.*)", run("my project", "-rp"))
    assert passed == ["plain", "count[seed0]", "count[seed1]", "list[seed7]", "list[seed3]"]
    passed = re.findall(r"PASSED .*::test_(.*)", run("my project", "-rp", "--fabric-seed=5"))
    assert passed == ["plain", "count[seed5]", "list[seed5]"]


@pytest.mark.slow
def test_the_command_after_a_failure_repeats_it(project):
    run = project("""
        class TestLoss:
            @pytest.mark.slow
            @pytest.mark.parametrize("loss", ["5 %"])
            @pytest.mark.fabric(seeds=[0, 4])
            def test_it(self, fabric, loss):
                result = fabric.run("plain", draw, set={"links.loss": loss})
                assert not fabric.seed, f"digest {result.digest} in {result.processes} workers"
        """)
    first = run("my project", "-m", "slow", "--fabric-workers=2")
    (command,) = repeat_commands(first)
    again = run(*command[2:])
    assert command[:2] == ["PYTHONHASHSEED=7", "pytest"]
    assert "1 failed, 1 passed in" in first and "1 failed in" in again
    assert re.search(r"digest \w+ in 2 workers", first)[0] in again
    assert repeat_commands(again) == [command]


@pytest.mark.slow
def test_what_fails_a_test(project):
    output = project("""
        def test_unfired(fabric):
            fabric.run("plain", draw, faults=["down=nic0-sw0,at=1s"])

        @pytest.mark.asyncio
        async def test_unfired_async(fabric):
            await fabric.run_async("plain", draw, faults=["down=nic0-sw0,at=1s"])

        def test_breakpoint_in_a_worker(fabric):
            fabric.run("plain", stop, workers=1)

        def test_unchecked(fabric):
            assert not fabric.run("plain", fail, check=False).ok

        def test_without_the_fixture():
            assert False
        """)()
    assert "4 failed, 1 passed" in output and len(repeat_commands(output)) == 3
    assert len(re.findall(r"(?m)^E .* never fired", output)) == 2 and "A worker has no terminal" in output


@pytest.mark.slow
def test_breakpoint_and_pdb_stop_inside_the_program(project):
    run = project("""
        @pytest.mark.parametrize("program", [stop, fail])
        def test_sync(fabric, program):
            fabric.run("plain", program)

        @pytest.mark.asyncio
        @pytest.mark.parametrize("program", [stop, fail])
        async def test_async(fabric, program):
            await fabric.run_async("plain", program)
        """)
    output = run("my project", "--pdb", typed="p 'saw', secret\ncontinue\n" * 4)
    assert output.count("('saw', 42)") == 4 and "2 failed, 2 passed" in output


@pytest.mark.slow
def test_bad_markers_and_flags_are_explained(project):
    markers = ["seeds=0", "seeds='3'", "seeds=2.5", "seeds=[-1]", "seed=3", "3, seeds=4"]
    run = project(
        "".join(
            f"""
        class Test{number}:
            @pytest.mark.fabric({marker})
            def test_it(self, fabric): ...
        """
            for number, marker in enumerate(markers)
        )
    )
    assert len(re.findall(r"(?m)::test_it: write the marker as .*look for races$", run())) >= len(markers)
    assert "--fabric-workers: expected 0 or more" in run("my project", "--fabric-workers=-1")
