import os
import pty
import re
import resource
import shlex
import subprocess

import pytest

from tests.support import COMMAND, ROOT, cli, cli_json, write


def test_the_demo():
    recipe = re.search(r"\ndemo:.*\n\t\$\(BIN\)/fabriclab (.*)", (ROOT / "Makefile").read_text())[1]
    done = cli(*shlex.split(recipe))
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("8 xPUs", "every element right", "17 worker processes", "flap nic3-sw0", "GB/s", "digest"):
        assert words in done.stdout
    assert re.search(r"[1-9]\d* lost; [1-9]\d* retransmitted", done.stdout)


def test_json_is_alone_on_stdout_and_strict(tmp_path):
    write(tmp_path, "helper.py", "FACTOR = 3")
    program = write(
        tmp_path,
        "job.py",
        """
        from __future__ import annotations
        import dataclasses, os
        import numpy as np
        from helper import FACTOR

        @dataclasses.dataclass
        class Answer:
            params: dict
            values: np.ndarray

        async def main(xpu):
            print("printed")
            os.write(1, b"written\\n")
            xpu.step()
            return Answer(xpu.params, np.array([np.nan, -np.inf, FACTOR]))

        if __name__ == "__main__":
            raise SystemExit("not as a script")
        """,
    )
    params = [
        "--param=N=3",
        "--param=rate=1e-3",
        "--param=name=a: *b",
        "--param=on=true",
        "--param=xs=[1, 2]",
    ]
    for workers in ("0", "2"):
        result = cli_json("run", "plain", "--program", program, "--ranks=2", "--workers", workers, *params)
        assert list(result) == [
            *("version", "ok", "seed", "digest", "time_us", "wall_s", "processes", "steps_us"),
            *(
                "ranks",
                "jobs",
                "flows",
                "faults",
                "rollouts",
                "counters",
                "algorithms",
                "timeline",
                "warnings",
            ),
            *("fidelity", "caveats", "burst", "library", "schedule", "races"),
        ]
        given = {"N": 3, "rate": 0.001, "name": "a: *b", "on": True, "xs": [1, 2]}
        value = {"params": given, "values": ["NaN", "-Infinity", 3.0]}
        assert result["ranks"][1] == {
            "rank": 1,
            "device": "xpu1",
            "ok": True,
            "time_us": 0,
            "result": value,
            "error": None,
        }


@pytest.mark.slow
def test_a_programs_exception_is_shown_with_its_rank_and_own_traceback(tmp_path):
    program = write(
        tmp_path, "job.py", "async def main(xpu):\n    await xpu.barrier()\n    1 / (xpu.rank - 5)\n"
    )
    done = cli("run", "plain", "--program", program)
    assert done.returncode == 1
    assert "rank 5: ZeroDivisionError" in done.stderr
    assert re.findall(r'File "(.*)", line (\d+)', done.stderr) == [(str(program), "3")]
    assert done.stdout.startswith("FAILED")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run upn521", "did you mean 'upn512'?"),
        ("run missing.yaml", "missing.yaml: cannot be read"),
        (
            "run plain --set links.los=0.1",
            "--set links.los=0.1: links.los: unknown key; did you mean 'loss'?",
        ),
        ("run plain --set links.loss", "KEY=VALUE"),
        ("run plain --fault flap=nic9-sw0,duration=1us", "matches no link"),
        ("run plain --fault flap=nic1-sw0,at=2,duration=1us", "at: 2 has no unit"),
        ("run plain --size 6", "use 4 or 8"),
        ("run plain --dtype fp33", "--dtype: 'fp33'"),
        ("run plain --ranks 9", "--ranks: expected a whole number from 1 to 8"),
        ("run plain --time-limit 5", "--time-limit: 5 has no unit"),
        ("run plain --workers -1", "--workers"),
        ("run plain --sise 5", "--size"),
        ("run plain --program sync.py", "sync.py:1: main: write it as 'async def main(xpu):'"),
        ("run plain --program broken.py", "broken.py:2: is not valid Python"),
        ("run plain --program sync.py --size 4", "belong to different jobs"),
        ("run plain --size 512GiB", "of memory"),
        ("run plain --set shape.xpus=30000 --size 64MiB", "of memory"),
        ("show nothing", "is not bundled"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(tmp_path, arguments, message):
    write(tmp_path, "sync.py", "def main(xpu): pass")
    write(tmp_path, "broken.py", "async def main(xpu):\n  (")
    done = cli(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.parametrize(("hard", "status"), [(64, 2), (1024, 0)])
@pytest.mark.slow
def test_a_low_limit_on_open_files_is_raised_or_else_refused(hard, status):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, hard))

    done = cli("run", "plain", "--size=4", preexec_fn=limit)
    assert done.returncode == status
    assert ("--workers" in done.stderr) == bool(status)


def test_a_bundled_topology_can_be_listed_copied_and_checked(tmp_path):
    assert "\n  upn512 " in cli("list").stdout
    copy = write(tmp_path, "mine.yaml", cli("show", "plain").stdout)
    described = cli_json("check", copy, "--set", "shape.planes=2")
    assert [described[key] for key in ("version", "xpus", "switches", "cables")] == [1, 8, 2, 16]
    assert "8 xPUs, 1 switch, 8 cables" in cli("check", copy).stdout


@pytest.mark.parametrize(
    "fault",
    [
        "degrade=nic0-sw0,at=1us,set={loss: 0.05, rate: 100Gbps}",
        "degrade=nic0-sw0,at=1us,set.loss=5%,rate=100Gbps",
        "{degrade: nic0-sw0, at: 1us, set: {loss: 0.05, rate: 100Gbps}}",
    ],
)
def test_a_fault_has_several_spellings(fault):
    result = cli_json(
        "run", "plain", "--workers=0", "--collective=all_reduce", "--dtype=half", "--fault", fault
    )
    assert result["faults"] == [{"degrade": "nic0-sw0", "fired_us": 1.0}]
    assert result["counters"]["lost"] > 0
    assert result["time_us"] > 80


@pytest.mark.slow
def test_logs_carry_the_device_and_virtual_time():
    done = cli("run", "plain", "--size=4", "-v", "--fault=flap=nic3-sw0,at=100ns,duration=1us")
    assert 'time_us=1.1 device=nic3 level=info event="link up"' in done.stderr


@pytest.mark.slow
def test_a_long_run_shows_progress_on_a_terminal(tmp_path):
    program = write(
        tmp_path, "slow.py", "import time\nasync def main(xpu):\n    time.sleep(1.2)\n    xpu.step()"
    )
    screen, terminal = pty.openpty()
    subprocess.run(
        [*COMMAND, "run", "plain", "--ranks=1", "--workers=0", "--program", program],
        stderr=terminal,
        check=True,
    )
    os.close(terminal)
    shown = os.read(screen, 4096)
    os.close(screen)
    assert b"running: 1 us virtual, 1 steps done" in shown


@pytest.mark.slow
def test_64_xpus_with_a_process_each():
    result = cli_json("run", "plain", "--set", "shape.xpus=64", "--size", "64KiB")
    assert (result["ok"], result["processes"]) == (True, 129)
