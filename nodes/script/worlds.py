"""The xPU's part when a script starts a world, aborts a group, or goes on without some ranks."""

from __future__ import annotations

import asyncio
from typing import Any

from fabriclab.core.errors import FabricError
from fabriclab.model.management import GoesOnWithout, Met, WantsMeeting
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script.calls import Calls
from fabriclab.nodes.script.messages import MEETING_CALL, Abort, LeftBehind, Meeting, Regrouping, World


async def regroup(xpu: Xpu, request: Regrouping, calls: Calls, recall: asyncio.Future[Any]) -> World | None:
    """Only a meeting has an answer. Its error goes among those of the calls."""
    context = xpu._services.context
    if isinstance(request, Abort):
        calls.abort(request.group)
    if isinstance(request, LeftBehind):
        left_out = tuple(xpu._members[rank] for rank in request.ranks)
        now = context.queue.now
        context.runtime.report(
            GoesOnWithout(now, context.address, left_out, request.size, request.is_certain)
        )
    if not isinstance(request, Meeting):
        return None
    asking = asyncio.ensure_future(_meet(xpu, request))
    await asyncio.wait([asking, recall], return_when=asyncio.FIRST_COMPLETED)
    if not asking.done():
        return None
    answer = asking.result()
    if answer.failure:
        error = answer.failure.exception()
        assert isinstance(error, FabricError)
        calls.errors[MEETING_CALL] = error
        return World(error=f"{answer.failure.kind}: {answer.failure.message}")
    return World(ranks=tuple(map(xpu._members.index, answer.members)), number=answer.number)


async def _meet(xpu: Xpu, meeting: Meeting) -> Met:
    services = xpu._services
    now = services.context.queue.now
    # A world of one needs nobody, so any number of them may share a place.
    place = meeting.place if meeting.size > 1 else f"xpu{services.context.address}"
    request = WantsMeeting(
        time=now,
        address=services.context.address,
        attempt=xpu._key,
        members=tuple(xpu._members),
        place=place,
        rank=meeting.rank,
        size=meeting.size,
        deadline=now + meeting.timeout_ps,
        what=meeting.what,
    )
    return await services.shrinks.meet(request)
