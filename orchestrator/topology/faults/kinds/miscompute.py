"""`miscompute`: silent data corruption. An engine or an xPU gets one result wrong, under a valid CRC."""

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
    help = "Makes each of these xPUs, or the engine of each of these switches, get its next result wrong."
    names = Target.DEVICES
    can_last = False
    effect = Effect.MOMENT
    least_fidelity = Fidelity.FULL
    trigger = Trigger.TRAFFIC
    spoils_results = True

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        for device in self.devices:
            switch = switches.get(wiring.address_of(device))
            if not wiring.is_xpu(device) and not (switch and switch.reduce_slots):
                name = wiring.device_name(device)
                raise ConfigError(f"{name} has no engine; name an xPU, or a switch with reduce_slots")

    def act(self, fabric: RunningFabric) -> None:
        for device in self.devices:
            fabric.order(device, Miscompute(fabric.fault_number))

    def longest_outage(self) -> None:
        return None

    def why_never_fired(self, end: int) -> str:
        return (
            "it gave no result from then on; an xPU adds only under an algorithm of the hosts, such as ring"
        )
