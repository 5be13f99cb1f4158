"""The manager's part in `shrink`: once every survivor has asked, it tells them all the same new group."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial

from fabriclab.core.errors import CollectiveMismatch, FabricError, PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.model.management import MANAGEMENT_LATENCY, Recall, Regrouped, WantsShrink
from fabriclab.model.reach import Reach
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.control.scheduler import PLANNING, ControlQueue
from fabriclab.orchestrator.manager.manager import Manager


class ShrinkArbiter:
    def __init__(
        self,
        manager: Manager,
        rank_table: RankTable,
        control_queue: ControlQueue,
        devices: Devices,
        reach: Callable[[], Reach],
    ) -> None:
        self.answers_due = 0
        self._manager = manager
        self._rank_table = rank_table
        self._control_queue = control_queue
        self._devices = devices
        self._reach = reach
        self._asks: dict[tuple[int, int], dict[int, WantsShrink]] = {}
        self._given_up: set[frozenset[int]] = set()

    def note_give_up(self, address: int, peer: int) -> None:
        self._given_up.add(frozenset((address, peer)))

    def note_ask(self, ask: WantsShrink) -> None:
        asks = self._asks.setdefault((ask.lineage, ask.number), {})
        if ask.trouble and not any(each.trouble for each in asks.values()):
            for xpu in ask.members:
                self._devices.order(xpu, Recall(), MANAGEMENT_LATENCY)
        asks[ask.address] = ask
        if ask.trouble is not None:
            self._rank_table.between_attempts.add(ask.address)

    def review(self) -> None:
        """Called whenever someone has asked, ended or died."""
        for key, asks in list(self._asks.items()):
            members = next(iter(asks.values())).members
            dead = self._manager.link_view.dead
            rank_table = self._rank_table
            # A death counts only once the manager has heard of it.
            unheard = any(xpu in rank_table.killed and xpu not in dead for xpu in members)
            alive = [xpu for xpu in members if xpu not in rank_table.ended]
            cut_off = self._cut_off(alive, {xpu for ask in asks.values() for xpu in ask.blames})
            staying = [xpu for xpu in alive if xpu not in cut_off]
            if unheard or any(xpu not in asks for xpu in staying):
                continue
            del self._asks[key]
            if staying:
                self.answers_due += 1
                due = self._control_queue.now + max(self._manager.settings.converge, MANAGEMENT_LATENCY)
                self._control_queue.at(
                    due, PLANNING, partial(self._answer, [asks[xpu] for xpu in staying], cut_off)
                )

    def _cut_off(self, alive: list[int], blamed: set[int]) -> list[int]:
        """Whom to leave out so that the rest can all talk: each time the one with the most broken pairs."""
        broken = {pair for pair in self._given_up if pair.issubset(alive)}
        if broken or not blamed.isdisjoint(alive):
            reach = self._reach()
            broken |= {frozenset(pair) for pair in itertools.combinations(alive, 2) if not reach.joins(*pair)}
        left_out = []
        while broken:
            counts = Counter(xpu for pair in broken for xpu in pair)
            left_out.append(max(counts, key=lambda xpu: (counts[xpu], xpu)))
            broken = {pair for pair in broken if left_out[-1] not in pair}
        return left_out

    def _answer(self, asks: list[WantsShrink], cut_off: list[int]) -> None:
        self.answers_due -= 1
        rank_table = self._rank_table
        first = asks[0]
        staying = {ask.address for ask in asks}
        if cut_off:
            self._devices.kill(cut_off, lambda xpu: f"xpu{xpu} was cut off, so shrink stopped it")
        lost = [xpu for xpu in first.members if xpu in rank_table.killed and xpu not in staying]
        failure: Failure | None
        try:
            stand_ins = self._stand_ins(asks, lost)
        except FabricError as error:
            members = first.members
            failure = Failure.of(error)
        else:
            kept = (xpu for xpu in first.members if xpu in staying or xpu in stand_ins)
            members = tuple(stand_ins.get(xpu, xpu) for xpu in kept)
            failure = None
            staying.update(stand_ins.values())
            self._take_in(stand_ins, lost, len(members))
        spares = {xpu: rank for xpu, rank in rank_table.rank_of.items() if xpu != rank}
        troubles = [ask.trouble for ask in asks if ask.trouble]
        restarts = first.trouble is not None and not failure and bool(lost or troubles)
        if restarts:
            why = f"the loss of {name_ranks(rank_table.ranks(lost))}" if lost else troubles[0]
            self._control_queue.note("restarted", f"every rank's script, after {why}")
        rank_table.between_attempts -= staying
        answer = Regrouped(
            first.lineage, first.number, members, spares, max(ask.steps for ask in asks), failure, restarts
        )
        for xpu in sorted(staying):
            self._devices.order(xpu, answer)

    def _stand_ins(self, asks: list[WantsShrink], lost: list[int]) -> dict[int, int]:
        """The spare for each lost xPU."""
        replacing = self._rank_table.ranks(ask.address for ask in asks if ask.replace)
        if not replacing:
            return {}
        if len(replacing) < len(asks):
            raise CollectiveMismatch(f"only {name_ranks(replacing)} called shrink with replace=True")
        ended = [xpu for xpu in asks[0].members if xpu in self._rank_table.ended and xpu not in lost]
        if lost and ended:
            # The ranks after it would get other numbers, and a spare could not tell whose work to do.
            problem = (
                f"{name_ranks(self._rank_table.ranks(ended))} has ended, so the group cannot be made whole"
            )
            raise PeerUnreachable(f"{problem}; shrink without replace", self._rank_table.ranks(lost))
        reach = self._reach()
        own = self._rank_table.in_job(self._rank_table.job_of[asks[0].address], self._rank_table.spares)
        spares = [xpu for xpu in own if reach.joins(xpu, asks[0].address)]
        spares.sort(key=lambda xpu: self._manager.link_view.is_troubled(xpu))
        if len(spares) < len(lost):
            ranks = self._rank_table.ranks(lost)
            problem = f"{name_ranks(ranks)} cannot be replaced, with {len(spares)} spares in reach"
            mend = "hold more with --spares" + ", or shrink without replace" * (asks[0].trouble is None)
            raise PeerUnreachable(f"{problem}; {mend}", ranks)
        return dict(zip(lost, spares, strict=False))

    def _take_in(self, stand_ins: dict[int, int], lost: list[int], size: int) -> None:
        rank_table = self._rank_table
        rank_table.excused.update(lost)
        for xpu, spare in stand_ins.items():
            rank_table.spares.remove(spare)
            rank_table.rank_of[spare] = rank_table.rank_of[xpu]
            self._control_queue.note("replaced", f"xpu{spare} takes over rank {rank_table.rank_of[xpu]}")
        if lost and not stand_ins:
            self._control_queue.note(
                "shrunk", f"to {size} ranks, without {name_ranks(rank_table.ranks(lost))}"
            )
