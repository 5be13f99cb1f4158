"""A testbed for the networks that join AI accelerators.

The names in `__all__` are the public interface. Every sub-package is private, and may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fabriclab.core.errors import (
    Aborted,
    AccessError,
    CallTimeout,
    CollectiveMismatch,
    ConfigError,
    DataRace,
    Deadlock,
    FabricError,
    PeerUnreachable,
    ProgramError,
    TimeLimit,
    WrongResult,
)

if TYPE_CHECKING:
    from fabriclab.api.benchmarking import BenchResult, bench
    from fabriclab.api.calibrating import CalibrateResult, calibrate
    from fabriclab.api.campaigns import ChaosResult, chaos
    from fabriclab.api.checking import CheckResult, check
    from fabriclab.api.cluster.starting import UpResult, up
    from fabriclab.api.cluster.status import StatusResult
    from fabriclab.api.comparing import CompareResult, compare
    from fabriclab.api.diagnosing import DiagnoseResult, diagnose
    from fabriclab.api.drilling import DrillResult, drill
    from fabriclab.api.importing import ImportResult, import_file
    from fabriclab.api.listing import BundledResult, bundled
    from fabriclab.api.operating import Cluster, LogsResult, connect
    from fabriclab.api.pages import ReportResult, report
    from fabriclab.api.path_reading import PathsResult, paths
    from fabriclab.api.racing import RacesResult, races
    from fabriclab.api.replaying import ReplayResult, replay
    from fabriclab.api.running import run, run_async, torchrun
    from fabriclab.api.signing import keygen, sign
    from fabriclab.api.surviving import AvailabilityResult, availability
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
    "AvailabilityResult",
    "BenchResult",
    "BundledResult",
    "CalibrateResult",
    "CallTimeout",
    "ChaosResult",
    "CheckResult",
    "Cluster",
    "CollectiveMismatch",
    "CompareResult",
    "ConfigError",
    "CongestionController",
    "DataRace",
    "Deadlock",
    "DiagnoseResult",
    "Dispatched",
    "DrillResult",
    "FabricError",
    "Group",
    "GroupWindow",
    "Handle",
    "ImportResult",
    "LogsResult",
    "PathsResult",
    "PeerUnreachable",
    "ProgramError",
    "RacesResult",
    "ReplayResult",
    "ReportResult",
    "Result",
    "StatusResult",
    "TimeLimit",
    "UpResult",
    "Window",
    "WrongResult",
    "Xpu",
    "availability",
    "bench",
    "bundled",
    "calibrate",
    "chaos",
    "check",
    "compare",
    "connect",
    "diagnose",
    "drill",
    "fold",
    "import_file",
    "keygen",
    "paths",
    "races",
    "replay",
    "report",
    "run",
    "run_async",
    "sign",
    "torchrun",
    "up",
]

# Loaded on first use, so that a worker, or `fabriclab --help`, does not import the orchestrator.
# No module or package here may have one of these names, since importing it would replace the function.
_DEFINED_IN = {
    "run": "api.running",
    "run_async": "api.running",
    "torchrun": "api.running",
    "check": "api.checking",
    "CheckResult": "api.checking",
    "bench": "api.benchmarking",
    "BenchResult": "api.benchmarking",
    "calibrate": "api.calibrating",
    "CalibrateResult": "api.calibrating",
    "compare": "api.comparing",
    "CompareResult": "api.comparing",
    "availability": "api.surviving",
    "AvailabilityResult": "api.surviving",
    "drill": "api.drilling",
    "DrillResult": "api.drilling",
    "chaos": "api.campaigns",
    "ChaosResult": "api.campaigns",
    "races": "api.racing",
    "RacesResult": "api.racing",
    "paths": "api.path_reading",
    "PathsResult": "api.path_reading",
    "diagnose": "api.diagnosing",
    "DiagnoseResult": "api.diagnosing",
    "replay": "api.replaying",
    "ReplayResult": "api.replaying",
    "report": "api.pages",
    "ReportResult": "api.pages",
    "bundled": "api.listing",
    "BundledResult": "api.listing",
    "import_file": "api.importing",
    "ImportResult": "api.importing",
    "keygen": "api.signing",
    "sign": "api.signing",
    "up": "api.cluster.starting",
    "UpResult": "api.cluster.starting",
    "connect": "api.operating",
    "Cluster": "api.operating",
    "LogsResult": "api.operating",
    "StatusResult": "api.cluster.status",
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
    if name not in _DEFINED_IN:
        raise AttributeError(f"module 'fabriclab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"fabriclab.{_DEFINED_IN[name]}"), name)


def __dir__() -> list[str]:
    return __all__
