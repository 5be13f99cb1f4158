"""A group of ranks, and the calls that they make on it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fabriclab.core.arithmetic import parse_op
from fabriclab.core.dtypes import Array, name_of, parse_dtype
from fabriclab.core.errors import ConfigError
from fabriclab.core.management import Call
from fabriclab.core.streams import stable_hash
from fabriclab.nodes.collectives import dissemination, ring
from fabriclab.nodes.collectives.choice import choose_algorithm
from fabriclab.nodes.program.arguments import movable, rank_in, whole_number
from fabriclab.nodes.program.window import Window
from fabriclab.nodes.xpu.services import Services
from fabriclab.nodes.xpu.waits import current_call

T = TypeVar("T")


class Group:
    """Every member must make the same collective calls in the same order."""

    rank: int
    size: int

    def __init__(self, services: Services, key: int, members: Sequence[int], rank: int) -> None:
        self.rank = rank
        self.size = len(members)
        self._services = services
        self._key = key
        self._members = members
        self._calls = 0

    async def send(self, peer: int, x: Any, tag: int = 0) -> None:
        """Sends a copy of `x`, and returns once the peer's NIC has it."""
        sent = self._post(peer, x, tag)
        member = self._members[peer]
        await self._services.waits.on(sent, f"send to rank {member} with tag {tag}", (member,))

    async def recv(self, peer: int, tag: int = 0) -> Array:
        """The oldest array that `peer` has sent here with this tag."""
        member = self._members[rank_in(self.size, peer)]
        return await self._services.mailbox.receive(self._key, member, whole_number(tag, "a tag"))

    async def barrier(self) -> None:
        """Returns once every rank has called it."""
        await self._collective("barrier()", dissemination.barrier)

    async def allreduce(self, x: Any, op: str = "sum", algo: str | None = None) -> Array:
        """A new array: every rank's `x` combined element by element. All ranks get the same bits."""
        x, op = np.array(x, order="C"), parse_op(op)
        dtype = parse_dtype(name_of(x.dtype))
        algo = choose_algorithm(algo, bool(self._services.offload.engines))
        run = Group._allreduce_in_switch if algo == "switch" else ring.allreduce
        signature = f"allreduce({x.size} x {dtype}, op={op}, algo={algo})"
        return await self._collective(signature, partial(run, x=x, op=op))

    async def window(self, array: Array) -> Window:
        """Collective. Opens this very array to the group. Ranks may differ in its length, not its dtype."""
        if not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
            raise ConfigError("a window needs a contiguous numpy array; make one with np.ascontiguousarray")
        signature = f"window({name_of(array.dtype)})"
        window = self._open_window(f"window {self._calls}", array)
        try:
            await self._collective(signature, dissemination.barrier)
        except BaseException:
            self._services.memory.withdraw(window._key)
            raise
        return window

    def _open_window(self, name: str, array: Array) -> Window:
        """Opens a window here alone; the caller must see to it that no access comes too early."""
        key = stable_hash(self._key, name)
        self._services.memory.expose(key, array)
        meet_to_free = partial(self._collective, f"free({name})", dissemination.barrier)
        return Window(self._services, key, self._members, array.dtype, meet_to_free)

    def _post(self, peer: int, x: Any, tag: int = 0) -> asyncio.Future[None]:
        """Starts a send."""
        member = self._members[rank_in(self.size, peer)]
        return self._services.mailbox.post(self._key, member, whole_number(tag, "a tag"), movable(x))

    async def _allreduce_in_switch(self, x: Array, op: str) -> Array:
        return await self._services.offload.allreduce(self._key, self._members, self.rank, x, op)

    async def _collective(self, signature: str, algorithm: Callable[[Group], Awaitable[T]]) -> T:
        """Runs `algorithm` on a copy of the group whose messages match only those of an equal call."""
        call = Call(self._key, self._calls, signature)
        self._calls += 1
        self._services.waits.recent_calls.append(call)
        scope = Group(
            self._services, stable_hash(self._key, call.number, signature), self._members, self.rank
        )

        async def serve() -> T:
            current_call.set((call, self._members))
            return await algorithm(scope)

        # The others depend on this rank's part, so a caller that stops waiting does not stop it.
        return await asyncio.shield(self._services.loop.create_task(serve()))
