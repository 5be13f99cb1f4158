"""What `tests.warm` imports ahead."""

import importlib
import os
import pkgutil

# As the command does before it loads numpy.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
for package in map(importlib.import_module, ("fabriclab.api", "fabriclab.cli")):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
