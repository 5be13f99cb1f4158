"""Prints pip constraints that hold each runtime dependency to the lower bound in pyproject.toml."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    bounded = re.match(r"([\w.-]+)\s*>=\s*([\d.]+)", requirement)
    if not bounded:
        sys.exit(f"pyproject.toml: give '{requirement}' a lower bound, as in name>=1.2")
    print(f"{bounded[1]}=={bounded[2]}")
