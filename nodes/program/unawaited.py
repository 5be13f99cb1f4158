"""Notices a call that a program never awaits. Python only warns of one, and the rank would end as ok."""

from __future__ import annotations

import builtins
import contextlib
import gc
import inspect
import sys
import threading
import types
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from fabriclab.core.errors import ProgramError
from fabriclab.core.failure import is_user_code
from fabriclab.nodes.program.loop import VirtualLoop

_CONTAINERS = dict, list, tuple, set, frozenset, deque, types.CellType, types.SimpleNamespace


def _is_unstarted(call: Any) -> bool:
    """Only calls that were made while a rank was watching have an origin, and can be blamed on a line."""
    return bool(call.cr_origin) and inspect.getcoroutinestate(call) == inspect.CORO_CREATED


class Unawaited:
    """Watches the calls of one rank."""

    def __init__(self, loop: VirtualLoop) -> None:
        # This names the first call that was never awaited.
        self.error: ProgramError | None = None
        self._loop = loop
        self._thread = 0
        self._is_collecting = False
        self._warn: Any = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Only one rank of a process may watch at a time."""
        depth = sys.get_coroutine_origin_tracking_depth()
        # The interpreter calls this by name for each coroutine that is freed before it has started.
        self._warn = warnings._warn_unawaited_coroutine  # type: ignore[attr-defined]
        self._thread = threading.get_ident()
        gc.callbacks.append(self._on_collection)
        try:
            sys.set_coroutine_origin_tracking_depth(max(depth, 1))
            warnings._warn_unawaited_coroutine = self._on_freed  # type: ignore[attr-defined]
            yield
        finally:
            warnings._warn_unawaited_coroutine = self._warn  # type: ignore[attr-defined]
            sys.set_coroutine_origin_tracking_depth(depth)
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        if threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def _on_freed(self, call: Any) -> None:
        # What the cycle collector frees may be anybody's, and it comes at moments that do not repeat.
        if self._is_collecting or threading.get_ident() != self._thread or not call.cr_origin:
            self._warn(call)
            return
        frame = sys._getframe(1)
        # A call that is freed on the line that made it was never stored anywhere.
        was_never_kept = (frame.f_code.co_filename, frame.f_lineno) == call.cr_origin[0][:2]
        # A cancellation or a failed call can keep a correct program from reaching calls that it has kept.
        if was_never_kept or not self._loop.was_interrupted:
            self._blame(call)

    def look_for_unstarted_tasks(self) -> None:
        """Called as `main` returns. A task that the program has cancelled itself was not forgotten."""
        for task in self._loop.tasks:
            call = task.get_coro()
            if inspect.iscoroutine(call) and _is_unstarted(call) and not task.cancelling():
                self._blame(call)

    def look_for_kept_calls(self, main: object, own_modules: Mapping[str, types.ModuleType]) -> None:
        """Called as `main` returns. Calls that are left in globals would be freed too late to be noticed."""
        if self._loop.was_interrupted:
            return
        pending: deque[object] = deque([getattr(main, "__closure__", None)])
        pending += (getattr(module, "__dict__", None) for module in own_modules.values())
        # A task that has yet to start will await its own call. The builtins hold a shell's last result.
        seen = {id(vars(builtins)), *(id(task.get_coro()) for task in self._loop.tasks)}
        while pending:
            value = pending.popleft()
            if id(value) in seen:
                continue
            seen.add(id(value))
            kind = type(value)
            if kind is types.CoroutineType:
                self._blame_if_unstarted(value)
            elif issubclass(kind, _CONTAINERS) or kind.__module__ in own_modules:
                pending.extend(filter(gc.is_tracked, gc.get_referents(value)))

    def _blame_if_unstarted(self, call: Any) -> None:
        if _is_unstarted(call):
            self._blame(call)
            call.close()

    def _blame(self, call: Any) -> None:
        path, line, _ = call.cr_origin[0]
        if self.error is None and is_user_code(path):
            self.error = ProgramError(
                f"{path}:{line}: {call.__name__}() was never awaited, so it never ran; put await before it"
            )
