"""The xPU's part in pulls: it asks engines for reductions, and lets them fetch from its windows."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fabriclab.core.errors import AccessError
from fabriclab.core.payload import write_parts
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import Combine, Fetch, Fetched, Pull, encode
from fabriclab.nodes.hostlink import FromEngine
from fabriclab.nodes.services.base.memory import Memory
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Transfers
from fabriclab.nodes.services.base.waits import Waits, resolve
from fabriclab.numerics.dtypes import Array, bytes_of, snapshot

# The engine, the question for a given ticket, and the elements that the answer fills.
Question = tuple[int, Callable[[int], Pull | Combine], Array]


@dataclass(slots=True)
class _Call:
    """The questions of one call, which are asked a few at a time."""

    questions: Iterator[Question]
    future: asyncio.Future[bool]
    unanswered: int = 0


class XpuPulls:
    """There is one for each network."""

    def __init__(
        self, memory: Memory, transfers: Transfers, waits: Waits, progress: Progress, *, depth: int
    ) -> None:
        """A call keeps up to `depth` questions open."""
        self._memory = memory
        self._transfers = transfers
        self._depth = depth
        self._waits = waits
        self._progress = progress
        self._tickets = itertools.count()
        # By ticket: the call, and the elements that the answer fills.
        self._open: dict[int, tuple[_Call, Array]] = {}

    async def ask(self, questions: Iterator[Question], what: str, members: Sequence[int]) -> bool:
        """False if the engines started afresh meanwhile, and so will not answer."""
        call = _Call(questions, self._waits.new_future())
        self._ask_more(call)
        return await self._waits.on(call.future, what, members)

    def _ask_more(self, call: _Call) -> None:
        for engine, question, target in itertools.islice(call.questions, self._depth - call.unanswered):
            ticket = next(self._tickets)
            self._open[ticket] = (call, target)
            call.unanswered += 1
            self._transfers.tell_engine(engine, encode(question(ticket)))
        if not call.unanswered:
            resolve(call.future, True)

    def open_calls(self) -> list[object]:
        return [call for call, _ in self._open.values()]

    def on_new_generation(self) -> None:
        for call, _ in self._open.values():
            resolve(call.future, False)
        self._open.clear()

    def from_engine(self, item: FromEngine) -> None:
        if isinstance(item.message, Fetch):
            self._serve(item.engine, item.message)
            return
        call, target = self._open.pop(item.message.ticket)
        # An empty answer means that a member has left the collective, which is then finished elsewhere.
        if item.payload and not call.future.done():
            write_parts(bytes_of(target), 0, [item.payload])
            self._progress.was_read(item.payload)
            call.unanswered -= 1
            self._ask_more(call)

    def _serve(self, engine: int, fetch: Fetch) -> None:
        try:
            data = snapshot(self._memory.span(fetch.window, fetch.index, fetch.count, write=False))
        except AccessError:
            data = NO_BYTES
        self._transfers.tell_engine(engine, encode(Fetched(fetch.ticket, fetch.position)), data)


def frame_sized(flat: Array, mtu: int) -> Iterator[tuple[int, Array]]:
    """Views of `flat` that fit one frame each, with their offsets."""
    step = mtu // flat.itemsize
    return ((offset, flat[offset : offset + step]) for offset in range(0, len(flat), step))
