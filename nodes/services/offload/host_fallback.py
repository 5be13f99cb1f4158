"""The hosts finish a switch collective that the engines have failed, with the same bits.

When an engine dies in the middle of a collective, some members may have the result and others not. Those that
have it may be in a later collective by then, or have returned from `main`. To agree on redoing it would take
a round among all members after every collective, also when nothing fails.

So the members do not agree. Each retains its input to a switch collective until all have the result, and its
xPU serves that input to whoever asks, without the program taking part. A member that the engines have failed
asks for what it lacks, and finishes alone. For a reduction, each part has an owner, which fetches that part
from every member and adds it up once for all who ask. It adds in the order of the engines' tree, so results
need not be retained: the same order gives the same bits.

A member gives the engines up when their generation changes, or when it is asked for its input. The second
case matters for a member that made its call late, in the new generation. It would otherwise wait in the
engines for members that will never join there. That is why a member that falls back must ask every other one,
directly or through a part's owner. A request that comes before the call waits for it.

Inputs are released in batches, so that this costs little while nothing fails. Each member reports the
collectives that it has finished to the group's first member. Once all have reported one, that member tells
them to release it. `nodes.collectives.fallback` is the collectives' side of all this.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from fabriclab.core.payload import Payload
from fabriclab.core.recent import RecentKeys
from fabriclab.model.device import Context
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.descriptors import FallbackReply, FallbackRequest, Finished, Release
from fabriclab.nodes.services.base.progress import Progress
from fabriclab.nodes.services.base.transfers import Arriving, Landing, Transfers
from fabriclab.nodes.services.base.waits import Waits, resolve

# A member reports the collectives that it has finished once their inputs add up to this much.
_REPORT_BYTES = 256 * 2**10
# Each collective counts as this much more, so that small ones are reported too.
_BYTES_PER_COLLECTIVE = 8 * 2**10


@dataclass(slots=True)
class _OwnedPart:
    """A part that this xPU reduces for the others."""

    # By the member's place in the group.
    operands: dict[int, Payload] = field(default_factory=dict)
    result: Payload | None = None
    # The peer and the ticket of each request that waits for the result.
    askers: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class RetainedInput:
    """One member's input to one collective."""

    key: int
    members: Sequence[int]
    # The network whose engines it is tried in.
    network: Attachment
    size: int
    part_of_input: Callable[[int], Payload]
    # Takes one part from every member, in the group's order.
    reduce: Callable[[list[Payload]], Payload]
    # Whether this member has given the engines up for this collective.
    moved: bool = False
    # Whether it was tried in the engines, and what stops that try while it lasts.
    offloaded: bool = False
    interrupt: Callable[[], object] | None = None
    owned_parts: dict[int, _OwnedPart] = field(default_factory=dict)

    def move_to_hosts(self) -> None:
        if self.interrupt and not self.moved:
            self.interrupt()
        self.moved = True


