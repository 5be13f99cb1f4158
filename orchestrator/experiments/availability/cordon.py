"""Takes servers out of a job that are not dead but slow it, as operators do after a NIC or a cable fails."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from fabriclab.orchestrator.experiments.availability.parts import Part, PartKind
from fabriclab.orchestrator.experiments.availability.states import StateTimer

# A part that lengthens the step by less than this share is not worth a spare.
_SLIGHT = 0.01


class Cordon:
    """A *host* is a server, or an xPU on a fabric that has no servers."""

    def __init__(self, timer: StateTimer) -> None:
        wiring = timer.topology.wiring
        self._timer = timer
        self._host_of = wiring.server_of or list(range(wiring.xpus))
        self._kind = PartKind.SERVER if wiring.server_of else PartKind.XPU
        self._of_the_job = self._hosts_of(timer.home)
        reserve = set(timer.spares)
        members = wiring.xpus_by_server or [[xpu] for xpu in range(wiring.xpus)]
        # Single spares are no use here, since splitting a tensor group costs more than a broken part does.
        self._spare = {host for host, xpus in enumerate(members) if reserve.issuperset(xpus)}
        self._hosts_at = functools.cache(self._find_hosts_at)
        self._step_without = functools.cache(self._find_step_without)

    def hosts_to_leave(self, broken: frozenset[Part]) -> frozenset[Part]:
        """Those that the job should treat as dead, the slowest first, as far as sound spare hosts go.

        The hosts that really are dead get their spares first, so a cordon never makes the job wait.
        """
        dead = self._hosts_of(self._timer.unusable(broken))
        parts = sorted(part for part in broken if part.kind not in (PartKind.XPU, PartKind.SERVER))
        sound = self._spare.difference(dead, *map(self._hosts_at, parts))
        room = len(sound) - len(dead & self._of_the_job)
        # Leaving only some of the hosts under a dead ToR would gain nothing, so a part's hosts go together.
        hosts_by_part = {part: (self._hosts_at(part) & self._of_the_job) - dead for part in parts}
        avoidable = [part for part, hosts in hosts_by_part.items() if 0 < len(hosts) <= room]
        leaving: set[int] = set()
        for part in sorted(avoidable, key=self._step_without, reverse=True):
            is_slow = self._step_without(part) > (1 + _SLIGHT) * self._timer.healthy_step
            if is_slow and len(leaving | hosts_by_part[part]) <= room:
                leaving |= hosts_by_part[part]
        return frozenset(Part(self._kind, host, name="") for host in leaving)

    def _hosts_of(self, xpus: Iterable[int]) -> set[int]:
        return {self._host_of[xpu] for xpu in xpus}

    def _find_hosts_at(self, part: Part) -> set[int]:
        return self._hosts_of(self._timer.with_bad_cables([part]))

    def _find_step_without(self, part: Part) -> int:
        return self._timer.state([part], self._timer.home).step or 0
