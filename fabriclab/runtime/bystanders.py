"""Lets the caller of `run_async` go on importing, while ranks take turns with `sys.modules` on a thread."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fabriclab.nodes.program.own_modules import shared_names
from fabriclab.nodes.program.sources import TURN

# What `import` and `importlib.import_module` call.
_IMPORTERS = (builtins, "__import__"), (importlib._bootstrap, "_gcd_import")

# A thread is listed once for each run that it awaits.
_threads: list[int] = []
_originals: list[Callable[..., Any]] = []
_changing = threading.Lock()


@contextlib.contextmanager
def importing_between_turns() -> Iterator[None]:
    """This thread's imports wait while a rank runs. They would otherwise get that rank's modules."""
    thread = threading.get_ident()
    with _changing:
        if not _threads:
            _originals[:] = [getattr(owner, name) for owner, name in _IMPORTERS]
            for (owner, name), original in zip(_IMPORTERS, _originals, strict=True):
                setattr(owner, name, functools.partial(_import_between_turns, original))
        _threads.append(thread)
    try:
        yield
    finally:
        with _changing:
            _threads.remove(thread)
            if not _threads:
                for (owner, name), original in zip(_IMPORTERS, _originals, strict=True):
                    setattr(owner, name, original)


def _import_between_turns(original: Callable[..., Any], name: str, *rest: Any, **options: Any) -> Any:
    if name in shared_names or threading.get_ident() not in _threads:
        return original(name, *rest, **options)
    with TURN:
        return original(name, *rest, **options)
