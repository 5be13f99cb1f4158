"""Virtual lanes, which keep a lossless fabric with cycles in its wiring from deadlocking.

On a lossless link a frame keeps its buffer until the next hop has room. If routes make buffers wait for each
other in a cycle, as they do round a torus, all of them can fill and none ever drains. Up*/down* routing
avoids that by forbidding every valley: a hop down to a lower address that is followed by a hop up. A cycle
always has a valley, at its lowest address. But on a torus or a mesh that rule would forbid many of the
shortest paths.

So valleys are allowed here, and a frame changes to the next lane at each. Every lane has its own queues and
its own flow control. Within one lane a path's addresses rise and then fall, so no lane has a cycle. Frames
only ever move to a higher lane, so no cycle runs through several lanes either.

To ports and queues, a lane is just a further set of classes: with n classes of data, class c in lane l has
the number c + l * n. A frame that meets a valley in the last lane stays there, and only the watchdog protects
it.
"""

from __future__ import annotations

from fabriclab.model.device import NetworkContext
from fabriclab.model.frames import DATA_CLASS, Frame
from fabriclab.model.settings import SwitchPlan


class VirtualLanes:
    def __init__(self, plan: SwitchPlan, context: NetworkContext) -> None:
        self._classes = len(context.fabric.classes)
        self._first_of_last_lane = DATA_CLASS + self._classes * (context.network.lanes - 1)
        self._upward_ports = {
            index for index, port in enumerate(plan.ports) if port.far_address > plan.address
        }

    def change_at_valley(self, frame: Frame, in_port: int, out_port: int) -> None:
        is_valley = in_port in self._upward_ports and out_port in self._upward_ports
        if is_valley and DATA_CLASS <= frame.traffic_class < self._first_of_last_lane:
            frame.traffic_class += self._classes


def in_every_lane(traffic_class: int, context: NetworkContext) -> list[int]:
    """The numbers that a class of data has, lane by lane."""
    return [traffic_class + lane * len(context.fabric.classes) for lane in range(context.network.lanes)]
