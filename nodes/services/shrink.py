"""The xPU's part in `shrink` and in a script's meetings: it asks the manager, which knows who is left."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from fabriclab.model.device import Context
from fabriclab.model.management import Elasticity, Met, Regrouped, WantsMeeting, WantsShrink
from fabriclab.nodes.services.base.waits import Waits, resolve, shielded


class ShrinkClient:
    """A group and all that were shrunk from it are one lineage, and a shrink acts on its latest."""

    def __init__(self, context: Context, waits: Waits) -> None:
        self._context = context
        self._waits = waits
        # Both are by lineage: the manager's latest answer, and the one that is awaited.
        self._latest: dict[int, Regrouped] = {}
        self._asking: dict[int, asyncio.Future[Regrouped]] = {}
        # It is done from when a `Recall` arrives until the manager's next answer.
        self.recall: asyncio.Future[None] = waits.new_future()
        # The answer to the latest `WantsMeeting`.
        self.met: asyncio.Future[Met] = waits.new_future()

    def count(self, lineage: int) -> int:
        """How often the lineage has been shrunk."""
        return self._latest[lineage].number + 1 if lineage in self._latest else 0

    def is_latest(self, lineage: int, members: Sequence[int]) -> bool:
        return lineage in self._latest and self._latest[lineage].members is members

    async def shrink(
        self,
        lineage: int,
        members: Sequence[int],
        replace: bool,
        steps: int,
        trouble: str | None = None,
        elasticity: Elasticity | None = None,
    ) -> Regrouped:
        context = self._context
        latest = self._latest.get(lineage)
        if lineage not in self._asking:
            self._asking[lineage] = self._waits.new_future()
            request = WantsShrink(
                time=context.queue.now,
                address=context.address,
                lineage=lineage,
                number=self.count(lineage),
                members=latest.members if latest else tuple(members),
                replace=replace,
                steps=steps,
                blames=tuple(sorted(self._waits.blames)),
                trouble=trouble,
                elasticity=elasticity,
            )
            context.runtime.report(request)
        answer = await self._waits.on(shielded(self._asking[lineage]), "shrink()", ())
        if answer.failure:
            raise answer.failure.exception()
        return answer

    async def meet(self, request: WantsMeeting) -> Met:
        self.met = self._waits.new_future()
        self._context.runtime.report(request)
        return await self._waits.on(self.met, request.what, ())

    def on_regrouped(self, answer: Regrouped) -> None:
        self._latest[answer.lineage] = answer
        self.recall = self._waits.new_future()
        self._waits.ranks = answer.spares
        if not answer.failure:
            self._waits.blames.clear()
        if asking := self._asking.pop(answer.lineage, None):
            resolve(asking, answer)
