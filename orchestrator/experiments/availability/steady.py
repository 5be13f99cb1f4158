"""Runs a job at `flow` on a fabric whose managers have long since routed round its failures.

It gives the time that `fabriclab run` does with those failures as standing faults. But it keeps one plan and
one network for all states, and keeps the paths that the failures cannot have changed.
"""

from __future__ import annotations

from fabriclab.core.errors import PeerUnreachable
from fabriclab.core.units import NEVER
from fabriclab.flow.fluid import Fluid
from fabriclab.model.channels import channels_of
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.management import Notice, RankEnded
from fabriclab.model.route_costs import DOWN_COST
from fabriclab.model.settings import PathChoice
from fabriclab.nodes.job import Job, JobSet
from fabriclab.orchestrator.experiments.availability.damage import Damage
from fabriclab.orchestrator.run.launch import flow_network_of
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.path_maps import rates_to_weigh
from fabriclab.orchestrator.topology.planning.plan import Blueprint
from fabriclab.runtime.flow_process.process import FlowProcess
from fabriclab.runtime.gc_tuning import collecting_rarely
from fabriclab.runtime.protocol import Grant, Status

# Each run adds to the store of paths, so that starts afresh now and then.
_RUNS_ON_KEPT_PATHS = 20


class SteadyFabric:
    def __init__(self, topology: Topology, job_set: JobSet, seed: int) -> None:
        self._topology = topology
        self._wiring = topology.wiring
        self._rates = rates_to_weigh(topology)
        self._network = flow_network_of(topology, Blueprint(topology, seed, job_set, Fidelity.FLOW))
        self._paths = Fluid(self._network)
        self._runs = 0
        # Whether any call so far has used a tree, which only a run shows if the choice is automatic.
        self.has_run_trees = False
        # What the network has been told of.
        self._cables: frozenset[int] = frozenset()
        self._dead_addresses: set[int] = set()

    @property
    def is_hashed(self) -> bool:
        """Whether a hash decides which flows collide."""
        return any(each.transport.paths is PathChoice.ECMP for each in self._network.fabric.networks)

    @property
    def is_pinned(self) -> bool:
        """Whether the ports that flows enter by decide which of them collide."""
        return any(each.transport.paths is PathChoice.PINNED for each in self._network.fabric.networks)

    def time_of(self, job: Job, damage: Damage) -> int:
        """From the job's start until its last rank has ended."""
        with collecting_rarely():
            self._suffer(damage)
            self._keep_paths(damage)
            process = FlowProcess(
                self._network,
                JobSet([job], fidelity=Fidelity.FLOW),
                host_links={},
                next_action=lambda: NEVER,
                routed_as=self._paths,
            )
            status = process.answer(Grant(end=NEVER, batches={}, orders=[]))
        # The rings and trees of one placement are of no use to the next, and thousands would fill the memory.
        self._network.fabric.worked_out.clear()
        self.has_run_trees |= any("tree" in algo for _, algo in process.algorithms_on(job.members[0]))
        assert isinstance(status, Status)
        ends = [report for report in status.reports if isinstance(report, RankEnded)]
        for end in ends:
            if end.failure:
                raise end.failure.exception()
        if status.has_work:
            raise PeerUnreachable("the job's flows stand still for good", [])
        return max(end.time for end in ends)

    def _keep_paths(self, damage: Damage) -> None:
        self._runs += 1
        if self._runs % _RUNS_ON_KEPT_PATHS == 0:
            self._paths = Fluid(self._network)
        wiring = self._wiring
        self._paths.router.keep_paths_of(
            {
                network: [each for each in damage.touched if wiring.network_of(each) is network]
                for network in wiring.network_ids
                if not damage.has_lost_a_trunk(network)
            }
        )

    def _suffer(self, damage: Damage) -> None:
        """Mends what was broken before, breaks what is broken now, and gives out the routes for that."""
        if (damage.cables, damage.dead_addresses) == (self._cables, self._dead_addresses):
            return
        wiring = self._wiring
        changed = damage.cables ^ self._cables
        for cable in changed:
            for channel in channels_of(cable):
                self._network.set_link_up(channel, is_up=cable not in damage.cables)
        networks = {wiring.network_of_cable(cable) for cable in changed}
        networks.update(map(wiring.network_of, damage.dead_addresses ^ self._dead_addresses))
        for network in networks:
            costs = {cable: DOWN_COST for cable in damage.cables if wiring.network_of_cable(cable) is network}
            notice = Notice(
                network=network,
                routes=None,
                site_of=[],
                generation=None,
                engines=self._topology.engines_in_reach(costs),
                dead_nodes={},
                dead_nics=(),
                connectivity=damage.connectivity(network) if wiring.has_relays else None,
                costs=costs,
                rates=self._rates,
            )
            self._network.learn(notice)
        self._cables = damage.cables
        self._dead_addresses = damage.dead_addresses
