"""All the ranks of a job as one. Its calls are those of `Xpu`, but take sizes where those take arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fabriclab.core.errors import ConfigError
from fabriclab.model.addresses import NetworkId
from fabriclab.nodes.all_ranks.phase_runner import PhaseRunner
from fabriclab.nodes.all_ranks.traffic import Traffic
from fabriclab.nodes.collectives.automatic import chooser_for
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.phases import PHASES
from fabriclab.numerics.dtypes import Array


class _Known(NamedTuple):
    """What a call came to on an idle fabric, which it will again for as long as the fabric stays the same."""

    version: int
    duration: int
    carried: Array


class AllRanks:
    def __init__(
        self,
        traffic: Traffic,
        members: Sequence[int],
        *,
        on_step: Callable[[int], None],
        undisturbed_until: Callable[[], int],
    ) -> None:
        """`undisturbed_until` gives a time before which no fault or other job can touch this one."""
        self.traffic = traffic
        self.size = len(members)
        self.seed = traffic.fabric.seed
        # When each step started and ended.
        self.steps: list[tuple[int, int] | None] = []
        # The collectives that were called, each with the algorithm that ran it.
        self.algorithms: set[tuple[str, str]] = set()
        self._members = members
        self._xpus = np.array(members)
        self._fabric = traffic.fabric
        self._on_step = on_step
        self._undisturbed_until = undisturbed_until
        self._step_start = 0
        self._known: dict[Hashable, _Known] = {}

    @property
    def now(self) -> int:
        return self.traffic.now

    def start_step(self, at: int | None = None) -> None:
        self._step_start = self.now if at is None else at

    def step(self) -> None:
        self.steps.append((self._step_start, self.now))
        self.start_step()
        self._on_step(len(self.steps))

    async def collective(
        self, kind: Collective, size: int, algo: str | None, *, root: int = 0, is_alone: bool = False
    ) -> None:
        """`is_alone` promises that the job does nothing else meanwhile, so a repeat need not be solved."""
        if algo is None:
            algo = chooser_for(self._fabric, self._members).choose(kind, 0 if kind.is_uneven else size)
        self.algorithms.add((kind.name, algo))
        fluid = self.traffic.fluid
        key = (kind.name, size, algo, root)
        start = self.now
        version = fluid.network.version
        known = self._known.get(key) if is_alone else None
        if known and known.version == version and start + known.duration < self._undisturbed_until():
            await self.traffic.until(start + known.duration)
            fluid.carried += known.carried
            return
        is_undisturbed = is_alone and start < self._undisturbed_until()
        carried_before = fluid.carried.copy() if is_undisturbed else None
        await self._run(kind, size, algo, root)
        if carried_before is not None and fluid.network.version == version:
            self._known[key] = _Known(version, self.now - start, fluid.carried - carried_before)

    async def _run(self, kind: Collective, size: int, algo: str, root: int) -> None:
        fabric = self._fabric
        describe = PHASES.get(kind.name, {}).get(algo)
        if describe is None:
            raise ConfigError(f"flows have no {algo} {kind.name}")
        is_inside = fabric.network_among(self._members) is NetworkId.SCALE_UP
        used = fabric.networks[NetworkId.SCALE_UP :] if is_inside else fabric.networks
        await self.traffic.until(self.now + max(network.software.call for network in used))
        xpus = np.roll(self._xpus, -root)
        await PhaseRunner(self.traffic).run(describe(xpus, np.array(fabric.domain_of)[xpus], size))

    async def puts(self, senders: Array, receivers: Array, sizes: Array, starts: Array) -> Array:
        """Between ranks. Gives the time at which each put has returned, which is when its reply is back."""
        sources = self._xpus[senders]
        targets = self._xpus[receivers]
        sent = await self.traffic.messages(sources, targets, sizes, starts.astype(np.float64))
        replies = self.traffic.route(targets, sources).latencies
        ends: Array = np.ceil(sent.arrivals + replies).astype(np.int64)
        await self.traffic.until(ends.max())
        return ends
