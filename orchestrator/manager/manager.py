"""Turns what the manager hears into routes, trees and notices of deaths for every device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from fabriclab.model.management import MANAGEMENT_LATENCY, Notice
from fabriclab.model.routes import Routing
from fabriclab.model.settings import EngineMap, ManagerSettings
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import HEARING, PLANNING, ControlQueue
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.manager.link_view import LinkView
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.path_maps import path_map_of
from fabriclab.orchestrator.topology.planning.transport_defaults import usual_give_up


class Manager:
    # Told when the manager has heard of a node's death.
    on_node_lost: Callable[[], None]

    def __init__(
        self,
        topology: Topology,
        settings: ManagerSettings,
        control_queue: ControlQueue,
        links: LinkStates,
        devices: Devices,
    ) -> None:
        self.link_view = LinkView(
            topology.wiring, settings, control_queue, links, self._plan_soon, topology.survey.shut
        )
        self.settings = settings
        # What the detours so far need of `transport.give_up`.
        self.least_give_up = 0
        # Whether a program has run since the engines last started afresh, and so may be waiting on one.
        self.programs_ran = False
        self._topology = topology
        self._wiring = topology.wiring
        self._control_queue = control_queue
        self._devices = devices
        self._engines = topology.engines
        self._generation = 0
        self._dead_nodes: dict[int, str] = {}
        self._costs = self.link_view.costs()
        self._engines_lost_state = self._must_notify = self._will_plan = self._starts_informed = False
        # When the news that a rank may be waiting for has landed: of nodes, and of engines.
        self._nodes_told_at = self._engines_told_at = -1
        for finding in topology.survey.findings:
            control_queue.note(finding.kind, finding.what, where=finding.where)
        if topology.survey.unheard:
            # The trees that lead over such cables are withdrawn before the job starts.
            self._starts_informed = True
            self._plan_soon()

    @property
    def has_work(self) -> bool:
        """News of links is no work: whatever waits on a link has a timer."""
        now = self._control_queue.now
        return now <= self._nodes_told_at or (self.programs_ran and now <= self._engines_told_at)

    @contextlib.contextmanager
    def knowing_already(self) -> Iterator[None]:
        """For faults from before the job: their news has landed by its start."""
        self.link_view.detect = 0
        self._starts_informed = True
        yield
        self.link_view.detect = self.settings.detect

    def on_silence(self, time: int) -> None:
        self._control_queue.at(self._heard_at(time), HEARING, self.link_view.test_cables)

    def on_engine_given_up(self, time: int) -> None:
        self._await_engine_news(self._heard_at(time))
        self._control_queue.at(self._heard_at(time), HEARING, self._restart_engines)

    def on_life_change(self, address: int, cause_of_death: str | None) -> None:
        heard = self._control_queue.now + self.link_view.detect
        if address >= self._wiring.xpus:
            self._await_engine_news(heard)
        elif cause_of_death is None:
            return
        else:
            self._nodes_told_at = self._keep_going_until(heard + self.settings.converge)
        self._control_queue.at(heard, HEARING, partial(self._hear_of_life, address, cause_of_death))

    def _await_engine_news(self, heard: int) -> None:
        self._engines_told_at = max(
            self._engines_told_at, self._keep_going_until(heard + self.settings.converge)
        )

    def _keep_going_until(self, time: int) -> int:
        self._control_queue.at(time + 1, PLANNING, lambda: None)
        return time

    def _heard_at(self, time: int) -> int:
        return time + max(self.settings.detect, MANAGEMENT_LATENCY)

    def _hear_of_life(self, address: int, cause_of_death: str | None) -> None:
        is_node = address < self._wiring.xpus
        alive = cause_of_death is None
        name = f"xpu{address}" if is_node else self._wiring.names[address]
        self._control_queue.note(
            "mended" if alive else "detected", f"{name} is {'back' if alive else 'dead'}", where=name
        )
        (self.link_view.dead.discard if alive else self.link_view.dead.add)(address)
        self._must_notify = True
        self._plan_soon()
        if is_node and cause_of_death:
            self._dead_nodes = {**self._dead_nodes, address: cause_of_death}
            self.on_node_lost()
        elif self._topology.switches[address].reduce_slots:
            self._restart_engines()

    def _restart_engines(self) -> None:
        self._engines_lost_state = True
        self._plan_soon()

    def _plan_soon(self) -> None:
        if not self._will_plan:
            self._will_plan = True
            self._control_queue.at(self._control_queue.now, PLANNING, self._plan)

    def _plan(self) -> None:
        costs = self.link_view.costs()
        engines = self._engines_over(costs)
        afresh = self._engines_lost_state or engines != self._engines
        if afresh or self._must_notify or costs != self._costs:
            self._generation += afresh
            self.least_give_up = max(self.least_give_up, self._give_up_around(costs))
            notice = Notice(
                routes=None,
                site_of=[],
                generation=self._generation if afresh else None,
                engines=engines,
                dead_nodes=self._dead_nodes,
                bad_links=self.link_view.bad_links(),
                least_give_up=self.least_give_up,
            )
            delay = 0 if self._starts_informed and not self._control_queue.now else self.settings.converge
            self._control_queue.at(
                self._control_queue.now + delay, PLANNING, partial(self._notify, notice, costs)
            )
        self._costs = costs
        self._engines = engines
        self._engines_lost_state = self._must_notify = self._will_plan = False

    def _give_up_around(self, costs: dict[int, int]) -> int:
        """A detour may be far longer than any planned path. A time that the user has set stays as it is."""
        if self._topology.keys.transport.give_up or not costs:
            return 0
        detours = path_map_of(self._topology, avoided=costs)
        return usual_give_up(detours.worst_among(self.settings.xpus_in_use))

    def _engines_over(self, costs: dict[int, int]) -> EngineMap:
        neighbours = self._wiring.neighbours
        planned = self._topology.engines

        def sound(address: int, engines: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(
                each for each in engines if any(c >> 1 not in costs for c in neighbours[address][each])
            )

        return EngineMap(
            [sound(nic, engines) for nic, engines in enumerate(planned.of_nic)],
            {spine: sound(spine, leaves) for spine, leaves in planned.below_spine.items()},
        )

    def _notify(self, notice: Notice, costs: dict[int, int]) -> None:
        wiring = self._wiring
        routing = Routing(self._wiring, costs)
        for xpu in range(wiring.xpus):
            self._devices.order(xpu, notice)
        for address, table in enumerate(routing.tables):
            self._devices.order(
                wiring.device_number(address), replace(notice, routes=table, site_of=routing.site_of)
            )
        avoided = f"around {len(costs)} of {wiring.cables} cables" if costs else "over all cables"
        self._control_queue.note(
            "rerouted", avoided + ("" if notice.generation is None else ", with new reduction trees")
        )
        if notice.generation is not None:
            self.programs_ran = False
