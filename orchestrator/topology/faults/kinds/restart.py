"""`restart`: a device reboots in no time, and comes back with empty state."""

from __future__ import annotations

from functools import partial

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, StandingState, Target
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class Restart(Fault):
    key = "restart"
    order = 9
    help = "Starts these devices afresh, killing any that is alive first, or revives the manager."
    names = Target.DEVICES
    can_last = False
    effect = Effect.MOMENT
    least_fidelity = Fidelity.FLOW
    kills_devices = True
    may_hit_manager = True
    is_repair = True

    def act(self, fabric: RunningFabric) -> None:
        if self.hits_manager:
            fabric.restart_manager()
        if not self.devices:
            return
        fabric.kill(self.devices)
        # The kill may bring a crashed worker to light, which must be dealt with before devices start on it.
        fabric.schedule.in_next_round(partial(fabric.restart, self.devices))

    @property
    def restarted_devices(self) -> list[int]:
        return self.devices

    def stand(self, state: StandingState, wiring: Wiring) -> None:
        state.dead_addresses.difference_update(wiring.addresses_of(self.devices))

    def longest_outage(self) -> int:
        """The device is back at once, but its links still have to retrain."""
        return 0
