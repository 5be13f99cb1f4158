"""The workers as the clock sees them, and the pool whose only worker is the calling process."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Protocol

from fabriclab.core.failure import Failure
from fabriclab.model.races import Findings
from fabriclab.nodes.xpu.device import XpuDevice
from fabriclab.runtime.flow_process.process import FlowProcess
from fabriclab.runtime.logical_process import LogicalProcess
from fabriclab.runtime.protocol import Answer, Finish, Request, Setup


class WorkerFailed(Exception):
    """A worker stopped answering, or the launcher died. `rank` is to blame, if it is not None."""

    def __init__(self, error: Exception, rank: int | None = None) -> None:
        self.failure = Failure.of(error)
        self.rank = rank


class Pool(Protocol):
    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        """Each worker's answer, in the order of the requests. One that dies meanwhile has none."""

    def take_deaths(self) -> dict[int, str]:
        """The workers that have died unasked since the last call, and how."""

    def kill(self, workers: Collection[int]) -> bool:
        """Sends SIGKILL and waits for them to end. Returns False if workers are not processes."""

    def start(self, workers: Collection[int]) -> None:
        """Starts those of the workers that are dead."""


class InProcess:
    """Every device in the caller's own process."""

    def __init__(self) -> None:
        self._logical_process: LogicalProcess | None = None

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        request = requests[0]
        if isinstance(request, Setup):
            self._logical_process = LogicalProcess(request)
        assert self._logical_process
        return {0: self._logical_process.answer(request)}

    def take_deaths(self) -> dict[int, str]:
        return {}

    def kill(self, workers: Collection[int]) -> bool:
        return False

    def start(self, workers: Collection[int]) -> None:
        pass

    def findings(self) -> dict[str, Findings]:
        """By the name of each job that was checked for races. The run must be over."""
        checkers = self._logical_process.race_checkers if self._logical_process else {}
        return {name: checker.finish() for name, checker in checkers.items()}

    def exceptions(self) -> dict[int, BaseException]:
        """What each xPU's program raised, as the original object."""
        devices = self._logical_process.devices if self._logical_process else {}
        return {
            xpu: error
            for xpu, device in devices.items()
            if isinstance(device, XpuDevice) and (error := device.exception())
        }

    def close(self) -> None:
        # After an interrupt, programs are still part way through.
        if self._logical_process:
            self._logical_process.answer(Finish())
            self._logical_process = None


class Flows(InProcess):
    """No devices at all, for `--fidelity flow`."""

    def __init__(self, process: FlowProcess) -> None:
        super().__init__()
        self._process = process

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        return {0: self._process.answer(requests[0])}
