"""Spreads the numbered runs of a campaign or a comparison over long-lived processes."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from fabriclab.core.errors import FabricError

T = TypeVar("T")

_QUEUED_PER_CORE = 32
_SECONDS_BETWEEN_CALLS = 0.25

# In each forked process, so that only numbers and answers are pickled.
_adopted: Callable[[int], Any]


def run_all(
    run: Callable[[int], T], numbers: Iterable[int], cores: int, on_waiting: Callable[[], None] = lambda: None
) -> Generator[T]:
    """In the order of `numbers`. `on_waiting` is called now and then while other processes work."""
    if cores == 1:
        yield from map(run, numbers)
        return
    upcoming = iter(numbers)
    others = set(multiprocessing.active_children())
    running: deque[tuple[int, Future[T]]] = deque()
    pool = ProcessPoolExecutor(cores, multiprocessing.get_context("fork"), _adopt, (run,))
    try:
        while True:
            for number in itertools.islice(upcoming, cores * _QUEUED_PER_CORE - len(running)):
                running.append((number, pool.submit(_run, number)))
            if not running:
                return
            _, oldest = running[0]
            while wait([oldest], timeout=_SECONDS_BETWEEN_CALLS).not_done:
                on_waiting()
            yield oldest.result()
            running.popleft()
    except BrokenProcessPool:
        raise FabricError(
            f"a process died in or soon after run {running[0][0]}; add --workers 1 to contain that"
        ) from None
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _adopt(run: Callable[[int], Any]) -> None:
    global _adopted
    _adopted = run
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()


def _end_with(parent: int) -> None:
    """However the parent ends, nothing is left behind."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run(number: int) -> Any:
    return _adopted(number)
