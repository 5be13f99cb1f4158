"""`pause`: a device hangs for a while, as under SIGSTOP, and then carries on with nothing lost."""

from __future__ import annotations

from fabriclab.core.units import MAX_TIME
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.management import Pause
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class PauseDevice(Fault):
    key = "pause"
    order = 10
    help = "Makes these devices' events wait for `duration`."
    needs = ("duration",)
    names = Target.DEVICES
    can_last = False
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    instead_of_wall = "stop its process instead"

    def act(self, fabric: RunningFabric) -> None:
        """The device resumes by itself, so there is nothing to undo."""
        for device in self.devices:
            fabric.order(device, Pause(min(self.entry.duration, MAX_TIME)))

    def longest_outage(self) -> int:
        return self.span
