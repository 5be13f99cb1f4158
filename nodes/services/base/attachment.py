"""An xPU's place on one network: its host link to that NIC, and what that network's manager has told it."""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.model.device import Context
from fabriclab.model.management import Notice
from fabriclab.model.settings import EngineMap, NetworkPlan
from fabriclab.nodes.hostlink_ends import LinkToNic


class Attachment:
    def __init__(self, context: Context, plan: NetworkPlan, link: LinkToNic) -> None:
        self.id = plan.id
        self.plan = plan
        self.transport = plan.transport
        self.link = link
        # By xPU, the addresses by which this network's engines know them.
        self.nics = context.fabric.nics_in(plan.id)
        self.own_nic = self.nics[context.address]
        # These are as the manager last told them.
        self.generation = context.first_generation
        self.engines = context.fabric.engines
        # It goes up whenever the engines start afresh or the trees move, which voids the groups' addresses.
        self.trees_version = context.first_generation
        # By key: the engines of the collectives that some member had begun when the trees last moved.
        self._engines_kept: dict[int, EngineMap] = {}
        self.connectivity = plan.connectivity
        self.bad_links: Sequence[str] = ()

    def nics_of(self, xpus: Sequence[int]) -> Sequence[int]:
        # On the scale-out network the two are the same, and a large group is not copied for each call.
        return [self.nics[xpu] for xpu in xpus] if self.nics.start else xpus

    def learn(self, notice: Notice) -> None:
        self.connectivity = notice.connectivity
        self.bad_links = notice.bad_links
        if notice.generation is not None:
            self.generation = notice.generation
            self._engines_kept = {}
        elif notice.is_planned and notice.engines != self.engines:
            self._engines_kept = {key: self.engines_for(key) for key in notice.begun}
        else:
            return
        self.engines = notice.engines
        self.trees_version += 1

    def engines_for(self, collective: int) -> EngineMap:
        """All members must use the same trees for one collective, however far apart they call it."""
        return self._engines_kept.get(collective, self.engines)
