"""`up`: a link is repaired, whatever cut it or made it a black hole."""

from __future__ import annotations

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, StandingState, Target
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Up(Fault):
    key = "up"
    order = 2
    help = "Mends these links."
    names = Target.LINKS
    can_last = False
    effect = Effect.MOMENT
    least_fidelity = Fidelity.FLOW
    hits_host_links = True
    is_repair = True

    def act(self, fabric: RunningFabric) -> None:
        fabric.repair(self.all_channels)

    @property
    def repaired_channels(self) -> list[int]:
        return self.all_channels

    def stand(self, state: StandingState, wiring: Wiring) -> None:
        for channel in self.channels:
            state.cut_channels.discard(channel)
            earlier = state.changed_by.get(channel, [])
            state.changed_by[channel] = [fault for fault in earlier if not fault.is_ended_by_up]

    def longest_outage(self) -> None:
        return None
