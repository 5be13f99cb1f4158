"""Where the hosts run, as the clock sees it: send requests, get answers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Protocol

from fabriclab.core.failure import Failure
from fabriclab.nodes.xpu.device import XpuDevice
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
        """Sends SIGKILL and waits for the end. False if workers are no processes of their own."""

    def start(self, workers: Collection[int]) -> None:
        """Those of them that are dead."""


class InProcess:
    """Every device in the caller's own process."""

    def __init__(self) -> None:
        self._host: LogicalProcess | None = None

    def exchange(self, requests: Mapping[int, Request]) -> dict[int, Answer]:
        request = requests[0]
        if isinstance(request, Setup):
            self._host = LogicalProcess(request)
        assert self._host
        return {0: self._host.answer(request)}

    def take_deaths(self) -> dict[int, str]:
        return {}

    def kill(self, workers: Collection[int]) -> bool:
        return False

    def start(self, workers: Collection[int]) -> None:
        pass

    def exceptions(self) -> dict[int, BaseException]:
        devices = self._host.devices.items() if self._host else ()
        return {
            n: error for n, each in devices if isinstance(each, XpuDevice) and (error := each.exception())
        }

    def close(self) -> None:
        # After an interrupt, programs are still part way through.
        if self._host:
            self._host.answer(Finish())
            self._host = None
