"""`flap`: a link goes down and comes back, once or again and again."""

from __future__ import annotations

from typing import Any

from fabriclab.model.fidelity import Fidelity
from fabriclab.orchestrator.topology.faults.fault import CableState, Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.kinds.down import Down
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Flap(Fault):
    key = "flap"
    order = 3
    help = "Takes these links down for `duration`."
    needs = ("duration",)
    names = Target.LINKS
    can_last = True
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    hits_host_links = True
    cable_state = CableState.FLAPPING

    def act(self, fabric: RunningFabric) -> None:
        fabric.hold_down(self.all_channels)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.release(self.all_channels)

    def longest_outage(self) -> int:
        return self.span

    @classmethod
    def for_wall_time(cls, written: dict[str, Any]) -> None:
        """With no duration of its own, the link is simply down until the wall time is over."""
        if "duration" not in written:
            written[Down.key] = written.pop(cls.key)
