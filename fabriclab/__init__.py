"""A testbed for the networks that join AI accelerators.

The names in `__all__` are the public interface. Every sub-package is private, and may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fabriclab.core.errors import (
    Aborted,
    AccessError,
    CollectiveMismatch,
    ConfigError,
    Deadlock,
    FabricError,
    PeerUnreachable,
    ProgramError,
    TimeLimit,
    WrongResult,
)

if TYPE_CHECKING:
    from fabriclab.api.running import run, run_async
    from fabriclab.nodes.collectives.moe import Dispatched
    from fabriclab.nodes.program.group import Group
    from fabriclab.nodes.program.group_window import GroupWindow
    from fabriclab.nodes.program.handle import Handle
    from fabriclab.nodes.program.window import Window
    from fabriclab.nodes.program.xpu import Xpu
    from fabriclab.numerics.arithmetic import fold
    from fabriclab.orchestrator.results.result import Result
    from fabriclab.transport.congestion.controller import CongestionController

__all__ = [
    "Aborted",
    "AccessError",
    "CollectiveMismatch",
    "ConfigError",
    "CongestionController",
    "Deadlock",
    "Dispatched",
    "FabricError",
    "Group",
    "GroupWindow",
    "Handle",
    "PeerUnreachable",
    "ProgramError",
    "Result",
    "TimeLimit",
    "Window",
    "WrongResult",
    "Xpu",
    "fold",
    "run",
    "run_async",
]

# Loaded on first use, so that a worker, or `fabriclab --help`, does not import the orchestrator.
_HOMES = {
    "run": "api.running",
    "run_async": "api.running",
    "fold": "numerics.arithmetic",
    "Dispatched": "nodes.collectives.moe",
    "GroupWindow": "nodes.program.group_window",
    "Handle": "nodes.program.handle",
    "Group": "nodes.program.group",
    "Window": "nodes.program.window",
    "Xpu": "nodes.program.xpu",
    "CongestionController": "transport.congestion.controller",
    "Result": "orchestrator.results.result",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fabriclab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fabriclab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
