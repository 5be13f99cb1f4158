"""`degrade`: a link stays up, but with other settings, such as a loss rate or a lower speed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from fabriclab.model.fidelity import Fidelity
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.validation import ABSENT
from fabriclab.orchestrator.topology.faults.fault import CableState, Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.keys import FaultKeys, WrittenFault
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric
from fabriclab.orchestrator.topology.keys.host_links import require_host_link_keys
from fabriclab.orchestrator.topology.keys.sections import LinkKeys

# Buffers are sized from these before the job, and training is over by then.
_FIXED_LINK_KEYS = (
    "retry",
    "replay_buffer",
    "flow_control",
    "headroom",
    "credits",
    "training",
    "training_failure",
)


class DegradeKeys(FaultKeys):
    set: LinkKeys = ABSENT


class Degrade(Fault):
    key = "degrade"
    order = 4
    help = "Changes these links' keys to `set`, for `duration` or for good."
    needs = ("set",)
    takes = ("duration",)
    names = Target.LINKS
    can_last = True
    effect = Effect.SLOWDOWN
    least_fidelity = Fidelity.FLOW
    hits_host_links = True
    cable_state = CableState.DEGRADED

    entry: DegradeKeys

    @classmethod
    def check_keys(cls, written: WrittenFault) -> None:
        super().check_keys(written)
        assert isinstance(written.entry, DegradeKeys)
        changes = written.entry.set.given()
        for key in _FIXED_LINK_KEYS:
            if key in changes:
                raise written.error("set", key, problem="cannot change during a job; put it under overrides")
        if not changes:
            raise written.error("set", problem="is empty; give link keys, such as {loss: 0.05}")

    def check_matches(self, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> None:
        if self.host_channels:
            require_host_link_keys(self.changes)

    @cached_property
    def changes(self) -> Mapping[str, Any]:
        return self.entry.set.given()

    def act(self, fabric: RunningFabric) -> None:
        fabric.apply_changes(self.all_channels)

    def undo(self, fabric: RunningFabric) -> None:
        fabric.undo_changes(self.all_channels)

    def longest_outage(self) -> int:
        return self.span
