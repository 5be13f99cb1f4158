"""What `tests.warm` imports ahead."""

import importlib
import os

# As the command does before it loads numpy.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
for name in ("main", "run", "check", "bench", "drill", "chaos", "replay", "submit", "status"):
    importlib.import_module(f"fabriclab.cli.{name}")
