"""Runs the controller in a user's file, and turns its mistakes into errors that point into that file."""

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


class GuardedController(CongestionController):
    def __init__(self, file: UserController, path: NetworkPath) -> None:
        super().__init__(path)
        self._file = file
        self._guard(self._load)

    def _load(self) -> None:
        # Each connection gets globals of its own. Otherwise devices in one process would share state, and
        # the run would depend on how devices are placed.
        namespace: dict[str, Any] = {"__name__": __name__}
        exec(_compiled(self._file), namespace)
        classes = [
            value
            for value in namespace.values()
            if isinstance(value, type) and issubclass(value, CongestionController)
        ]
        self._theirs = classes[-1](self.path)

    def on_ack(self, ack: Ack) -> None:
        self._guard(lambda: self._theirs.on_ack(ack))

    def on_loss(self, loss: Loss) -> None:
        self._guard(lambda: self._theirs.on_loss(loss))

    def on_timeout(self, now: float) -> None:
        self._guard(lambda: self._theirs.on_timeout(now))

    def _guard(self, action: Callable[[], None]) -> None:
        """Runs the user's code, and takes over the window and the rate that it leaves."""
        try:
            action()
            self.window = self._theirs.window
            self.rate = self._theirs.rate
            if not (_is_number(self.window) and _is_number(self.rate or 0)):
                raise TypeError(f"window and rate must be numbers, not {self.window!r} and {self.rate!r}")
        except (Exception, SystemExit) as error:
            path = self._file.path
            raise ProgramError(f"{path}:{_line_in(path, error)}: {type(error).__name__}: {error}") from None


@functools.lru_cache(maxsize=8)
def _compiled(file: UserController) -> types.CodeType:
    return compile(file.source, file.path, "exec", dont_inherit=True, optimize=0)


def _is_number(value: object) -> bool:
    # NaN differs from itself. `math.isnan` would overflow on a huge integer.
    return isinstance(value, numbers.Real) and value == value


def _line_in(path: str, error: BaseException) -> int | None:
    """The innermost line of that file in the error's traceback, or else its first line."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return lines[-1] if lines else 1
