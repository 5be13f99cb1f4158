"""The command's entry point. It imports little, since it may have to start Python a second time."""

import os
import sys


def main() -> None:
    # The order of a set of strings depends on Python's hash seed, and a program's traffic may follow it.
    if sys.flags.hash_randomization:
        _restart_with_a_fixed_hash_seed()
    import fabriclab.cli.main

    fabriclab.cli.main.main()


def _restart_with_a_fixed_hash_seed() -> None:
    """Python reads the seed only as it starts. The process keeps its id and its streams."""
    environment = dict(os.environ)
    arguments = sys.orig_argv[1:]
    if sys.flags.ignore_environment or environment.get("PYTHONHASHSEED") == "0":
        # Python was given -E (as pipx does), -I or -R, and would pass over the seed again.
        arguments = ["-P", "-m", "fabriclab", *sys.argv[1:]]
    if sys.flags.ignore_environment:
        environment = {key: value for key, value in environment.items() if not key.startswith("PYTHON")}
    os.execve(sys.executable, [sys.executable, *arguments], environment | {"PYTHONHASHSEED": "0"})
