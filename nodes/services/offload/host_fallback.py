"""The hosts as stand-ins for the engines.

Each member keeps its input to a switch collective until all have the result, and serves it to whoever asks,
also after `main` has returned. So a member that the engines have failed finishes alone, and needs no
agreement. It asks everyone, directly or through a part's owner, which tells those still waiting on the
engines to give them up too.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from fabriclab.core.recent import RecentKeys
from fabriclab.model.device import Context
from fabriclab.nodes.services.base.descriptors import Answer, Ask, Finished, Release
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Landing, Transfers
from fabriclab.nodes.services.base.waits import Waits, resolve

# A member reports the collectives that it has finished once they add up to this much; each counts as some.
_REPORT_BYTES = 256 * 2**10
_BYTES_PER_COLLECTIVE = 8 * 2**10


@dataclass(slots=True)
class _Part:
    """One that this xPU reduces for others."""

    operands: dict[int, memoryview] = field(default_factory=dict)
    result: memoryview | None = None
    askers: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class RetainedInput:
    """One member's share of one collective."""

    key: int
    members: Sequence[int]
    size: int
    part_of_input: Callable[[int], memoryview]
    # Takes that part from every member, in the group's order.
    reduce: Callable[[list[memoryview]], memoryview]
    moved: bool = False
    # Whether it was tried in the engines, and what stops that try while it lasts.
    offloaded: bool = False
    interrupt: Callable[[], object] | None = None
    parts: dict[int, _Part] = field(default_factory=dict)

    def move_to_hosts(self) -> None:
        if self.interrupt and not self.moved:
            self.interrupt()
        self.moved = True


class HostFallback:
    def __init__(self, context: Context, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        self.kept: dict[int, RetainedInput] = {}
        self._context = context
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._tickets = itertools.count()
        self._awaited: dict[int, Callable[[memoryview], None]] = {}
        # Questions about collectives that the program has not called yet.
        self._early: dict[int, list[tuple[int, Ask]]] = {}
        self._released = RecentKeys()
        self._unreported: list[RetainedInput] = []
        self._unreported_bytes = 0
        # On a group's first member: how many have finished each collective.
        self._finishers: Counter[int] = Counter()
        transfers.accept_note(Ask, self._on_ask)
        transfers.accept_note(Finished, self._on_finished)
        transfers.accept_note(Release, self._on_release)
        transfers.accept(Answer, self._open_answer)

    def keep(self, kept: RetainedInput) -> None:
        self.kept[kept.key] = kept
        for peer, ask in self._early.pop(kept.key, ()):
            self._on_ask(peer, ask)

    def finish(self, kept: RetainedInput) -> None:
        self._unreported.append(kept)
        self._unreported_bytes += kept.size + _BYTES_PER_COLLECTIVE
        if self._unreported_bytes < _REPORT_BYTES:
            return
        by_first_member: dict[int, list[int]] = {}
        for each in self._unreported:
            by_first_member.setdefault(each.members[0], []).append(each.key)
        for member, keys in by_first_member.items():
            self._transfers.send(member, Finished(keys))
        self._unreported = []
        self._unreported_bytes = 0

    def drop(self, key: int) -> None:
        self.kept.pop(key, None)
        self._finishers.pop(key, None)
        self._released.add(key)

    def on_new_generation(self) -> None:
        for kept in self.kept.values():
            kept.move_to_hosts()

    def on_deaths(self, dead: Collection[int]) -> None:
        for key in [key for key, kept in self.kept.items() if any(xpu in kept.members for xpu in dead)]:
            self.drop(key)

    async def fetch(
        self, kept: RetainedInput, asks: list[tuple[int, int]], *, reduced: bool
    ) -> list[memoryview]:
        """For each (member, part), that part of the member's input, or of the reduction."""
        futures = [self._waits.new_future() for _ in asks]
        for (member, part), future in zip(asks, futures, strict=True):
            self._ask(member, kept.key, part, reduced, partial(resolve, future))
        return [await self._waits.on(future, "a collective", kept.members) for future in futures]

    def _ask(
        self, member: int, key: int, part: int, reduced: bool, on_answer: Callable[[memoryview], None]
    ) -> None:
        ticket = next(self._tickets)
        self._awaited[ticket] = on_answer
        self._transfers.send(member, Ask(key, ticket, part, reduced))

    def _open_answer(self, peer: int, answer: Answer, size: int) -> Landing:
        data = memoryview(bytearray(size))

        def landed() -> None:
            self._progress.was_sent_here(data, peer)
            self._awaited.pop(answer.ticket)(data)

        return Landing(data, landed)

    def _on_ask(self, peer: int, ask: Ask) -> None:
        kept = self.kept.get(ask.key)
        if kept is None:
            if ask.key not in self._released:
                self._early.setdefault(ask.key, []).append((peer, ask))
            return
        kept.move_to_hosts()
        if ask.reduced:
            self._reduce_for(peer, ask, kept)
            return
        data = kept.part_of_input(ask.part)
        context = self._context
        if kept.offloaded and peer != context.address:
            context.counters.retransmitted += -(-len(data) // context.fabric.transport.mtu)
        self._transfers.send(peer, Answer(ask.ticket), data)

    def _reduce_for(self, peer: int, ask: Ask, kept: RetainedInput) -> None:
        if ask.part not in kept.parts:
            kept.parts[ask.part] = _Part()
            for place, member in enumerate(kept.members):
                self._ask(member, kept.key, ask.part, False, partial(self._on_operand, kept, ask.part, place))
        kept.parts[ask.part].askers.append((peer, ask.ticket))
        self._answer_askers(kept.parts[ask.part])

    def _on_operand(self, kept: RetainedInput, number: int, place: int, operand: memoryview) -> None:
        part = kept.parts[number]
        part.operands[place] = operand
        if len(part.operands) == len(kept.members):
            part.result = kept.reduce([part.operands.pop(each) for each in range(len(kept.members))])
            self._answer_askers(part)

    def _answer_askers(self, part: _Part) -> None:
        while part.result is not None and part.askers:
            peer, ticket = part.askers.pop(0)
            self._transfers.send(peer, Answer(ticket), part.result)

    def _on_finished(self, _: int, finished: Finished) -> None:
        releases: dict[int, list[int]] = {}
        for kept in filter(None, map(self.kept.get, finished.keys)):
            self._finishers[kept.key] += 1
            for member in kept.members if self._finishers[kept.key] == len(kept.members) else ():
                releases.setdefault(member, []).append(kept.key)
        for member, keys in releases.items():
            self._transfers.send(member, Release(keys))

    def _on_release(self, _: int, release: Release) -> None:
        for key in release.keys:
            self.drop(key)
