"""Runs the command in a fork that has done its imports, which take most of a short command's time."""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.warm", "tests.warm_imports"])


def _become_the_command(arguments, cwd, environment, folder):
    from fabriclab.cli.main import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number in (1, 2):
        os.dup2(os.open(Path(folder, str(number)), os.O_WRONLY | os.O_APPEND), number)
    tempfile.tempdir = None
    sys.argv = ["fabriclab", *arguments]
    multiprocessing.set_start_method(None, force=True)
    main()


def run_command(arguments, cwd=None, env=None):
    # The command starts Python again to get this hash seed, which a fork cannot do.
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):
        multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in "12"]
        for output in outputs:
            output.touch()
        child = _CONTEXT.Process(
            target=_become_the_command, args=(arguments, cwd or Path.cwd(), dict(env or os.environ), folder)
        )
        child.start()
        try:
            child.join()
        finally:
            child.terminate()
        return subprocess.CompletedProcess(arguments, child.exitcode, *(each.read_text() for each in outputs))
