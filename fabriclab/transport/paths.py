"""Which ports and paths a connection uses. It leaves bad ones by itself, long before the manager acts."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from fabriclab.core.rng import stable_hash
from fabriclab.core.units import NEVER
from fabriclab.model.device import Context
from fabriclab.model.settings import PathChoice
from fabriclab.transport.negotiation import connection_settings
from fabriclab.transport.scheduler import TxQueue

# A port is silent once it has lost this many frames in a row, sent over this many round trips.
_MISSES = 4
_MISSED_ROUND_TRIPS = 2
# Spraying stops once this many frames are missing, at more than one in `_ARRIVALS_PER_MISS`.
_SPRAYED_MISSES = 8
_ARRIVALS_PER_MISS = 32
# A bad port or spraying gets another try after this many round trips, and twice that the next time.
_FIRST_HOLD = 256
_PROVEN_PATHS = 8
_ARRIVALS_PER_MARK = 8
# Among congested paths, every so many frames tries a new one.
_FRAMES_PER_TRY = 8
_TIMEOUTS_TO_MOVE = 2
# A pinned path and its way back move in step, so one of the two may always cross the same silent switch.
_TIMEOUTS_TO_UNPIN = 16


@dataclass(slots=True)
class _Streak:
    since: int
    misses: int = 0


class Paths:
    def __init__(self, context: Context, peer: int, routed: list[TxQueue]) -> None:
        self.usable = routed
        # Until a frame is missed, arrivals teach nothing.
        self.troubled = False
        self._settings = connection_settings(context, peer)
        self._sprays = self.spraying = self._settings.paths == PathChoice.SPRAY
        self.review_at = NEVER
        self._context = context
        self._peer = peer
        self._routed = routed
        self._probes = -1
        # For a connection with one path: how often it has moved to another.
        self._moves = 0
        self._flow_label = self._label()
        self._frames = 0
        self._explores = False
        self._hold = _FIRST_HOLD * self._settings.rtt_ps
        self._streaks: dict[TxQueue, _Streak] = {}
        self._shunned: set[TxQueue] = set()
        self._score = 0
        # The entropies that acknowledgements have come back with: those paths work both ways.
        self._proven: deque[int] = deque(maxlen=_PROVEN_PATHS)
        self.choose()

    def choose(self, routed: list[TxQueue] | None = None) -> None:
        """Works out `usable` again. The last port is kept, however bad."""
        if routed is not None:
            self._routed = routed
        if self._context.queue.now >= self.review_at:
            if not self.spraying:
                # On probation: one more miss soon, and spraying stops again.
                self._score = _SPRAYED_MISSES * _ARRIVALS_PER_MISS
            self.review_at = NEVER
            self.spraying = self._sprays
            self._shunned.clear()
        lit = [lane for lane in self._routed if lane.is_lit] or self._routed
        usable = [lane for lane in lit if lane not in self._shunned] or lit
        left = (lane in self._routed and lane not in usable for lane in self.usable)
        self._context.counters.port_failovers += sum(left)
        port = (self._context.address + abs(self._flow_label)) % len(usable)
        self.usable = [usable[port]] if self._settings.keeps_to_one_port else usable

    def _label(self, unpinned: bool = False) -> int:
        """Under `ecmp`, like a UDP source port. Under `pinned`, how far each switch moves it on."""
        context = self._context
        if self._settings.paths == PathChoice.PINNED and not unpinned:
            return -1 - self._moves
        return 0xC000 + (stable_hash(context.fabric.seed, context.address, self._peer) + self._moves) % 0x4000

    def moves_on(self, timeouts: int) -> bool:
        """A connection with one path takes another if that is silent. The caller then calls `choose`."""
        if self._sprays or timeouts < _TIMEOUTS_TO_MOVE:
            return False
        # With several ports, each gets a try on the same path first.
        if timeouts % len(self.usable):
            return False
        self._moves += 1
        self._flow_label = self._label(unpinned=timeouts >= _TIMEOUTS_TO_UNPIN)
        self._context.counters.path_failovers += 1
        return True

    def congested(self, entropy: int) -> None:
        """Marks and trims also end blind spraying, so that frames keep to the paths that bring none."""
        if entropy in self._proven:
            self._proven.remove(entropy)
        self._explores = self.troubled = True
        self._blame(_ARRIVALS_PER_MARK)

    def arrived(self, lane: TxQueue) -> None:
        self._streaks.pop(lane, None)
        self._score = max(0, self._score - 1)

    def answered(self, entropy: int) -> None:
        if entropy not in self._proven:
            self._proven.append(entropy)

    def missed(self, lane: TxQueue, entropy: int, sent: int) -> None:
        """May set `review_at`; the caller then calls `choose`."""
        self.troubled = True
        if entropy in self._proven:
            self._proven.remove(entropy)
        streak = self._streaks.setdefault(lane, _Streak(sent))
        streak.misses += 1
        lasting = sent - streak.since >= _MISSED_ROUND_TRIPS * self._settings.rtt_ps
        if streak.misses >= _MISSES and lasting and lane in self.usable and len(self.usable) > 1:
            del self._streaks[lane]
            self._shunned.add(lane)
            self._hold_off()
        self._explores = False
        self._blame(_ARRIVALS_PER_MISS)

    def _blame(self, amount: int) -> None:
        self._score += amount
        if (
            self.spraying
            and self._settings.path.switches_choose
            and self._score >= _SPRAYED_MISSES * _ARRIVALS_PER_MISS
        ):
            self.spraying = False
            self._context.counters.path_failovers += 1
            self._hold_off()

    def _hold_off(self) -> None:
        self.review_at = self._context.queue.now + self._hold
        self._hold = min(2 * self._hold, self._settings.give_up)

    def lane_after(self, lane: TxQueue) -> TxQueue:
        """Second tries move on by a port, in case the first is dead."""
        usable = self.usable
        return usable[(usable.index(lane) + 1) % len(usable)] if lane in usable else usable[0]

    def for_probe(self) -> tuple[TxQueue, int]:
        """Every port gets its turn, and every other round a path that is not known to work."""
        self._probes += 1
        if not self._sprays:
            return self.usable[self._probes % len(self.usable)], self._flow_label
        round_, port = divmod(self._probes, len(self._routed))
        return self._routed[port], self._fresh_entropy() if round_ % 2 else self.entropy()

    def entropy(self) -> int:
        """For a frame that is not sprayed: the proven paths in turn, or else a random one."""
        if not self._sprays:
            return self._flow_label
        self._frames += 1
        if not self._proven or (self._explores and not self._frames % _FRAMES_PER_TRY):
            return self._fresh_entropy()
        self._proven.rotate()
        return self._proven[0]

    def _fresh_entropy(self) -> int:
        context = self._context
        return stable_hash(context.fabric.seed, context.address, self._peer, context.queue.now) >> 32 or 1
