"""pytest loads our plugin in every project, so it must load under whichever pytest a project has."""

import subprocess
import sys

import pytest

from tests.support import ROOT, write

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

TESTS = """
    import pytest

    def test_unrelated():
        pass

    @pytest.mark.fabric(seeds=2)
    def test_ours(fabric):
        assert fabric.run("plain", size=64).seed == 0
"""


def test_the_plugin_under_old_releases_of_pytest_and_pluggy(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    install = [python, "-m", "pip", "install", "--quiet"]
    subprocess.run([*install, ROOT], check=True)
    write(tmp_path, "test_it.py", TESTS)
    for releases in (["pytest==7.2.1", "pluggy==1.0.0"], ["pytest==6.2.5", "pluggy==0.13.1"]):
        subprocess.run([*install, *releases], check=True)
        done = subprocess.run(
            [python, "-m", "pytest", "test_it.py"], cwd=tmp_path, capture_output=True, text=True
        )
        assert "1 failed, 2 passed" in done.stdout, done.stdout + done.stderr
        assert "pytest 'test_it.py::test_ours[seed1]' --fabric-seed=1" in done.stdout
