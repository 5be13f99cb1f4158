"""`partition`: some devices are cut off from the rest, and can still reach each other."""

from __future__ import annotations

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, StandingState, Target
from fabriclab.orchestrator.topology.faults.kinds.down import Down
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Partition(Fault):
    key = "partition"
    order = 7
    help = "Cuts every cable between these devices and the rest."
    takes = ("duration",)
    names = Target.DEVICES
    can_last = True
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    hits_cables_of_devices = True
    is_ended_by_up = True

    @classmethod
    def cables_hit(cls, addresses: set[int], wiring: Wiring) -> list[int]:
        cables = super().cables_hit(addresses, wiring)
        return [cable for cable in cables if not addresses.issuperset(wiring.ends(cable))]

    def act(self, fabric: RunningFabric) -> None:
        fabric.hold_down(self.channels)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.release(self.channels)

    def stand(self, state: StandingState, wiring: Wiring) -> None:
        state.cut_channels.update(self.channels)

    def longest_outage(self) -> int:
        return self.span

    @property
    def key_of_remainder(self) -> str:
        """Once some of its cables are repaired, the rest part no set of devices, and are merely down."""
        return Down.key
