"""`down`: a link loses its light, as when its cable is pulled."""

from __future__ import annotations

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, StandingState, Target
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Down(Fault):
    key = "down"
    order = 1
    help = "Cuts these links."
    names = Target.LINKS
    can_last = True
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    hits_host_links = True
    is_ended_by_up = True

    def act(self, fabric: RunningFabric) -> None:
        fabric.hold_down(self.all_channels)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.release(self.all_channels)

    def stand(self, state: StandingState, wiring: Wiring) -> None:
        state.cut_channels.update(self.channels)

    def longest_outage(self) -> int:
        return self.span
