"""`undrain`: a drained part goes back into use, whichever fault drained it."""

from __future__ import annotations

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.drained_parts import match_parts
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target, Trigger
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Undrain(Fault):
    key = "undrain"
    order = 21
    help = "Puts these drained links, NICs or switches back into use, with no frame lost."
    example = "undrain=spine0,at=200us"
    names = Target.LINKS_OR_DEVICES
    can_last = False
    effect = Effect.MOMENT
    least_fidelity = Fidelity.FLOW
    is_repair = True
    trigger = Trigger.CONSENT
    undrains = True

    @classmethod
    def match(cls, patterns: list[str], wiring: Wiring) -> tuple[list[int], list[int]]:
        return match_parts(*super().match(patterns, wiring), wiring)

    def act(self, fabric: RunningFabric) -> None:
        if not fabric.is_any_drained(self.channels, self.devices):
            fabric.schedule.note_refused(f"{self.target} was not drained")
            return
        fabric.schedule.note_fired(str(self))
        fabric.undrain(self.channels, self.devices, for_all=True)

    def longest_outage(self) -> None:
        return None
