"""`drop`: one chosen frame is lost."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

from fabriclab.core.errors import ConfigError
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.management import DropFrame
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.validation import counted
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target, Trigger
from fabriclab.orchestrator.topology.faults.keys import FaultKeys
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric


class DropKeys(FaultKeys):
    nth: Annotated[int, counted(1, 10**12)] = 1
    """drop: counting every frame from `at` on, from 1."""


class Drop(Fault):
    key = "drop"
    order = 5
    help = "Loses the `nth` frame in one direction, such as nic0->sw0."
    takes = ("nth",)
    names = Target.LINKS
    can_last = False
    effect = Effect.MOMENT
    least_fidelity = Fidelity.TIMING
    trigger = Trigger.TRAFFIC
    # It may hit one of the acknowledgements that follow the job's end.
    may_fire_after_the_job = True

    entry: DropKeys

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        if not all("->" in pattern for pattern in self.patterns):
            example = wiring.channel_name(self.channels[0])
            raise ConfigError(f"name one direction, as in '{example}' (a shell needs the quotes)")

    def act(self, fabric: RunningFabric) -> None:
        for channel in self.channels:
            sender = fabric.wiring.device_number(fabric.wiring.sender(channel))
            fabric.order(sender, DropFrame(channel=channel, nth=self.entry.nth, fault=fabric.fault_number))

    def longest_outage(self) -> None:
        return None

    def why_never_fired(self, end: int) -> str:
        return f"fewer than {self.entry.nth} frames passed"
