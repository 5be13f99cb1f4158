"""Keeps a rank, and the processes that it starts, from communicating without the fabric."""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.rpc

from fabriclab.nodes.script.messages import Launch
from fabriclab.pytorch.children import sitecustomize


def refuse_bypasses(launch: Launch) -> None:
    sitecustomize.refuse_other_transports(torch)
    os.environ.update(_for_a_child(os.environ, launch))
    start: Any = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_guarded(process: Any, *arguments: Any, env: Any = None, **options: Any) -> None:
        """A script that launches its own ranks often gives them an environment of its own making."""
        given = os.environ if env is None else {os.fsdecode(key): os.fsdecode(env[key]) for key in env}
        start(process, *arguments, env={**given, **_for_a_child(given, launch)}, **options)

    subprocess.Popen.__init__ = start_guarded  # type: ignore[assignment, method-assign]


def _for_a_child(environment: Mapping[str, str], launch: Launch) -> dict[str, str]:
    ours = str(Path(sitecustomize.__file__).parent)
    theirs = [each for each in environment.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", ours)]
    return {
        "PYTHONPATH": os.pathsep.join([ours, *theirs]),
        sitecustomize.REFUSALS: launch.refusals,
        # This stops a child that skips our file, as `python -I` does: Gloo knows no such transport.
        "GLOO_DEVICE_TRANSPORT": "fabriclab",
    }
