"""What the manager believes of the fabric. It lags the truth by the detection delay."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial

from fabriclab.model.route_costs import DAMPED_COST, DOWN_COST
from fabriclab.model.settings import ManagerSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.scheduler import HEARING, ControlQueue
from fabriclab.orchestrator.faults.link_state import LinkStates

_FLAPS_TO_DAMP = 3


class LinkView:
    def __init__(
        self,
        wiring: Wiring,
        settings: ManagerSettings,
        control_queue: ControlQueue,
        links: LinkStates,
        on_news: Callable[[], None],
        shut: Iterable[int],
    ) -> None:
        """`shut` are the cables that bring-up has left out of service."""
        # By address. A node stays here once it has died, since its rank does not come back.
        self.dead: set[int] = set()
        self._wiring = wiring
        self.detect = settings.detect
        self._settings = settings
        self._control_queue = control_queue
        self._links = links
        self._on_news = on_news
        self._dark = set(shut)
        # Each with what it does to frames.
        self._silent: dict[int, str] = {}
        self._damped: set[int] = set()
        self._changes: Counter[int] = Counter()
        self._flaps: dict[int, deque[int]] = {}

    def costs(self) -> dict[int, int]:
        dead = {channel >> 1 for address in self.dead for channel in self._wiring.channels_from(address)}
        return dict.fromkeys(self._damped, DAMPED_COST) | dict.fromkeys(
            self._dark | self._silent.keys() | dead, DOWN_COST
        )

    def bad_links(self) -> tuple[str, ...]:
        return tuple(f"{self._wiring.cable_name(cable)} {harm}" for cable, harm in self._silent.items())

    def is_troubled(self, address: int) -> bool:
        return any(
            channel >> 1 in self._dark or channel >> 1 in self._silent
            for channel in self._wiring.channels_from(address)
        )

    def on_link_change(self, cable: int, went_dark: bool) -> None:
        self._changes[cable] += 1
        hear = partial(self._hear_of_link, cable, self._changes[cable], went_dark)
        self._control_queue.at(self._control_queue.now + self.detect, HEARING, hear)

    def _hear_of_link(self, cable: int, change: int, went_dark: bool) -> None:
        explained = not self.dead.isdisjoint(self._wiring.ends(cable))
        if went_dark and not explained and self._settings.damping:
            self._count_flap(cable)
        # A state that did not last for the detection delay is not acted on.
        if change != self._changes[cable]:
            return
        if self._links.is_dark(cable) != (cable in self._dark):
            self._dark ^= {cable}
            kind, state = ("detected", "is down") if cable in self._dark else ("mended", "is up")
            self._announce("" if explained else kind, cable, state)
        if cable in self._silent and cable not in self._links.silent_cables():
            del self._silent[cable]
            self._announce("mended", cable, "carries frames again")

    def test_cables(self) -> None:
        """For when an endpoint has complained of silence."""
        for cable, harm in sorted(self._links.silent_cables().items()):
            if cable not in self._silent:
                self._silent[cable] = harm
                self._announce("detected", cable, harm)

    def _count_flap(self, cable: int) -> None:
        flaps = self._flaps.setdefault(cable, deque(maxlen=_FLAPS_TO_DAMP))
        now = self._control_queue.now
        flaps.append(now)
        if (
            len(flaps) == _FLAPS_TO_DAMP
            and now - flaps[0] <= self._settings.damping
            and cable not in self._damped
        ):
            self._damped.add(cable)
            self._announce("damped", cable, "keeps flapping")
            self._review(cable)

    def _review(self, cable: int) -> None:
        steady_at = self._flaps[cable][-1] + self._settings.damping
        if steady_at > self._control_queue.now:
            self._control_queue.at(steady_at, HEARING, partial(self._review, cable))
        else:
            self._damped.remove(cable)
            self._announce("mended", cable, "has stopped flapping")

    def _announce(self, kind: str, cable: int, state: str) -> None:
        if kind:
            name = self._wiring.cable_name(cable)
            self._control_queue.note(kind, f"{name} {state}", where=name)
        self._on_news()