class HostFallback:
    def __init__(self, context: Context, transfers: Transfers, waits: Waits, progress: Progress) -> None:
        # By the collective's key.
        self.retained: dict[int, RetainedInput] = {}
        self._context = context
        self._transfers = transfers
        self._waits = waits
        self._progress = progress
        self._tickets = itertools.count()
        # By ticket: what to do with the reply.
        self._on_reply: dict[int, Callable[[Payload], None]] = {}
        # By key: the requests, each with its peer, about collectives that the program has not called yet.
        self._early_requests: dict[int, list[tuple[int, FallbackRequest]]] = {}
        self._released = RecentKeys()
        self._unreported: list[RetainedInput] = []
        self._unreported_bytes = 0
        # On a group's first member: how many have finished each collective.
        self._finishers: Counter[int] = Counter()
        transfers.accept_note(FallbackRequest, self._on_request)
        transfers.accept_note(Finished, self._on_finished)
        transfers.accept_note(Release, self._on_release)
        transfers.accept(FallbackReply, self._open_reply)

    def keep(self, retained: RetainedInput) -> None:
        """Called as the collective starts."""
        self.retained[retained.key] = retained
        for peer, request in self._early_requests.pop(retained.key, ()):
            self._on_request(peer, request)

    def finish(self, retained: RetainedInput) -> None:
        """Called when this member has its result. The others may still need its input."""
        self._unreported.append(retained)
        self._unreported_bytes += retained.size + _BYTES_PER_COLLECTIVE
        if self._unreported_bytes >= _REPORT_BYTES:
            self._report_finished()

    def drop(self, key: int) -> None:
        self.retained.pop(key, None)
        self._finishers.pop(key, None)
        self._released.add(key)

    def on_new_generation(self, network: Attachment) -> None:
        for retained in self.retained.values():
            if retained.network is network:
                retained.move_to_hosts()

    def in_engines(self, network: Attachment) -> list[RetainedInput]:
        return [each for each in self.retained.values() if each.interrupt and each.network is network]

    def on_trees_moving(self, network: Attachment, begun: Collection[int]) -> None:
        """An xPU that hung hears late, and may have begun a collective on trees that the others have left."""
        for retained in self.retained.values():
            if retained.network is network and retained.key not in begun:
                retained.move_to_hosts()

    def on_deaths(self, dead: Collection[int]) -> None:
        """A collective with a dead member fails, and would never be released."""
        for key, retained in list(self.retained.items()):
            if any(xpu in retained.members for xpu in dead):
                self.drop(key)

    async def fetch(
        self, retained: RetainedInput, wanted: list[tuple[int, int]], *, reduced: bool
    ) -> list[Payload]:
        """For each (member, part), that part of the member's input, or of the reduction."""
        futures = [self._waits.new_future() for _ in wanted]
        for (member, part), future in zip(wanted, futures, strict=True):
            self._request(member, retained.key, part, reduced=reduced, on_reply=partial(resolve, future))
        return [await self._waits.on(future, "a collective", retained.members) for future in futures]

    def _request(
        self, member: int, key: int, part: int, *, reduced: bool, on_reply: Callable[[Payload], None]
    ) -> None:
        ticket = next(self._tickets)
        self._on_reply[ticket] = on_reply
        self._transfers.send(member, FallbackRequest(key=key, ticket=ticket, part=part, reduced=reduced))

    def _open_reply(self, peer: int, reply: FallbackReply, arriving: Arriving) -> Landing:
        data = arriving.new_memory()

        def landed() -> None:
            self._progress.was_sent_here(data, peer)
            self._on_reply.pop(reply.ticket)(data)

        return Landing(data, landed)

    def _on_request(self, peer: int, request: FallbackRequest) -> None:
        retained = self.retained.get(request.key)
        if retained is None:
            if request.key not in self._released:
                self._early_requests.setdefault(request.key, []).append((peer, request))
            return
        retained.move_to_hosts()
        if request.reduced:
            self._serve_reduction(peer, request, retained)
        else:
            self._serve_input(peer, request, retained)

    def _serve_input(self, peer: int, request: FallbackRequest, retained: RetainedInput) -> None:
        data = retained.part_of_input(request.part)
        context = self._context
        if retained.offloaded and peer != context.address:
            # These bytes have been sent once already, to an engine.
            context.counters.retransmitted += -(-len(data) // retained.network.transport.mtu)
        self._transfers.send(peer, FallbackReply(request.ticket), data)

    def _serve_reduction(self, peer: int, request: FallbackRequest, retained: RetainedInput) -> None:
        part = retained.owned_parts.get(request.part)
        if part is None:
            part = _OwnedPart()
            retained.owned_parts[request.part] = part
            for place, member in enumerate(retained.members):
                on_operand = partial(self._on_operand, retained, part, place)
                self._request(member, retained.key, request.part, reduced=False, on_reply=on_operand)
        part.askers.append((peer, request.ticket))
        self._answer_askers(part)

    def _on_operand(self, retained: RetainedInput, part: _OwnedPart, place: int, operand: Payload) -> None:
        part.operands[place] = operand
        if len(part.operands) == len(retained.members):
            part.result = retained.reduce([part.operands.pop(each) for each in range(len(retained.members))])
            self._answer_askers(part)

    def _answer_askers(self, part: _OwnedPart) -> None:
        if part.result is None:
            return
        for peer, ticket in part.askers:
            self._transfers.send(peer, FallbackReply(ticket), part.result)
        part.askers.clear()

    def _report_finished(self) -> None:
        by_first_member: dict[int, list[int]] = {}
        for retained in self._unreported:
            by_first_member.setdefault(retained.members[0], []).append(retained.key)
        for member, keys in by_first_member.items():
            self._transfers.send(member, Finished(keys))
        self._unreported = []
        self._unreported_bytes = 0

    def _on_finished(self, _peer: int, finished: Finished) -> None:
        releases: dict[int, list[int]] = {}
        for key in finished.keys:
            if key not in self.retained:
                continue
            members = self.retained[key].members
            self._finishers[key] += 1
            if self._finishers[key] == len(members):
                for member in members:
                    releases.setdefault(member, []).append(key)
        for member, keys in releases.items():
            self._transfers.send(member, Release(keys))

    def _on_release(self, _peer: int, release: Release) -> None:
        for key in release.keys:
            self.drop(key)
