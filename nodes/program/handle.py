"""What the calls that do not wait return."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, TypeVar

from fabriclab.nodes.services.base.waits import Waits, shielded

T = TypeVar("T")


class Handle(Generic[T]):
    """A transfer that is under way. Await it, any number of times or not at all."""

    def __init__(
        self,
        waits: Waits,
        future: asyncio.Future[Any],
        what: str,
        peers: Sequence[int],
        finish: Callable[[Any], T] | None = None,
    ) -> None:
        """`what` and `peers` describe the wait if it hangs. `finish` makes the result from the reply."""
        self._waits = waits
        self._future = future
        self._what = what
        self._peers = peers
        self._finish = finish

    def done(self) -> bool:
        """Whether awaiting it would return, or raise, at once."""
        if self._waits.on_end:
            self._waits.on_end(self._future)
        return self._future.done()

    def __await__(self) -> Generator[Any, None, T]:
        # Cancelling one waiter must not cancel the transfer, which others may await too.
        wait = self._waits.on(shielded(self._future), self._what, self._peers)
        try:
            value = yield from wait.__await__()
        finally:
            if self._waits.on_end:
                self._waits.on_end(self._future)
        return self._finish(value) if self._finish else None  # type: ignore[return-value]
