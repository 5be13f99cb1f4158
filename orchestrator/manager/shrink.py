"""The manager's part in `shrink`, by which the survivors of a failure go on as a new group.

Survivors cannot settle the new group among themselves. They learn of a death at different times, and some may
be unable to reach each other, so each could come to another answer. As with `MPI_Comm_shrink` and
`ncclCommShrink`, all must get the same one. So each sends a `WantsShrink` to the manager over the management
network, which no broken link affects, and the manager decides alone and sends them all one `Regrouped`.

The manager decides once every member has asked, has ended, or is known to be dead. A death counts only after
the manager has heard of it, so a shrink takes the detection delay like any other recovery.

Members that are alive but cannot all reach each other would only fail again. So the manager leaves out the
one with the most broken pairs, again and again until none is left, and kills those that it has left out. That
fences them: after a partition only one side goes on. Only a lasting outage breaks a pair, or a connection
that has given up. One that the transport can still ride out does not.

With `replace=True` each lost rank is given to a spare, so the group keeps its size and its ranks their
numbers. PyTorch scripts use the same exchange to restart together. Each asks when its script ends, and the
first to report a failure has the others recalled, as torchrun does. If the spares are too few, an elastic
job gives up the nodes that have lost ranks.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable

from fabriclab.core.errors import CollectiveMismatch, FabricError, PeerUnreachable, name_ranks
from fabriclab.core.failure import Failure
from fabriclab.core.wording import count
from fabriclab.model.management import MANAGEMENT_LATENCY, Recall, Regrouped, WantsShrink
from fabriclab.model.reach import Reach
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.control.ranks import RankTable
from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.manager.managers import Managers
from fabriclab.orchestrator.manager.spares import SpareChoice


class ShrinkArbiter:
    """Members are known here by their xPUs."""

    def __init__(
        self,
        managers: Managers,
        *,
        wiring: Wiring,
        rank_table: RankTable,
        control_queue: ControlQueue,
        manager: ManagerLife,
        devices: Devices,
        lasting_reach: Callable[[], Reach],
    ) -> None:
        """`lasting_reach` says which xPUs have a path, if only outages that have lasted long are counted."""
        # How many answers have been decided on, but not yet sent.
        self.answers_due = 0
        # Those of them that are sent even while the manager is dead.
        self.clean_ends_due = 0
        self._managers = managers
        self._manager = manager
        self._wiring = wiring
        self._rank_table = rank_table
        self._control_queue = control_queue
        self._devices = devices
        self._lasting_reach = lasting_reach
        # The requests so far for each open shrink, by the xPU that asked. The key is its lineage and number.
        self._requests: dict[tuple[int, int], dict[int, WantsShrink]] = {}
        # The pairs of xPUs between which a connection has given up.
        self._given_up: set[frozenset[int]] = set()

    def note_give_up(self, address: int, peer: int) -> None:
        self._given_up.add(frozenset((address, peer)))

    def note_ask(self, request: WantsShrink) -> None:
        requests = self._requests.setdefault((request.lineage, request.number), {})
        is_first_failed_script = request.trouble and not any(each.trouble for each in requests.values())
        if is_first_failed_script:
            for xpu in request.members:
                self._devices.order(xpu, Recall(), delay=MANAGEMENT_LATENCY)
        requests[request.address] = request
        if _is_from_a_script(request):
            self._rank_table.between_attempts.add(request.address)

    @property
    def is_waited_for(self) -> bool:
        return bool(self._requests or self.answers_due)

    def review(self) -> None:
        """Decides each shrink that waits for nobody any more. Call it when a rank asks, ends or dies."""
        for key, requests in list(self._requests.items()):
            members = next(iter(requests.values())).members
            if any(map(self._is_death_unheard, members)):
                continue
            if self._manager.is_dead and not self._is_clean_end(list(requests.values())):
                continue
            alive = [xpu for xpu in members if xpu not in self._rank_table.ended]
            blamed = {xpu for request in requests.values() for xpu in request.blames}
            cut_off = self._choose_cut_off(alive, blamed)
            staying = [xpu for xpu in alive if xpu not in cut_off]
            if any(xpu not in requests for xpu in staying):
                continue
            del self._requests[key]
            if staying:
                self._queue_answer([requests[xpu] for xpu in staying], cut_off)

    def _is_clean_end(self, requests: list[WantsShrink]) -> bool:
        """Scripts that have all ended well leave the manager nothing to decide."""
        has_losses = not self._rank_table.killed.isdisjoint(requests[0].members)
        return not has_losses and all(request.trouble == "" for request in requests)

    def _is_death_unheard(self, xpu: int) -> bool:
        return xpu in self._rank_table.killed and not self._managers.know_death_of(xpu)

    def _choose_cut_off(self, alive: list[int], blamed: set[int]) -> list[int]:
        """Whom to leave out, so that the rest can all reach each other."""
        broken_pairs = {pair for pair in self._given_up if pair.issubset(alive)}
        # The paths are examined only if some member has had trouble with another that is alive.
        if broken_pairs or not blamed.isdisjoint(alive):
            reach = self._lasting_reach()
            pairs = itertools.combinations(alive, 2)
            barred = self._rank_table.job_set.xpus_of_others(alive[0])
            broken_pairs |= {frozenset(pair) for pair in pairs if not reach.joins(*pair, barred)}
        cut_off = []
        while broken_pairs:
            counts = Counter(xpu for pair in broken_pairs for xpu in pair)
            _, worst = max((pairs_broken, xpu) for xpu, pairs_broken in counts.items())
            cut_off.append(worst)
            broken_pairs = {pair for pair in broken_pairs if worst not in pair}
        return cut_off

    def _queue_answer(self, requests: list[WantsShrink], cut_off: list[int]) -> None:
        due = self._control_queue.now + max(self._managers.converge, MANAGEMENT_LATENCY)
        is_clean_end = self._is_clean_end(requests)

        def answer() -> None:
            self.answers_due -= 1
            self.clean_ends_due -= is_clean_end
            self._answer(requests, cut_off)

        self.answers_due += 1
        self.clean_ends_due += is_clean_end
        (self._control_queue if is_clean_end else self._manager).at(due, Phase.PLANNING, answer)

    def _answer(self, requests: list[WantsShrink], cut_off: list[int]) -> None:
        """`requests` are those of the members that stay."""
        rank_table = self._rank_table
        first = requests[0]
        staying = {request.address for request in requests}
        if cut_off:
            self._devices.kill(cut_off, lambda xpu: f"xpu{xpu} was cut off, so shrink stopped it")
        lost = [xpu for xpu in first.members if xpu in rank_table.killed and xpu not in staying]
        if self._has_ended_well_without(requests, lost):
            lost = []
        given_up = self._choose_nodes_to_give_up(first, lost)
        failure: Failure | None = None
        restarts = False
        try:
            spare_for = self._choose_spares(requests, [xpu for xpu in lost if xpu not in given_up])
        except FabricError as error:
            members = first.members
            failure = Failure.of(error)
        else:
            kept = [xpu for xpu in first.members if xpu in staying or xpu in spare_for]
            members = tuple(spare_for.get(xpu, xpu) for xpu in kept if xpu not in given_up)
            staying.update(spare_for.values())
            self._record_new_group(spare_for, lost, given_up, size=len(members))
            restarts = self._decide_restart(requests, lost)
        rank_table.between_attempts -= staying
        answer = Regrouped(
            lineage=first.lineage,
            number=first.number,
            members=members,
            spares={xpu: rank for xpu, rank in rank_table.rank_of.items() if xpu != rank},
            steps=max(request.steps for request in requests),
            failure=failure,
            restarts=restarts,
        )
        for xpu in sorted(staying):
            self._devices.order(xpu, answer)

    def _has_ended_well_without(self, requests: list[WantsShrink], lost: list[int]) -> bool:
        """Scripts that went on by themselves without the lost ranks, and all succeeded, need no restart."""
        have_all_succeeded = all(request.trouble == "" for request in requests)
        return have_all_succeeded and self._rank_table.excused.issuperset(lost)

    def _choose_nodes_to_give_up(self, request: WantsShrink, lost: list[int]) -> list[int]:
        """The xPUs of as few nodes as leave a spare for each other lost rank; none if too few would stay."""
        if request.elasticity is None:
            return []
        size = request.elasticity.ranks_per_node
        nodes = [request.members[start : start + size] for start in range(0, len(request.members), size)]
        nodes.sort(key=lambda node: len(set(node).intersection(lost)))
        spares = len(self._spares_in_reach_of(request.address))
        given_up: list[int] = []
        while len(set(lost).difference(given_up)) > spares:
            given_up += nodes.pop()
        return given_up if len(nodes) >= request.elasticity.least_nodes else []

    def _choose_spares(self, requests: list[WantsShrink], lost: list[int]) -> dict[int, int]:
        """The spare for each lost xPU, if spares were asked for. An error from here goes to all members."""
        rank_table = self._rank_table
        first = requests[0]
        replacing = rank_table.ranks(request.address for request in requests if request.replace)
        if not replacing:
            return {}
        if len(replacing) < len(requests):
            raise CollectiveMismatch(f"only {name_ranks(replacing)} called shrink with replace=True")
        lost_ranks = rank_table.ranks(lost)
        ended = [xpu for xpu in first.members if xpu in rank_table.ended and xpu not in lost]
        if lost and ended:
            # The ranks after an ended one would get other numbers, and a spare could not tell whose work to
            # do.
            problem = f"{name_ranks(rank_table.ranks(ended))} has ended, so the group cannot be made whole"
            raise PeerUnreachable(f"{problem}; shrink without replace", lost_ranks)
        spares = self._spares_in_reach_of(first.address)
        if len(spares) < len(lost):
            problem = f"{name_ranks(lost_ranks)} cannot be replaced, with {len(spares)} spares in reach"
            remedy = "hold more with --spares"
            if self._wiring.has_two_networks:
                remedy += " or --spare-servers"
            if not _is_from_a_script(first):
                remedy += ", or shrink without replace"
            elif first.elasticity:
                remedy += ", or lower the MIN of --nnodes"
            raise PeerUnreachable(f"{problem}; {remedy}", lost_ranks)
        choice = SpareChoice(self._wiring, spares, self._managers.has_bad_cable)
        return choice.replace(lost, staying=[request.address for request in requests])

    def _spares_in_reach_of(self, member: int) -> list[int]:
        """The spares of this member's job that have a path to it."""
        rank_table = self._rank_table
        reach = self._lasting_reach()
        own = rank_table.in_job(rank_table.job_of[member], rank_table.spares)
        barred = rank_table.job_set.xpus_of_others(member)
        return [spare for spare in own if reach.joins(spare, member, barred)]

    def _record_new_group(
        self, spare_for: dict[int, int], lost: list[int], given_up: list[int], size: int
    ) -> None:
        rank_table = self._rank_table
        rank_table.excused.update(lost)
        for xpu, spare in spare_for.items():
            rank = rank_table.rank_of[xpu]
            rank_table.spares.remove(spare)
            rank_table.rank_of[spare] = rank
            self._control_queue.note(EventKind.REPLACED, f"xpu{spare} takes over rank {rank}")
        if left_out := {*lost, *given_up}.difference(spare_for):
            what = f"to {count(size, 'rank')}, without {name_ranks(rank_table.ranks(left_out))}"
            self._control_queue.note(EventKind.SHRUNK, what)

    def _decide_restart(self, requests: list[WantsShrink], lost: list[int]) -> bool:
        """Scripts start again if a rank was lost or one of them failed. Otherwise all have ended well."""
        troubles = [request.trouble for request in requests if request.trouble]
        if not _is_from_a_script(requests[0]) or not (lost or troubles):
            return False
        why = f"the loss of {name_ranks(self._rank_table.ranks(lost))}" if lost else troubles[0]
        self._control_queue.note(EventKind.RESTARTED, f"every rank's script, after {why}")
        return True


def _is_from_a_script(request: WantsShrink) -> bool:
    return request.trouble is not None
