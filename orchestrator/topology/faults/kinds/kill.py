"""`kill`: a device dies and loses its state, as under SIGKILL.

An xPU takes its NICs with it. A NIC takes its xPU with it only if that has no other. The manager only
stops acting, as `control.manager_life` explains.
"""

from __future__ import annotations

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, StandingState, Target
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Kill(Fault):
    key = "kill"
    order = 8
    help = "Kills these devices, or the manager. With `duration`, they are restarted after it."
    takes = ("duration",)
    names = Target.DEVICES
    can_last = True
    effect = Effect.OUTAGE
    least_fidelity = Fidelity.FLOW
    kills_devices = True
    may_hit_manager = True

    def act(self, fabric: RunningFabric) -> None:
        if self.hits_manager:
            fabric.kill_manager()
        if self.devices:
            fabric.kill(self.devices)

    def undo(self, fabric: RunningFabric) -> None:
        if self.hits_manager:
            fabric.restart_manager()
        if not fabric.schedule.is_job_over:
            fabric.restart(self.devices)

    @property
    def dead_devices(self) -> list[int]:
        return self.devices

    @property
    def restarted_devices(self) -> list[int]:
        return self.devices if self.entry.duration else []

    def stand(self, state: StandingState, wiring: Wiring) -> None:
        state.dead_addresses.update(wiring.addresses_of(self.devices))

    def longest_outage(self) -> int:
        return self.span
