"""The xPU's part in what a script's host does outside the fabric: its timeouts, and its requests to stores.

A timeout is no work: if it were, a stuck job would never drain, and every hang would be reported as a timeout
half an hour later, and not by its cause. It fires when the clock passes it. Once the fabric has drained with
no cause found, the orchestrator moves the clock to the first timeout that is `wanted`.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fabriclab.core.events import IdleTimer
from fabriclab.model.device import Context
from fabriclab.model.management import HostAnswer, HostRequest
from fabriclab.nodes.services.base.waits import Waits, resolve


class _Timeout(NamedTuple):
    due: int
    action: Callable[[], object]
    is_wanted: bool


class HostClient:
    def __init__(self, context: Context, loop: asyncio.AbstractEventLoop, waits: Waits) -> None:
        # The device sets this, to run the program after a timeout.
        self.step_rank: Callable[[], None] = lambda: None
        # It is set from when the rank is given the floor until it is woken.
        self.has_floor = False
        self._context = context
        self._loop = loop
        self._waits = waits
        self._numbers = itertools.count()
        self._asking: dict[int, asyncio.Future[HostAnswer]] = {}
        self._timeouts: dict[int, _Timeout] = {}
        self._timer: IdleTimer | None = None

    @property
    def first_wanted_timeout(self) -> int | None:
        now = self._context.queue.now
        return min(
            (each.due for each in self._timeouts.values() if each.is_wanted and each.due > now), default=None
        )

    @contextlib.contextmanager
    def timeout(self, ps: int, action: Callable[[], object], *, is_wanted: bool = True) -> Iterator[None]:
        """Calls `action` if the block lasts for this long."""
        context = self._context
        if self._timer is None:
            self._timer = IdleTimer(context.queue, context.timer_order(), self._expire)
        number = next(self._numbers)
        self._timeouts[number] = _Timeout(context.queue.now + ps, action, is_wanted)
        self._timer.ring_by(context.queue.now + ps)
        try:
            yield
        finally:
            self._timeouts.pop(number, None)

    def _expire(self) -> None:
        assert self._timer
        is_any_due = False
        for number, timeout in list(self._timeouts.items()):
            if timeout.due > self._context.queue.now:
                self._timer.ring_by(timeout.due)
            else:
                self._loop.call_soon(self._act, number)
                is_any_due = True
        if is_any_due:
            self.step_rank()

    def _act(self, number: int) -> None:
        """The block may have ended in this very instant."""
        if timeout := self._timeouts.pop(number, None):
            timeout.action()

    async def ask(self, store: str, op: str, words: list[bytes], timeout_ps: int | None) -> HostAnswer:
        """The store decides whether a request has timed out, so that no item of a queue is lost."""
        context = self._context
        number = next(self._numbers)

        def send(op: str) -> None:
            context.runtime.report(HostRequest(context.queue.now, context.address, number, store, op, words))

        send(op)
        self._asking[number] = self._waits.new_future()
        with contextlib.ExitStack() as stack:
            if timeout_ps is not None:
                stack.enter_context(self.timeout(timeout_ps, lambda: send("give_up")))
            keys = b", ".join(words[:1]).decode(errors="replace")
            return await self._waits.on(self._asking[number], f"a store's {op} of '{keys}'", ())

    def on_answer(self, answer: HostAnswer) -> None:
        resolve(self._asking.pop(answer.number), answer)
