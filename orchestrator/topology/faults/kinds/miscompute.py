"""`miscompute`: silent data corruption. A switch's engine gets one result wrong, under a valid CRC."""

from __future__ import annotations

from collections.abc import Mapping

from fabriclab.core.errors import ConfigError
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.management import Miscompute
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target, Trigger
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class MiscomputeResult(Fault):
    key = "miscompute"
    order = 11
    help = "Makes the engine of each of these switches get its next result wrong."
    names = Target.DEVICES
    can_last = False
    effect = Effect.MOMENT
    least_fidelity = Fidelity.FULL
    trigger = Trigger.TRAFFIC

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        for device in self.devices:
            switch = switches.get(wiring.address_of(device))
            if switch is None or not switch.reduce_slots:
                name = wiring.device_name(device)
                raise ConfigError(f"{name} has no engine; name a switch with reduce_slots")

    def act(self, fabric: RunningFabric) -> None:
        for device in self.devices:
            fabric.order(device, Miscompute(fabric.fault_number))

    def longest_outage(self) -> None:
        return None

    def why_never_fired(self, end: int) -> str:
        return "that engine gave no result from then on"
