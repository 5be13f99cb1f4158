"""Serves a script's requests to stores, and holds its calls on the fabric to their timeouts."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from fabriclab.core.errors import CallTimeout, name_ranks
from fabriclab.core.units import MS, SECOND
from fabriclab.nodes.script.messages import POINT_TO_POINT, Done, TorchCall
from fabriclab.nodes.services.services import Services

# PyTorch's default. Ranks that are deadlocked under it are told so, which says more than a timeout would.
_USUAL_TIMEOUT = 30 * 60 * SECOND


class HostCalls:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._host = services.host
        self._keys_used: set[tuple[str, bytes]] = set()
        # By group: the error of the collective that timed out in it.
        self._timed_out: dict[tuple[str, tuple[int, ...]], CallTimeout] = {}
        # By number: what starts the timeout of each send and recv under way, and those that are waited for.
        self._starters: dict[int, Callable[[], None]] = {}
        self._awaited: set[int] = set()

    async def serve(self, call: TorchCall) -> Done:
        if call.op == "await":
            self._awaited.add(call.tag)
            if start := self._starters.pop(call.tag, None):
                start()
            return Done(call.number)
        words = [part for part in call.parts if isinstance(part, bytes)]
        answer = await self._host.ask(call.group, call.op, words, call.timeout_ps)
        if call.op == "floor":
            self._host.has_floor = True
        elif words and not answer.error:
            # To ask after one key again and again is polling, and anything else is progress.
            key = call.group, words[0]
            if key not in self._keys_used or call.op in ("queue_push", "queue_pop"):
                self._services.activity.news += 1
            self._keys_used.add(key)
        return Done(call.number, [*answer.words], error=answer.error)

    @contextlib.asynccontextmanager
    async def within_timeout(self, call: TorchCall) -> AsyncIterator[None]:
        """As in gloo, a collective's timeout runs from its start, and a send's or recv's from the wait."""
        group = call.group, call.ranks
        is_collective = call.name not in POINT_TO_POINT
        if is_collective and group in self._timed_out:
            raise CallTimeout(f"the group is closed, after this: {self._timed_out[group]}")
        timeout_ps = call.timeout_ps
        if timeout_ps is None:
            yield
            return
        try:
            async with asyncio.timeout(None) as scope:
                with contextlib.ExitStack() as timers:
                    timer = self._host.timeout(
                        timeout_ps, lambda: scope.reschedule(0), is_wanted=timeout_ps != _USUAL_TIMEOUT
                    )
                    if is_collective or call.number in self._awaited:
                        timers.enter_context(timer)
                    else:
                        self._starters[call.number] = lambda: timers.enter_context(timer)
                    yield
        except TimeoutError:
            error = CallTimeout(
                f"Timed out waiting {timeout_ps / MS:.10g}ms of virtual time for {_described(call)}"
            )
            if is_collective:
                self._timed_out[group] = error
            raise error from None
        finally:
            self._starters.pop(call.number, None)
            self._awaited.discard(call.number)


def _described(call: TorchCall) -> str:
    if call.name not in POINT_TO_POINT:
        return f"the {call.name} of {name_ranks(call.ranks)}"
    peer = "any rank" if call.peer is None else f"rank {call.ranks[call.peer]}"
    return f"the send to {peer}" if call.name == "send" else f"the recv from {peer}"
