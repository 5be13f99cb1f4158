"""The manager's recovery: it turns news of failures and repairs into routes and trees for every device.

Recovery has three steps, all in virtual time. The manager *hears* of a change `manager.detect` after it
happens. It *plans* in that same instant, once for all the news that came together. And `manager.converge`
later, one `Notice` reaches every device at once, so no two ever route by different tables. Until then frames
go on being sent into the failure, and the transport has to resend them or leave that path by itself.

**Detection.** The manager hears of every loss of light and of every device's death. A link's state that does
not last for the detection delay is not acted on, so a short flap causes no rerouting. A *silent* link, which
has light but passes no data, is reported by no port. The manager finds it only by testing the cables, and
does that when an endpoint complains that its peer does not answer, or when a PFC watchdog trips.

**Damping.** A link that keeps flapping would have routes chase it, and lose frames each time. So one that
goes dark three times within `manager.damping` is avoided until it has been steady for that long. A bad cable
is only made expensive, and is never removed (see `route_costs`), so it is still used where there is no other
way.

**Generations of engines.** The engines in the switches, which reduce and multicast as SHARP does, hold
partial results. When one restarts, or a tree has to move, that state no longer fits what the others hold.
Nothing repairs it. The manager starts a new *generation*, which empties every engine and is the epoch of
every connection with one, so that frames of an older generation are refused. Hosts then finish the
collectives that were under way from the inputs that they have kept, and later collectives use the new trees.

**Two networks.** Each has a manager of its own, with its own delays, routes and generations, so a failure in
one leaves the other alone. Where xPUs relay, a notice also tells them which NICs still have a path, and from
that they choose their ways (see `nodes.services.base.failover`).
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from fabriclab.model.addresses import NetworkId
from fabriclab.model.management import MANAGEMENT_LATENCY, Notice
from fabriclab.model.reach import connectivity_of
from fabriclab.model.route_costs import DOWN_COST, DRAINED_COST
from fabriclab.model.routes import Routing
from fabriclab.model.settings import EngineMap, ManagerSettings
from fabriclab.model.ways import Connectivity, pair_of
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.manager.link_view import LinkView
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.orchestrator.topology.planning.transport_defaults import usual_give_up


class _Plan(NamedTuple):
    notice: Notice
    costs: dict[int, int]
    rates: dict[int, int]


class Manager:
    # Called when the manager has heard that an xPU has died.
    on_node_lost: Callable[[], None]
    # Called when a notice has gone out.
    on_routes: Callable[[], None]

    def __init__(
        self,
        topology: Topology,
        settings: ManagerSettings,
        *,
        control_queue: ManagerLife,
        links: LinkStates,
        devices: Devices,
    ) -> None:
        self.link_view = LinkView(
            topology, settings, control_queue=control_queue, links=links, on_news=self._plan_soon
        )
        self.settings = settings
        # What the detours so far need of `transport.give_up`.
        self.least_give_up = 0
        # Whether a program has run since the latest generation began, and so may be waiting on an engine.
        self.programs_ran = False
        # The xPUs that it knows to be dead, each with how it died.
        self.dead_nodes: dict[int, str] = {}
        # The drained cables that are empty. No tree or engine is lost with them.
        self.emptied: frozenset[int] = frozenset()
        self._network = settings.network
        self._topology = topology
        self._wiring = topology.wiring
        self._control_queue = control_queue
        self._devices = devices
        # What the latest plan went by.
        self._costs = self.link_view.costs()
        self._rates = self.link_view.rates
        self._engines = topology.engines
        # The cables of the switches whose engines the compatibility matrix has forbidden during the job.
        self._barred_from_trees: set[int] = set()
        self._generation = 0
        self._fresh_engines: list[int] = []
        # In the order in which it heard of them.
        self._dead_nics: list[int] = []
        # The pairs of xPUs between which a connection has given up. It keeps them only where xPUs relay.
        self._given_up: set[tuple[int, int]] = set()
        # What the devices were last told. Drains are laid over it only as it goes out, so that a plan which
        # is still on its way cannot undo a move.
        self._told = _Plan(self._notice(self._engines, None), self._costs, self._rates)
        self._told_generation = 0
        self._told_engines = self._engines
        self._drained: frozenset[int] = frozenset()
        # What has happened since the latest plan.
        self._needs_new_generation = False
        self._has_news_for_xpus = False
        self._is_plan_queued = False
        # Whether the manager knew of some failure before the job, so that its first notice takes no time.
        self._starts_informed = False
        # How many notices that a rank may be waiting for have yet to arrive, of nodes and of engines.
        self._news_on_its_way: Counter[str] = Counter()
        if any(self._wiring.network_of_cable(cable) is self._network for cable in topology.survey.unheard):
            # The planned trees lead over such cables, and are withdrawn before the job starts.
            self._starts_informed = True
            self._plan_soon()

    @property
    def has_work(self) -> bool:
        """Whether a notice that could end a rank's wait is on its way, so that an idle run is no deadlock.

        News of links does not count, since whatever waits on a link has a retransmission timer running.
        """
        news = self._news_on_its_way
        return news["nodes"] > 0 or (self.programs_ran and news["engines"] > 0)

    @property
    def is_before_the_job(self) -> bool:
        return self._starts_informed and self._control_queue.now == 0

    @property
    def next_notice_at(self) -> int:
        """When a plan that is made now reaches the devices."""
        return self._control_queue.now + (0 if self.is_before_the_job else self.settings.converge)

    @contextlib.contextmanager
    def already_known(self) -> Iterator[None]:
        """For standing faults. The news of what happens inside has reached every device as the job starts."""
        self.link_view.detection_delay = 0
        self._starts_informed = True
        yield
        self.link_view.detection_delay = self.settings.detect

    # Hearing.

    def on_silence(self, time: int) -> None:
        """An endpoint has complained, at that time, that its frames go unanswered."""
        self._control_queue.at(self._report_heard_at(time), Phase.HEARING, self.link_view.test_cables)

    def on_engine_given_up(self, time: int) -> None:
        """A connection with an engine has given up, and only a new generation can replace it."""
        heard_at = self._report_heard_at(time)
        self._await_engine_news(heard_at)
        self._control_queue.at(heard_at, Phase.HEARING, self._call_for_new_generation)

    def on_connection_given_up(self, time: int, nic: int, peer: int) -> None:
        """For where xPUs relay. All must hear of it, since their ways may lead over that connection."""
        heard_at = self._report_heard_at(time)
        self._await_node_news(heard_at)
        pair = pair_of(self._wiring.xpu_of(nic), self._wiring.xpu_of(peer))
        self._control_queue.at(heard_at, Phase.HEARING, partial(self._hear_of_give_up, pair))

    def on_xpu_death(self, xpu: int, how: str) -> None:
        heard_at = self._control_queue.now + self.link_view.detection_delay
        self._await_node_news(heard_at)
        self._control_queue.at(heard_at, Phase.HEARING, partial(self._hear_of_dead_node, xpu, how))

    def on_death(self, address: int) -> None:
        """Of a switch, or of a NIC whose xPU lives on."""
        heard_at = self._control_queue.now + self.link_view.detection_delay
        if self._wiring.is_switch(address):
            self._await_engine_news(heard_at)
            hear = partial(self._hear_of_switch, address, is_alive=False, is_empty=self._is_empty(address))
        else:
            self._await_node_news(heard_at)
            hear = partial(self._hear_of_dead_nic, address)
        self._control_queue.at(heard_at, Phase.HEARING, hear)

    def on_restart(self, address: int) -> None:
        """A restarted NIC stays idle for the rest of the job, so only a switch's return is news."""
        if self._wiring.is_switch(address):
            heard_at = self._control_queue.now + self.link_view.detection_delay
            self._await_engine_news(heard_at)
            hear = partial(self._hear_of_switch, address, is_alive=True, is_empty=self._is_empty(address))
            self._control_queue.at(heard_at, Phase.HEARING, hear)

    def on_engines_barred(self, switches: Collection[int]) -> None:
        self._barred_from_trees = {cable for switch in switches for cable in self._wiring.cables_at(switch)}
        self._plan_soon()

    def _is_empty(self, address: int) -> bool:
        return self.emptied.issuperset(self._wiring.cables_at(address))

    def _report_heard_at(self, time: int) -> int:
        return time + max(self.settings.detect, MANAGEMENT_LATENCY)

    def _await_node_news(self, heard_at: int) -> None:
        self._await_notice("nodes", heard_at)

    def _await_engine_news(self, heard_at: int) -> None:
        self._await_notice("engines", heard_at)

    def _await_notice(self, subject: str, heard_at: int) -> None:
        """Counts the news as on its way until its notice has arrived. A dead manager holds up both steps."""
        queue = self._control_queue

        def follow_the_notice() -> None:
            arrived_at = queue.now + self.settings.converge + 1
            queue.at(arrived_at, Phase.PLANNING, partial(self._news_on_its_way.subtract, [subject]))

        self._news_on_its_way[subject] += 1
        queue.at(heard_at, Phase.PLANNING, follow_the_notice)

    def _hear_of_give_up(self, pair: tuple[int, int]) -> None:
        self._given_up.add(pair)
        self._has_news_for_xpus = True
        self._plan_soon()

    def _hear_of_dead_node(self, xpu: int, how: str) -> None:
        # Both networks' managers hear of it, and the timeline needs it once.
        if self._network is NetworkId.SCALE_OUT:
            self._note_death(self._wiring.device_name(xpu))
        self._lose_nic(self._wiring.nic_of(xpu, self._network))
        # Notices that are still on their way share the old dictionary, and must not change.
        self.dead_nodes = {**self.dead_nodes, xpu: how}
        self.on_node_lost()

    def _hear_of_dead_nic(self, nic: int) -> None:
        self._note_death(self._wiring.names[nic])
        self._lose_nic(nic)

    def _lose_nic(self, nic: int) -> None:
        if nic not in self.link_view.dead:
            self.link_view.dead.add(nic)
            self._dead_nics.append(nic)
        self._has_news_for_xpus = True
        self._plan_soon()

    def _hear_of_switch(self, address: int, *, is_alive: bool, is_empty: bool) -> None:
        name = self._wiring.names[address]
        if is_alive:
            self._control_queue.note(EventKind.MENDED, f"{name} is back", where=name)
            self.link_view.dead.discard(address)
        else:
            self._note_death(name)
            self.link_view.dead.add(address)
        self._has_news_for_xpus = True
        self._plan_soon()
        if not self._topology.switches[address].reduce_slots:
            return
        if not is_empty:
            self._call_for_new_generation()
        elif is_alive:
            self._fresh_engines.append(address)

    def _note_death(self, name: str) -> None:
        self._control_queue.note(EventKind.DETECTED, f"{name} is dead", where=name)

    def _call_for_new_generation(self) -> None:
        self._needs_new_generation = True
        self._plan_soon()

    # Planning.

    def _plan_soon(self) -> None:
        """Plans once, after all the news of this instant has been heard."""
        if not self._is_plan_queued:
            self._is_plan_queued = True
            self._control_queue.at(self._control_queue.now, Phase.PLANNING, self._plan)

    def _plan(self) -> None:
        costs = self.link_view.costs()
        engines = self._engines_in_reach(costs)
        is_new_generation = self._needs_new_generation or self._have_trees_in_use_changed(costs, engines)
        if is_new_generation:
            self._generation += 1
        have_links_changed = costs != self._costs or self.link_view.rates != self._rates
        self._rates = self.link_view.rates
        if is_new_generation or self._has_news_for_xpus or have_links_changed:
            self._queue_notice(costs, engines, generation=self._generation if is_new_generation else None)
        self._costs = costs
        self._engines = engines
        self._needs_new_generation = False
        self._has_news_for_xpus = False
        self._is_plan_queued = False

    def _engines_in_reach(self, bad_cables: Collection[int]) -> EngineMap:
        return self._topology.engines_in_reach(self._barred_from_trees.union(bad_cables))

    def _have_trees_in_use_changed(self, costs: dict[int, int], engines: EngineMap) -> bool:
        if engines == self._engines or not self.emptied:
            return engines != self._engines
        in_reach = self._engines_in_reach
        return in_reach(self.emptied.union(costs)) != in_reach(self.emptied.union(self._costs))

    def _queue_notice(self, costs: dict[int, int], engines: EngineMap, generation: int | None) -> None:
        self.least_give_up = max(self.least_give_up, self._give_up_around(costs))
        notice = replace(self._notice(engines, generation), connectivity=self._connectivity(costs))
        self._fresh_engines = []
        plan = _Plan(notice, costs, self._rates)
        self._control_queue.at(self.next_notice_at, Phase.PLANNING, partial(self._announce, plan))

    def _notice(self, engines: EngineMap, generation: int | None) -> Notice:
        return Notice(
            network=self._network,
            routes=None,
            site_of=[],
            generation=generation,
            engines=engines,
            dead_nodes=self.dead_nodes,
            dead_nics=tuple(self._dead_nics),
            bad_links=self._broken_parts(),
            least_give_up=self.least_give_up,
            fresh_engines=tuple(self._fresh_engines),
        )

    def _broken_parts(self) -> tuple[str, ...]:
        wiring = self._wiring
        lone_nics = [nic for nic in self._dead_nics if wiring.xpu_of(nic) not in self.dead_nodes]
        return (*(f"{wiring.names[nic]} is dead" for nic in lone_nics), *self.link_view.bad_links())

    def _connectivity(self, costs: dict[int, int]) -> Connectivity | None:
        if not self._wiring.has_relays:
            return None

        def without(cables: Collection[int]) -> Connectivity:
            return replace(
                connectivity_of(self._wiring, self._network, dead_cables=cables),
                dead=frozenset(map(self._wiring.xpu_of, self._dead_nics)),
                given_up=frozenset(self._given_up),
            )

        down = {cable for cable, cost in costs.items() if cost == DOWN_COST}
        return replace(without(costs), with_damped=without(down) if len(down) < len(costs) else None)

    def _give_up_around(self, costs: dict[int, int]) -> int:
        """A detour may be far longer than any planned path. A time that the user has set stays as it is."""
        if self._topology.keys_of(self._network).transport.give_up or not costs:
            return 0
        detours = path_map_of(self._topology, avoided=costs)
        nics = [self._wiring.nic_of(xpu, self._network) for xpu in self.settings.xpus_in_use]
        return usual_give_up(detours.worst_among(nics))

    # Telling the devices.

    def has_told_of(self, cables: Collection[int], drained: Collection[int]) -> bool:
        """Whether the routes in use go by all that it knows of these cables, and avoid only `drained`."""
        costs = self.link_view.costs()
        return all(
            self._told.costs.get(cable) == costs.get(cable)
            and (cable in drained or cable not in self._drained)
            for cable in cables
        )

    def routing_around(self, drained: Collection[int]) -> Routing:
        """The routes that the devices would have now if these cables were the drained ones."""
        return Routing(self._wiring, _with_drained(self._told.costs, drained), self._told.rates)

    def move_routes(self, drained: frozenset[int], begun: Collection[int]) -> None:
        """Tells the devices at once of routes and trees round these cables. `begun` is as in `Notice`."""
        self._drained = drained
        changes = {"generation": None, "fresh_engines": (), "is_planned": True, "begun": frozenset(begun)}
        self._notify_around_drains(replace(self._told.notice, **changes))

    def _announce(self, plan: _Plan) -> None:
        self._told = plan
        if self._drained or (plan.notice.generation is None and plan.notice.engines != self._told_engines):
            self._notify_around_drains(plan.notice)
        else:
            self._notify(plan.notice, plan.costs, plan.rates)

    def _notify_around_drains(self, notice: Notice) -> None:
        costs = _with_drained(self._told.costs, self._drained)
        engines = self._engines_in_reach(costs)
        if engines != self._told_engines and notice.generation is None and not notice.is_planned:
            # A part was put back while the news of its failure or its repair was on its way.
            self._generation += 1
            notice = replace(notice, generation=self._generation)
        self.least_give_up = max(self.least_give_up, self._give_up_around(costs))
        notice = replace(
            notice, engines=engines, least_give_up=self.least_give_up, connectivity=self._connectivity(costs)
        )
        self._notify(notice, costs, self._told.rates)

    def _notify(self, notice: Notice, costs: dict[int, int], rates: dict[int, int]) -> None:
        """Gives every xPU the notice, and each of the network's devices a copy with its forwarding table."""
        wiring = self._wiring
        self._told_engines = notice.engines
        if notice.generation is not None:
            self._told_generation = notice.generation
        has_tables = self.settings.sends_forwarding_tables
        for_xpus = notice if has_tables else replace(notice, costs=costs, rates=rates)
        for xpu in range(wiring.xpus):
            self._devices.order(xpu, for_xpus)
        if has_tables:
            routing = Routing(wiring, costs, rates=rates)
            for address in wiring.addresses_in(self._network):
                own = replace(
                    notice, routes=routing.tables[address], site_of=routing.site_of, connectivity=None
                )
                if address in notice.fresh_engines:
                    own = replace(own, generation=self._told_generation)
                self._devices.order(wiring.device_number(address), own)
        cables = f"{self._network.title} cables" if wiring.has_two_networks else "cables"
        count = len(wiring.cables_in(self._network))
        what = f"around {len(costs)} of {count} {cables}" if costs else f"over all {cables}"
        if notice.generation is not None:
            what += ", with new reduction trees"
            self.programs_ran = False
        self._control_queue.note(EventKind.REROUTED, what)
        self.on_routes()


def _with_drained(costs: dict[int, int], drained: Collection[int]) -> dict[int, int]:
    return costs | {cable: max(costs.get(cable, 0), DRAINED_COST) for cable in sorted(drained)}
