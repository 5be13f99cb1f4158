"""The controller that a setting names: one of ours, or the class in a user's file."""

from __future__ import annotations

import functools
import numbers
import traceback
import types
from collections.abc import Callable
from typing import Any

from fabriclab.core.errors import ProgramError
from fabriclab.model.settings import UserController
from fabriclab.transport.congestion.controller import Ack, CongestionController, Loss, NetworkPath
from fabriclab.transport.congestion.dcqcn import Dcqcn
from fabriclab.transport.congestion.hpcc import Hpcc
from fabriclab.transport.congestion.nscc import Nscc
from fabriclab.transport.congestion.tcp import Tcp

# Under RCCC the sender only keeps to its first window; the receiver does the steering.
BUILT_IN: dict[str, type[CongestionController]] = {
    "dcqcn": Dcqcn,
    "hpcc": Hpcc,
    "nscc": Nscc,
    "rccc": CongestionController,
    "tcp": Tcp,
}


def make_controller(setting: str | UserController, path: NetworkPath) -> CongestionController:
    return BUILT_IN[setting](path) if isinstance(setting, str) else _Guarded(setting, path)


@functools.lru_cache(maxsize=8)
def _compiled(file: UserController) -> types.CodeType:
    return compile(file.source, file.path, "exec", dont_inherit=True, optimize=0)


class _Guarded(CongestionController):
    """Runs a user's class, and turns its mistakes into an error that points into their file."""

    def __init__(self, file: UserController, path: NetworkPath) -> None:
        super().__init__(path)
        self._file = file
        self._call(self._load)

    def _load(self) -> None:
        # Globals of its own for each connection, or devices that share a process would share state.
        names: dict[str, Any] = {"__name__": __name__}
        exec(_compiled(self._file), names)
        kinds = [
            each
            for each in names.values()
            if isinstance(each, type) and issubclass(each, CongestionController)
        ]
        self._theirs = kinds[-1](self.path)

    def on_ack(self, ack: Ack) -> None:
        self._call(lambda: self._theirs.on_ack(ack))

    def on_loss(self, loss: Loss) -> None:
        self._call(lambda: self._theirs.on_loss(loss))

    def on_timeout(self, now: float) -> None:
        self._call(lambda: self._theirs.on_timeout(now))

    def _call(self, action: Callable[[], None]) -> None:
        file = self._file
        try:
            action()
            self.window = self._theirs.window
            self.rate = self._theirs.rate
            if not all(
                isinstance(each, numbers.Real) and each == each for each in (self.window, self.rate or 0)
            ):
                raise TypeError(f"window and rate must be numbers, not {self.window!r} and {self.rate!r}")
        except (Exception, SystemExit) as error:
            lines = [
                each.lineno
                for each in traceback.extract_tb(error.__traceback__)
                if each.filename == file.path
            ]
            raise ProgramError(
                f"{file.path}:{lines[-1] if lines else 1}: {type(error).__name__}: {error}"
            ) from None
