"""How long the hostile schedule puts each thing off.

Jitter on everything finds little: the delays of a chain of calls average out, and most races need one access
to be slower than a whole chain of others. So, as in probabilistic concurrency testing (PCT), most things are
not delayed at all, and a few are delayed for long.

- A *lane* is one kind of delivery from one peer, or one kind of stall of the rank. In each *phase* some lanes
  are slow, and the others run at full speed. For each kind the seed decides what share is slow, which may
  be none. So one run has late puts and prompt ranks, and another the reverse, as in swarm testing.
- Apart from that, anything may be put off for very long. The chance falls as the run goes on. A short program
  therefore meets such a delay, and a long one that polls does not spend all its time on them.

All lengths are in round trips, and evenly spread on a logarithmic scale, since nobody knows how long a chain
a race needs.
"""

from __future__ import annotations

import enum

from fabriclab.core.rng import stable_hash, stream
from fabriclab.model.device import Context

_PHASE_RTTS = 128
# A race shows when a write is late, or a rank after a posted one, while what announces it comes promptly.
_SLOW_SHARES_OF_WRITES = (0, 0.6, 1, 1)
_SLOW_SHARES_OF_THE_REST = (0, 0, 0.3, 0.8)
# A slow lane lets the rest through, so that they overtake.
_SHARE_DELAYED_IN_A_SLOW_LANE = 0.6
# These are the least delay, and the octaves above it: from 1 to 128 round trips, and from 32 to 512.
_USUAL_RTTS = (1, 7)
_VERY_LONG_RTTS = (32, 4)
# The nth draw of an xPU is very long with a chance of 1 in this many plus n.
_FIRST_ODDS_OF_VERY_LONG = 30


class Lane(enum.StrEnum):
    """The names are part of the random draws, so a change to one changes hostile runs."""

    PUT = "put"
    POSTED = "posted"
    # Gets, loads, atomics and fences, and what an engine reads for `pull_reduced`.
    REQUEST = "request"
    # The answers to those and to puts, and the news that a peer's NIC has a message.
    REPLY = "reply"
    MESSAGE = "message"
    # The rank has something to do again.
    WAKE = "wake"
    # The rank has made a call that did not have to wait.
    CALL = "call"
    # A thread block of an MSCCL file starts a step. Its number takes the place of the peer.
    THREAD_BLOCK = "thread block"


def _share_of_slow(lane: Lane, seed: int) -> float:
    """All xPUs have the same."""
    is_of_writes = lane in (Lane.PUT, Lane.POSTED, Lane.CALL)
    shares = _SLOW_SHARES_OF_WRITES if is_of_writes else _SLOW_SHARES_OF_THE_REST
    return shares[stable_hash(seed, "hostile", lane) % len(shares)]


class Delays:
    """Each xPU has its own, so a draw depends only on what that xPU has seen, in any placement."""

    def __init__(self, context: Context) -> None:
        # Nothing is delayed before this time.
        self.stands_aside_until = 0
        self._clock = context.queue
        self._seed = context.fabric.seed
        self._xpu = context.address
        self._rtt = max(network.transport.rtt_ps for network in context.fabric.networks)
        self._random = stream(self._seed, "hostile", self._xpu, context.incarnation).random
        self._slow_shares = {lane: _share_of_slow(lane, self._seed) for lane in Lane}
        self._draws = 0

    def draw(self, lane: Lane, peer: int = 0) -> int:
        """In picoseconds, and mostly 0."""
        if self._clock.now < self.stands_aside_until:
            return 0
        self._draws += 1
        if self._random() * (_FIRST_ODDS_OF_VERY_LONG + self._draws) < 1:
            return self._length(*_VERY_LONG_RTTS)
        if self._is_slow(lane, peer) and self._random() < _SHARE_DELAYED_IN_A_SLOW_LANE:
            return self._length(*_USUAL_RTTS)
        return 0

    def _is_slow(self, lane: Lane, peer: int) -> bool:
        phase = self._clock.now // (_PHASE_RTTS * self._rtt)
        lot = stable_hash(self._seed, "hostile", self._xpu, lane, peer, phase) / 2**64
        return lot < self._slow_shares[lane]

    def _length(self, least_rtts: float, octaves: int) -> int:
        # A power with a fractional exponent could differ in its last bit from one machine to the next.
        octave = 1 << int(self._random() * octaves)
        return int(self._rtt * least_rtts * octave * (1 + self._random()))
