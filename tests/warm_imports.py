"""What `tests.warm` imports ahead."""

import importlib
import os
import pkgutil

# As the command does before it loads numpy.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
for module in pkgutil.iter_modules(importlib.import_module("fabriclab.cli").__path__):
    importlib.import_module(f"fabriclab.cli.{module.name}")
