"""A job's flows, as things that can be awaited."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Collection

import numpy as np

from fabriclab.core.units import SECOND
from fabriclab.flow.fluid import Fluid, Messages, Stream, Transfer
from fabriclab.flow.router import Routed
from fabriclab.numerics.dtypes import Array


class Traffic:
    """Senders and receivers are xPUs or engines, and times are picoseconds."""

    def __init__(self, fluid: Fluid, barred: Collection[int]) -> None:
        """`barred` are the xPUs of other jobs, which do not relay for this one."""
        self.fluid = fluid
        self.fabric = fluid.network.fabric
        # Those that are under way, oldest first.
        self.transfers: dict[Transfer, None] = {}
        self._barred = barred

    @property
    def now(self) -> int:
        return self.fluid.now

    async def until(self, time: float) -> None:
        # Seconds are floats, so a long sleep may end a few picoseconds early.
        while (left := math.ceil(time) - self.now) > 0:
            await asyncio.sleep(left / SECOND)

    def route(self, senders: Array, receivers: Array) -> Routed:
        return self.fluid.router.route(senders, receivers, self._barred)

    async def messages(self, senders: Array, receivers: Array, sizes: Array, starts: Array) -> Messages:
        """Returns once the last byte has left. The messages may not have arrived by then."""
        transfer = Messages(senders, receivers, sizes.astype(np.float64), starts, self._barred)
        await self._run(transfer)
        return transfer

    async def stream(
        self, senders: Array, receivers: Array, sizes: Array, least_time: Callable[[Routed], float]
    ) -> Stream:
        transfer = Stream(senders, receivers, sizes, self.now, least_time, self._barred)
        await self._run(transfer)
        return transfer

    async def _run(self, transfer: Transfer) -> None:
        future = asyncio.get_running_loop().create_future()
        transfer.on_end = lambda: None if future.done() else future.set_result(None)
        self.transfers[transfer] = None
        self.fluid.add(transfer)
        try:
            await future
        finally:
            del self.transfers[transfer]
            self.fluid.remove(transfer)
