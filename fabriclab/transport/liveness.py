"""When a sender gives its peer up. A connection is alive while its data moves, or is only waiting its turn.

Answers to probes do not show that: they are short, so they pass a link that loses every full frame, and they
wait in the data's own class, so they starve with it. When the oldest frame has been unacknowledged for a
quarter of `transport.give_up`, the sender therefore checks the path. A path check is as long as the missing
frames, and travels with the acknowledgements, ahead of all data.

    Probes       Path checks              The trouble is                  The sender
    answered     answered                 congestion                      waits
    answered     lost                     loss of long frames             gives up
    unanswered   answered, and marked     a class with higher priority    waits
    unanswered   lost, or not marked      a cut, or a pause for ever      gives up

A switch marks a check while it serves a higher priority in place of the connection's class.
"""

from __future__ import annotations

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import DATA_CLASS
from fabriclab.transport.connection import Connection

# `give_up` is divided by these: for when checks start, and for how far apart they are.
_FIRST_CHECK_DIVISOR = 4
_CHECK_INTERVAL_DIVISOR = 32


class Liveness:
    __slots__ = ("_context", "_may_starve", "_next_check_at", "_with_engine", "heard_at", "moved_at")

    def __init__(self, context: NetworkContext, connection: Connection) -> None:
        # When the data's class last brought an answer, or was found to be starved.
        self.heard_at = 0
        # When the oldest frame was last acknowledged, or a path check got through.
        self.moved_at = 0
        self._context = context
        self._with_engine = connection.with_engine
        self._next_check_at = 0
        classes = context.fabric.classes
        own = classes[connection.traffic_class - DATA_CLASS]
        self._may_starve = any(other.priority > own.priority for other in classes)

    @property
    def give_up_ps(self) -> int:
        """An engine is given up on sooner, since the hosts that stand in for it may wait as long again."""
        return self._context.give_up // 2 if self._with_engine else self._context.give_up

    @property
    def stalled_since(self) -> int:
        """The connection must both hear from its peer and move, so the earlier of the two counts."""
        return min(self.heard_at, self.moved_at)

    def start(self, now: int) -> None:
        """Called when an idle connection starts to wait for its peer."""
        self.heard_at = now
        self.moved_at = now

    def takes_check(self, now: int) -> bool:
        """Whether a path check is due. If so, the caller sends one."""
        first_check_at = self.stalled_since + self.give_up_ps // _FIRST_CHECK_DIVISOR
        if now < max(first_check_at, self._next_check_at):
            return False
        # No answer to a check could save a connection that is silent in the highest class.
        if not self._may_starve and self.heard_at <= self.moved_at:
            return False
        self._next_check_at = now + self.give_up_ps // _CHECK_INTERVAL_DIVISOR
        return True

    def on_check_answered(self, now: int, *, is_starved: bool) -> None:
        self.moved_at = now
        if is_starved:
            self.heard_at = now
