"""What a network's manager believes of its links. It lags the truth by the detection delay.

`manager` explains detection and damping.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from fabriclab.core.units import format_rate
from fabriclab.model.channels import channels_of
from fabriclab.model.route_costs import DAMPED_COST, DOWN_COST
from fabriclab.model.settings import ManagerSettings
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.control.scheduler import Phase
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.path_maps import rates_to_weigh

_FLAPS_TO_DAMP = 3


class LinkView:
    def __init__(
        self,
        topology: Topology,
        settings: ManagerSettings,
        *,
        control_queue: ManagerLife,
        links: LinkStates,
        on_news: Callable[[], None],
    ) -> None:
        # The addresses that are known to be dead. A NIC stays here for good, since its connections are lost.
        self.dead: set[int] = set()
        self.detection_delay = settings.detect
        # By channel, where paths are weighted.
        self.rates = rates_to_weigh(topology)
        self._wiring = topology.wiring
        self._network = settings.network
        self._damping = settings.damping
        self._control_queue = control_queue
        self._links = links
        self._on_news = on_news
        # The rest are by cable. Each silent cable comes with what it does to frames, in words.
        self._dark = set(filter(self._is_own, topology.survey.shut))
        self._silent: dict[int, str] = {}
        self.damped: set[int] = set()
        self._change_counts: Counter[int] = Counter()
        self._latest_flaps: dict[int, deque[int]] = {}

    def _is_own(self, cable: int) -> bool:
        return self._wiring.network_of_cable(cable) is self._network

    def costs(self) -> dict[int, int]:
        """What each cable that is not healthy costs a route."""
        of_the_dead = {cable for address in self.dead for cable in self._wiring.cables_at(address)}
        down = self._dark | self._silent.keys() | of_the_dead
        return dict.fromkeys(self.damped, DAMPED_COST) | dict.fromkeys(down, DOWN_COST)

    def bad_links(self) -> tuple[str, ...]:
        """The silent cables in words, for error messages."""
        return tuple(f"{self._wiring.cable_name(cable)} {harm}" for cable, harm in self._silent.items())

    def has_bad_cable(self, address: int) -> bool:
        return any(cable in self._dark or cable in self._silent for cable in self._wiring.cables_at(address))

    def on_link_change(self, cable: int, went_dark: bool) -> None:
        self._change_counts[cable] += 1
        due = self._control_queue.now + self.detection_delay
        hear = partial(self._hear_of_link, cable, self._change_counts[cable], went_dark, due)
        self._control_queue.at(due, Phase.HEARING, hear)

    def test_cables(self) -> None:
        """Finds the silent cables, as test frames would. It is done only when an endpoint has complained."""
        for cable, harm in sorted(self._links.silent_cables().items()):
            if self._is_own(cable) and cable not in self._silent:
                self._silent[cable] = harm
                self._announce(EventKind.DETECTED, cable, harm)

    def _hear_of_link(self, cable: int, change_count: int, went_dark: bool, due: int) -> None:
        """A manager that was dead hears later than `due`, and must not take old flaps for recent ones."""
        # A cable that is dark because a device has died is no flap, and needs no line in the timeline.
        has_dead_end = not self.dead.isdisjoint(self._wiring.ends(cable))
        if went_dark and not has_dead_end and self._damping:
            self._count_flap(cable, due)
        if change_count != self._change_counts[cable]:
            return  # The state did not last for the detection delay, so it is not acted on.
        is_dark = self._links.is_dark(cable)
        if is_dark != (cable in self._dark):
            self._dark.symmetric_difference_update([cable])
            if has_dead_end:
                self._on_news()
            elif is_dark:
                self._announce(EventKind.DETECTED, cable, "is down")
            else:
                self._announce(EventKind.MENDED, cable, "is up")
        if cable in self._silent and cable not in self._links.silent_cables():
            del self._silent[cable]
            self._announce(EventKind.MENDED, cable, "carries frames again")
        self._hear_of_rates(cable)

    def _hear_of_rates(self, cable: int) -> None:
        rates = {each: self._links.usable_rate(each) for each in channels_of(cable) if each in self.rates}
        changed = {each: rate for each, rate in rates.items() if rate != self.rates[each]}
        if changed:
            is_slower = any(rate < self.rates[each] for each, rate in changed.items())
            # Plans that are still on their way share the old dictionary, and must not change.
            self.rates = self.rates | changed
            kind = EventKind.DETECTED if is_slower else EventKind.MENDED
            self._announce(kind, cable, f"runs at {format_rate(min(changed.values()))}")

    def _count_flap(self, cable: int, time: int) -> None:
        flaps = self._latest_flaps.setdefault(cable, deque(maxlen=_FLAPS_TO_DAMP))
        flaps.append(time)
        keeps_flapping = len(flaps) == _FLAPS_TO_DAMP and time - flaps[0] <= self._damping
        if keeps_flapping and cable not in self.damped:
            self.damped.add(cable)
            self._announce(EventKind.DAMPED, cable, "keeps flapping")
            self._undamp_once_steady(cable)

    def _undamp_once_steady(self, cable: int) -> None:
        steady_at = self._latest_flaps[cable][-1] + self._damping
        if steady_at > self._control_queue.now:
            self._control_queue.at(steady_at, Phase.HEARING, partial(self._undamp_once_steady, cable))
        else:
            self.damped.remove(cable)
            self._announce(EventKind.MENDED, cable, "has stopped flapping")

    def _announce(self, kind: EventKind, cable: int, state: str) -> None:
        name = self._wiring.cable_name(cable)
        self._control_queue.note(kind, f"{name} {state}", where=name)
        self._on_news()
