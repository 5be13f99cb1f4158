"""Which ports and paths a connection uses. It leaves bad ones by itself, long before the manager acts.

A frame's entropy decides its path: with 0 the switches choose (in turn, by weight or adaptively), a positive
value is hashed as in ECMP, and a negative one pins it by the port at which it enters each switch.

A connection that sprays does so blindly until too many frames are missed, marked or trimmed. Then it recycles
the entropies with which clean acknowledgements have come back, much as REPS does. A port that loses all its
frames is avoided. After a hold-down, which doubles each time, it tries spraying and every port again.

A connection with one path has one entropy, its flow label, and changes that when the path falls silent. The
queue pairs to one peer have different labels, and take the NIC's ports in turn, as those of a bond do.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from fabriclab.core.rng import stable_hash
from fabriclab.core.units import NEVER
from fabriclab.model.device import NetworkContext
from fabriclab.model.hashing import hashed_label, label_offset, pinned_label, pinned_shift, place_at_nic
from fabriclab.model.settings import PathChoice
from fabriclab.transport.connection import Connection
from fabriclab.transport.scheduler import TxQueue

# A port is avoided once it has lost this many frames in a row, sent over at least this many RTTs.
_PORT_MISSES = 4
_PORT_MISS_RTTS = 2
# Each miss and each mark adds to a penalty, from which each arrival takes 1.
_MISS_PENALTY = 32
_MARK_PENALTY = 8
# Spraying stops when the penalty reaches that of this many misses.
_SPRAYED_MISSES = 8
_FIRST_HOLD_DOWN_RTTS = 256
_PROVEN_PATHS = 8
# Among congested paths, every so many frames one tries a new path.
_FRAMES_PER_TRY = 8
_TIMEOUTS_TO_MOVE = 2
# A pinned path and its way back move in step, so one of the two may always cross the same silent switch.
# After this many timeouts it therefore tries hashed paths.
TIMEOUTS_TO_UNPIN = 16


@dataclass(slots=True)
class _MissesInARow:
    first_sent: int
    count: int = 0


def is_time_to_move(timeouts: int, ports: int) -> bool:
    """Whether a connection with one path takes another. With several ports, each gets a try on it first."""
    return timeouts >= _TIMEOUTS_TO_MOVE and timeouts % ports == 0


class Paths:
    def __init__(self, context: NetworkContext, connection: Connection, routed: list[TxQueue]) -> None:
        """`routed` has the queue of each port that the routes give for the peer."""
        self._context = context
        self._peer = connection.peer
        self._queue_pair = connection.queue_pair
        self._settings = connection.settings
        self._routed = routed
        self.usable = routed
        self._may_spray = self._settings.paths.is_by_frame
        self.spraying = self._may_spray
        # Until a frame has been missed or marked, the sender need not report arrivals.
        self.has_seen_trouble = False
        # When the hold-down ends. The sender then calls `choose`.
        self.review_at = NEVER
        self._hold_down = _FIRST_HOLD_DOWN_RTTS * self._settings.rtt_ps
        self._misses: dict[TxQueue, _MissesInARow] = {}
        self._avoided: set[TxQueue] = set()
        self._penalty = 0
        # The entropies that acknowledgements have come back with, whose paths therefore work both ways.
        self._proven: deque[int] = deque(maxlen=_PROVEN_PATHS)
        # Whether the latest trouble was congestion and not loss, so that new paths are worth a try.
        self._explores = False
        self._unsprayed_frames = 0
        self._probes = 0
        # For a connection with one path: how often it has moved to another.
        self._moves = 0
        self._relabel(may_pin=True)
        self.choose()

    def choose(self, routed: list[TxQueue] | None = None) -> None:
        """Works out `usable` again. The last port is kept, however bad it is."""
        if routed is not None:
            self._routed = routed
        if self._context.queue.now >= self.review_at:
            self._end_hold_down()
        up = [tx_queue for tx_queue in self._routed if tx_queue.is_link_up] or self._routed
        usable = [tx_queue for tx_queue in up if tx_queue not in self._avoided] or up
        for tx_queue in self.usable:
            if tx_queue in self._routed and tx_queue not in usable:
                self._context.counters.port_failovers += 1
        if self._settings.keeps_to_one_port:
            place = place_at_nic(self._context.address, self._first_label, self._queue_pair, len(usable))
            usable = [usable[place]]
        self.usable = usable

    def _relabel(self, *, may_pin: bool) -> None:
        """For ECMP, the label is a UDP source port. For a pinned path, how far each switch moves it on."""
        settings = self._settings
        if may_pin and settings.paths == PathChoice.PINNED:
            ports = max(1, len(self._routed)) if settings.keeps_to_one_port else 1
            shift = pinned_shift(self._queue_pair, settings.connections, ports)
            self._first_label = pinned_label(self._moves)
            self._flow_label = pinned_label(self._moves + shift)
        else:
            offset = label_offset(self._context.fabric.seed, self._context.address, self._peer)
            self._first_label = hashed_label(offset, self._moves, queue_pair=0)
            self._flow_label = hashed_label(offset, self._moves, self._queue_pair)

    def moves_on(self, timeouts: int) -> bool:
        """Whether a connection with one path has taken another. If so, the caller calls `choose`."""
        if self._may_spray or not is_time_to_move(timeouts, len(self.usable)):
            return False
        self._moves += 1
        self._relabel(may_pin=timeouts < TIMEOUTS_TO_UNPIN)
        self._context.counters.path_failovers += 1
        return True

    def arrived(self, tx_queue: TxQueue) -> None:
        self._misses.pop(tx_queue, None)
        self._penalty = max(0, self._penalty - 1)

    def answered(self, entropy: int) -> None:
        if entropy not in self._proven:
            self._proven.append(entropy)

    def congested(self, entropy: int) -> None:
        """Called for a frame that was marked or trimmed."""
        if self.spraying and self._settings.paths == PathChoice.ADAPTIVE:
            # To steer round queues is the switches' job.
            return
        self._explores = True
        self._penalise(entropy, _MARK_PENALTY)

    def missed(self, tx_queue: TxQueue, entropy: int, sent: int) -> None:
        """Called for a frame that seems lost. If `review_at` is then set, the caller calls `choose`."""
        misses = self._misses.setdefault(tx_queue, _MissesInARow(first_sent=sent))
        misses.count += 1
        has_lasted = sent - misses.first_sent >= _PORT_MISS_RTTS * self._settings.rtt_ps
        if misses.count >= _PORT_MISSES and has_lasted and tx_queue in self.usable and len(self.usable) > 1:
            del self._misses[tx_queue]
            self._avoided.add(tx_queue)
            self._start_hold_down()
        self._explores = False
        self._penalise(entropy, _MISS_PENALTY)

    def _penalise(self, entropy: int, penalty: int) -> None:
        self.has_seen_trouble = True
        if entropy in self._proven:
            self._proven.remove(entropy)
        self._penalty += penalty
        # Where no switch has a choice of ports, an entropy could steer round nothing.
        can_steer = self.spraying and self._settings.path.switches_choose
        if can_steer and self._penalty >= _SPRAYED_MISSES * _MISS_PENALTY:
            self.spraying = False
            self._context.counters.path_failovers += 1
            self._start_hold_down()

    def _start_hold_down(self) -> None:
        self.review_at = self._context.queue.now + self._hold_down
        self._hold_down = min(2 * self._hold_down, self._settings.give_up)

    def _end_hold_down(self) -> None:
        if not self.spraying:
            # Spraying starts again at the limit, so that one more miss soon stops it.
            self._penalty = _SPRAYED_MISSES * _MISS_PENALTY
        self.review_at = NEVER
        self.spraying = self._may_spray
        self._avoided.clear()

    def queue_after(self, tx_queue: TxQueue) -> TxQueue:
        """A retransmission leaves by the next port, in case the first is dead."""
        usable = self.usable
        if tx_queue not in usable:
            return usable[0]
        return usable[(usable.index(tx_queue) + 1) % len(usable)]

    def for_probe(self) -> tuple[TxQueue, int]:
        """A probe's queue and entropy. Ports take turns, and every other round tries unproven paths."""
        turn = self._probes
        self._probes += 1
        if not self._may_spray:
            return self.usable[turn % len(self.usable)], self._flow_label
        rounds, place = divmod(turn, len(self._routed))
        entropy = self._fresh_entropy() if rounds % 2 else self.entropy()
        return self._routed[place], entropy

    def entropy(self) -> int:
        """For a frame that is not sprayed: the flow label, or the proven paths in turn, or a random one."""
        if not self._may_spray:
            return self._flow_label
        self._unsprayed_frames += 1
        if not self._proven or (self._explores and self._unsprayed_frames % _FRAMES_PER_TRY == 0):
            return self._fresh_entropy()
        self._proven.rotate()
        return self._proven[0]

    def _fresh_entropy(self) -> int:
        """A positive number of 32 bits."""
        context = self._context
        drawn = stable_hash(context.fabric.seed, context.address, self._peer, context.queue.now) >> 32
        return (drawn ^ self._queue_pair) or 1
