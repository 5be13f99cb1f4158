"""`upgrade`: rolls a firmware version over NICs and switches, a batch at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import PlainValidator, ValidatorFunctionWrapHandler, WrapValidator

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.core.units import NEVER, US
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.settings import SwitchSettings
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.files.validation import ABSENT, Time, counted
from fabriclab.orchestrator.topology.faults.fault import Effect, Fault, Target
from fabriclab.orchestrator.topology.faults.keys import FaultKeys, WrittenFault
from fabriclab.orchestrator.topology.faults.running_fabric import RunningFabric
from fabriclab.orchestrator.topology.firmware.rollout_plan import RolloutPlan
from fabriclab.orchestrator.topology.keys.device_keys import Version
from fabriclab.orchestrator.topology.keys.firmware_keys import LatencyTarget, Signature
from fabriclab.orchestrator.topology.keys.patterns import match_devices

_MOST_DEVICES = 10**6


def _parse_canary(value: object) -> int | list[str]:
    if isinstance(value, bool):
        return 1 if value else 0
    if isinstance(value, list):
        return list(map(str, value))
    if isinstance(value, str) and not value.strip()[:1].isdecimal():
        return [value]
    return whole_number(value, 0, _MOST_DEVICES)


def _keep_a_path(value: object, as_signature: ValidatorFunctionWrapHandler) -> Any:
    """Loading puts the signature in place of the path. A path is left only where no file may be opened."""
    if not isinstance(value, str | dict):
        raise ConfigError("expected the path of an image, such as spine-2.11.bin")
    return value if isinstance(value, str) else as_signature(value)


class UpgradeKeys(FaultKeys):
    firmware: Version = ABSENT
    """upgrade: the version to install, in quotes: '2.11'."""
    batch: Annotated[int, counted(1, _MOST_DEVICES)] = 1
    """upgrade: how many devices reboot together."""
    reboot: Time = 50 * US
    """upgrade: how long a device is dead for. By default 50us."""
    canary: Annotated[
        int | list[str], PlainValidator(_parse_canary, json_schema_input_type=bool | int | str | list[str])
    ] = 0
    """upgrade: how many devices go first, or which."""
    slo: LatencyTarget = ABSENT
    image: Annotated[Signature, WrapValidator(_keep_a_path, json_schema_input_type=str | Signature)] = ABSENT
    """upgrade: a file that 'fabriclab sign' has signed."""


class Upgrade(Fault):
    key = "upgrade"
    order = 22
    help = "Rolls `firmware` over these NICs and switches in batches: drains, reboots and checks each."
    needs = ("firmware",)
    takes = ("batch", "reboot", "canary", "slo", "image")
    toggles = ("drain",)
    example = "upgrade=spine*,firmware=2.11,batch=1,reboot=50us"
    names = Target.DEVICES
    can_last = True
    effect = Effect.SLOWDOWN
    least_fidelity = Fidelity.FLOW
    kills_devices = True
    instead_of_wall = "a rollout ends by itself, and fault --clear stops it"

    entry: UpgradeKeys

    @classmethod
    def read(cls, written: WrittenFault, wiring: Wiring, switches: Mapping[int, SwitchSettings]) -> Self:
        named = super().read(written, wiring, switches)
        entry = named.entry
        addresses = _addresses_in_order(named.patterns, wiring)
        canary: int | list[int]
        if isinstance(entry.canary, int):
            canary = entry.canary
            if canary > len(addresses):
                raise written.error("canary", problem=f"is more than the {len(addresses)} that are upgraded")
        else:
            with written.at("canary"):
                canary = _addresses_in_order(entry.canary, wiring)
            if strangers := set(canary).difference(addresses):
                problem = f"{wiring.names[min(strangers)]} is not among those to upgrade; name one that is"
                raise written.error("canary", problem=problem)
        plan = RolloutPlan(
            firmware=entry.firmware,
            addresses=addresses,
            canary=canary,
            batch_size=entry.batch,
            reboot=entry.reboot,
            drains=entry.given().get("drain", True),
            target=entry.slo,
            image=entry.image,
        )
        return replace(named, devices=sorted(map(wiring.device_number, addresses)), rollout=plan)

    @classmethod
    def check_keys(cls, written: WrittenFault) -> None:
        super().check_keys(written)
        assert isinstance(written.entry, UpgradeKeys)
        if written.entry.standing:
            problem = "does not go with upgrade; a version from before the job belongs under 'devices'"
            raise written.error("standing", problem=problem)
        if not written.entry.reboot:
            raise written.error("reboot", problem="must be longer than 0; try 50us")

    def act(self, fabric: RunningFabric) -> None:
        assert self.rollout
        fabric.roll_out(self.rollout)

    def undo(self, fabric: RunningFabric) -> None:
        """The rollout sees that it is cancelled. It brings back what is rebooting, and begins no more."""

    @property
    def lasts_for_good(self) -> bool:
        return False

    def longest_outage(self) -> int:
        return NEVER

    def __str__(self) -> str:
        return f"{super().__str__()} to {self.entry.firmware}"


def _addresses_in_order(patterns: list[str], wiring: Wiring) -> list[int]:
    """Pattern by pattern. An xPU has no firmware here, and stands for its NICs."""
    matches = (sorted(wiring.addresses_of(match_devices(wiring, [pattern]))) for pattern in patterns)
    return list(dict.fromkeys(address for addresses in matches for address in addresses))
