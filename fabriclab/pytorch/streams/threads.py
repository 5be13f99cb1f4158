"""Has the operators of a script's other threads wait for what a side stream has yet to read or write.

A dispatch mode belongs to one thread, so each thread needs its own.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from torch.utils._python_dispatch import _pop_mode, _push_mode

from fabriclab.pytorch.blank.shapes import tensors_in
from fabriclab.pytorch.modes import RealWorkMode
from fabriclab.pytorch.streams.scheduler import Scheduler


class _Waiting(RealWorkMode):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        scheduler = self._scheduler
        if scheduler.is_on and not scheduler.timeline.is_catching_up:
            tensors = tensors_in([*args, *kwargs.values()])
            scheduler.wait(scheduler.accesses.before(tensors, tensors if operator._schema.is_mutable else ()))
        return operator(*args, **kwargs)


def guard_new_threads(scheduler: Scheduler) -> None:
    # A subclass may replace `run`, so this wraps what calls that.
    bootstrap = vars(threading.Thread)["_bootstrap_inner"]

    @functools.wraps(bootstrap)
    def bootstrap_with_the_mode(thread: threading.Thread) -> None:
        _push_mode(_Waiting(scheduler))
        try:
            bootstrap(thread)
        finally:
            _pop_mode()

    threading.Thread._bootstrap_inner = bootstrap_with_the_mode  # type: ignore[attr-defined]
