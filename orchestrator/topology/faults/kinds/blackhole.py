"""`blackhole`: a link loses every frame while its ports keep their light, so no port reports it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fabriclab.model.fidelity import Fidelity
from fabriclab.orchestrator.topology.faults.fault import CableState, Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Blackhole(Fault):
    key = "blackhole"
    order = 6
    help = "Makes these links, or all links of these switches, lose every frame while their ports stay up."
    takes = ("duration",)
    names = Target.LINKS_OR_DEVICES
    can_last = True
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    hits_cables_of_devices = True
    is_ended_by_up = True
    cable_state = CableState.BLACK_HOLE

    @property
    def changes(self) -> Mapping[str, Any]:
        return {"loss": 1.0}

    def act(self, fabric: RunningFabric) -> None:
        fabric.apply_changes(self.channels)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.undo_changes(self.channels)

    def longest_outage(self) -> int:
        return self.span
