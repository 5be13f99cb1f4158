"""The package as users get it: outside the checkout, where the top-level folders are not."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("python", ["this", "newest"])
def test_a_wheel_built_from_the_sdist_and_a_git_url(tmp_path, python):
    prefix, elsewhere = tmp_path / "env", tmp_path / "elsewhere"
    elsewhere.mkdir()
    if python == "this":
        call(sys.executable, "-m", "venv", prefix, cwd=tmp_path)
    else:
        call(
            "micromamba",
            "create",
            "--quiet",
            "-y",
            "-p",
            prefix,
            "-c",
            "conda-forge",
            "python",
            "pip",
            cwd=tmp_path,
        )
    pip = (prefix / "bin/python", "-m", "pip")
    # With no flags, `build` makes the sdist and then the wheel from it.
    call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("dist/*.whl")

    for source in (f"git+{ROOT.as_uri()}", wheel):
        call(*pip, "uninstall", "-y", "fabriclab", cwd=elsewhere)
        call(*pip, "install", source, cwd=elsewhere)
        assert "every element right" in call(prefix / "bin/fabriclab", "run", "upn512", cwd=elsewhere)
    (site_packages,) = {path.resolve() for path in prefix.glob("lib/python*/site-packages")}
    assert not any((site_packages / name).exists() for name in ("nodes", "switchd", "orchestrator", "tests"))

    call(*pip, "install", f"{wheel}[test]", cwd=elsewhere)
    shutil.copytree(ROOT / "tests", elsewhere / "tests")
    shutil.copy(ROOT / "pyproject.toml", elsewhere)
    loop_tests = [
        "tests/nodes/program/test_program_loop.py",
        "tests/nodes/services/test_messages.py",
        "tests/orchestrator/run/test_nothing_hangs.py",
    ]
    assert " passed" in call(prefix / "bin/python", "-m", "pytest", "-q", *loop_tests, cwd=elsewhere)
