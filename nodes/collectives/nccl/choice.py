"""The names of the library's algorithms, such as `nccl-ring-ll128`, and its choice among them.

A name that leaves the protocol out, such as `nccl-ring`, or the algorithm too, leaves that to the library.
"""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.model.nccl import NcclAlgorithm, NcclSettings, Protocol
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCE,
    REDUCE_SCATTER,
)
from fabriclab.nodes.collectives.nccl.layout import Spread
from fabriclab.nodes.collectives.nccl.tuning import Estimates

_PREFIX = "nccl"
# Two GPUs have one cable's worth to each other, and gain nothing from a switch that adds.
_LEAST_NVLS_HEADS = 3
_COLLECTIVES_OF = {
    NcclAlgorithm.RING: (ALLREDUCE, ALLGATHER, REDUCE_SCATTER, BROADCAST, REDUCE),
    NcclAlgorithm.TREE: (ALLREDUCE,),
    NcclAlgorithm.NVLS: (ALLREDUCE, ALLGATHER, REDUCE_SCATTER),
    NcclAlgorithm.NVLS_TREE: (ALLREDUCE,),
    NcclAlgorithm.PXN: (ALLTOALL,),
}


class Choice(NamedTuple):
    algorithm: NcclAlgorithm
    # Only rings and trees have several. PXN chooses again for each message.
    protocol: Protocol = Protocol.SIMPLE

    @property
    def has_several_protocols(self) -> bool:
        return self.algorithm in (NcclAlgorithm.RING, NcclAlgorithm.TREE)

    @property
    def name(self) -> str:
        name = f"{_PREFIX}-{self.algorithm}"
        return f"{name}-{self.protocol}" if self.has_several_protocols else name


CHOICES = {
    choice.name: choice
    for choice in (Choice(algorithm, protocol) for algorithm in NcclAlgorithm for protocol in Protocol)
    if choice.has_several_protocols or choice.protocol is Protocol.SIMPLE
}
# By every name that a user may give, the choices that it leaves open.
_MEANINGS = {
    **{name: [choice] for name, choice in CHOICES.items()},
    **{
        f"{_PREFIX}-{algorithm}": [choice for choice in CHOICES.values() if choice.algorithm is algorithm]
        for algorithm in NcclAlgorithm
    },
}


def is_of_nccl(algo: str) -> bool:
    """Whether the name is meant as one of the library's, though it may be misspelt."""
    return algo.startswith(_PREFIX)


def names_for(collective: Collective) -> list[str]:
    """All that a user may give for this collective, on some group."""
    return [
        name for name, choices in _MEANINGS.items() if collective in _COLLECTIVES_OF[choices[0].algorithm]
    ]


class NcclChooser:
    """Chooses for the calls of one group."""

    def __init__(self, nccl: NcclSettings, spread: Spread) -> None:
        self._nccl = nccl
        self._spread = spread
        self._estimates = Estimates(nccl, spread)

    def choose(self, collective: Collective, size: int, wanted: str | None = None) -> str | None:
        """None for a call that the library has no algorithm for."""
        choices = self.allowed_by(collective, wanted) if wanted else self.possible(collective)
        # What the topology forces gives way where it would leave nothing, as the library's variables do.
        choices = [each for each in choices if each.protocol is self._nccl.protocol] or choices
        choices = [each for each in choices if each.algorithm is self._nccl.algorithm] or choices
        if len(choices) <= 1 or self._spread.ranks == 1:
            return choices[0].name if choices else None
        return min(choices, key=lambda each: self._estimates.time_of(collective, size, *each)).name

    def possible(self, collective: Collective) -> list[Choice]:
        return [
            choice
            for choice in CHOICES.values()
            if collective in _COLLECTIVES_OF[choice.algorithm] and not self._lacks_for(choice.algorithm)
        ]

    def allowed_by(self, collective: Collective, wanted: str) -> list[Choice]:
        """What a user's name leaves open. One that leaves nothing is refused."""
        offered = sorted({f"{_PREFIX}-{choice.algorithm}" for choice in self.possible(collective)})
        remedy = f"choose from {', '.join(offered)}" if offered else "leave the choice out"
        if wanted not in _MEANINGS:
            raise ConfigError(f"'{wanted}' is none of the library's algorithms; {suggest(wanted, _MEANINGS)}")
        if wanted not in names_for(collective):
            raise ConfigError(f"'{wanted}' has no {collective.name}; {remedy}")
        choices = _MEANINGS[wanted]
        if lacking := self._lacks_for(choices[0].algorithm):
            raise ConfigError(f"'{wanted}' needs {lacking}; {remedy}")
        return choices

    def _lacks_for(self, algorithm: NcclAlgorithm) -> str | None:
        if not algorithm.uses_engines:
            return None
        if not self._nccl.has_nvls:
            return "engines in every node (reduce_slots above 0), and an nccl.gpu of h100 or later"
        if self._spread.rails < _LEAST_NVLS_HEADS:
            return f"{_LEAST_NVLS_HEADS} ranks or more in every node"
        if algorithm is NcclAlgorithm.NVLS:
            return "all ranks in one node" if self._spread.nodes > 1 else None
        return "ranks in several nodes" if self._spread.nodes == 1 else None
