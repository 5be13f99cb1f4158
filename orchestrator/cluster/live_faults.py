"""Live faults: those injected into a standing cluster. A lasting one holds through job after job."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.topology.faults.entries import LASTING, Fault, resolve_fault
from fabriclab.orchestrator.topology.keys.optics import amended
from fabriclab.orchestrator.topology.keys.schema import FaultEntry
from fabriclab.orchestrator.topology.loading.load import Topology

_WHEN = ("at", "step", "after")
_MENDED_BY_UP = ("down", "partition", "blackhole")
_MAX_IN_FORCE = 1000


@dataclass(eq=False)
class LiveFault:
    written: dict[str, Any]
    fault: Fault
    # On the monotonic clock.
    ends_at: float = math.inf
    # Its place among the faults of the job that is running.
    number: int | None = None

    @property
    def waits_for_a_job(self) -> bool:
        return any(key in self.written for key in _WHEN) or self.fault.kind in ("drop", "miscompute")

    @property
    def lasts(self) -> bool:
        return _lasts(self.fault)


def _lasts(fault: Fault) -> bool:
    entry = fault.entry
    return fault.kind in LASTING and (not entry.duration or (bool(entry.every) and not entry.times))


def read_live(document: Document, topology: Topology, wall_seconds: float | None) -> LiveFault:
    written = document.data
    if wall_seconds and isinstance(written, dict) and "flap" in written and "duration" not in written:
        written["down"] = written.pop("flap")
    live = LiveFault(
        written,
        resolve_fault(validate(FaultEntry, document), topology.wiring, topology.switches, document, ()),
    )
    for key in ("standing", "until"):
        if key in written:
            raise document.error((key,), "is not for a live fault; use duration or --wall")
    if wall_seconds and not live.lasts:
        mend = "stop its process instead" if live.fault.kind == "pause" else "leave one out"
        raise ConfigError(f"--wall: is for a fault that would otherwise last for good; {mend}")
    # The clock's windows and the host links were worked out from the links as they are.
    for link in (topology.links[channel] for channel in live.fault.channels):
        changed = amended(link, live.fault.changes)
        if changed.rate > link.rate or changed.flight < link.flight:
            raise document.error(("set",), "a live fault cannot make a link faster; use submit --set")
    live.ends_at = time.monotonic() + (wall_seconds or math.inf)
    return live


class LiveFaults:
    def __init__(self, topology: Topology) -> None:
        self.in_force: list[LiveFault] = []
        # Those that wait for their time or step in the running job, or else in the next.
        self.armed: list[LiveFault] = []
        # Those of the cluster's own topology that hold from the start of every job to its end.
        self.built_in = [
            fault
            for fault in topology.faults
            if _lasts(fault)
            and not any((fault.entry.at, fault.entry.step, fault.entry.after, fault.entry.until))
        ]
        self._topology = topology
        self._wiring = topology.wiring

    def require_room(self) -> None:
        if len(self.in_force) + len(self.armed) >= _MAX_IN_FORCE:
            raise ConfigError(
                f"{_MAX_IN_FORCE:,} live faults are in force already; end them with fault --clear"
            )

    def built_in_against(self, mend: Fault) -> Fault | None:
        """The one that would undo this `up` or `restart` as the next job starts."""
        kinds = {"up": _MENDED_BY_UP, "restart": ("kill",)}.get(mend.kind, ())
        devices = self._wiring.with_partners(mend.devices)
        channels = set(mend.channels)
        for fault in self.built_in:
            if fault.kind in kinds and (devices & set(fault.devices) or channels & set(fault.channels)):
                return fault
        return None

    def take_effect(self, live: LiveFault) -> None:
        fault = live.fault
        if fault.kind == "up":
            self._mend(_MENDED_BY_UP, set(fault.channels), ())
        elif fault.kind == "restart" or (fault.kind == "kill" and fault.entry.duration):
            self._mend(("kill",), (), self._wiring.with_partners(fault.devices))
        elif live.lasts:
            self.in_force.append(live)

    def _mend(self, kinds: tuple[str, ...], channels: Collection[int], devices: Collection[int]) -> None:
        for live in [each for each in self.in_force if each.fault.kind in kinds]:
            fault = live.fault
            wiring = self._wiring
            left = [
                wiring.channel_name(each, exactly=True) for each in fault.channels if each not in channels
            ]
            left += [wiring.device_name(each) for each in fault.devices if each not in devices]
            if not left:
                self.in_force.remove(live)
            elif len(left) < len(fault.channels) + len(fault.devices):
                rest = read_live(
                    Document.of({"down" if fault.kind == "partition" else fault.kind: left}, "fault"),
                    self._topology,
                    None,
                )
                live.written = rest.written
                live.fault = rest.fault

    def for_next_job(self) -> Iterator[tuple[LiveFault, dict[str, Any]]]:
        for live in self.in_force:
            yield (
                live,
                {**{key: value for key, value in live.written.items() if key not in _WHEN}, "standing": True},
            )
        for live in self.armed:
            yield live, dict(live.written)

    def remove(self, live: LiveFault) -> None:
        (self.in_force if live in self.in_force else self.armed).remove(live)

    @property
    def next_end(self) -> float:
        return min((live.ends_at for live in self.in_force + self.armed), default=math.inf)

    def killed(self) -> set[int]:
        """The devices that were named, without their partners."""
        return {
            device for live in self.in_force[:] if live.fault.kind == "kill" for device in live.fault.devices
        }

    def dead(self) -> set[int]:
        """As the next job will find them."""
        built_in = (device for fault in self.built_in if fault.kind == "kill" for device in fault.devices)
        return self._wiring.with_partners(self.killed().union(built_in))

    def cable_states(self, *, with_built_in: bool) -> dict[int, str]:
        """Those that are not simply up."""
        words = {
            "partition": "down",
            "degrade": "degraded",
            "blackhole": "black hole",
            "flap": "flapping",
            "fail": "failing",
        }
        faults = self.built_in * with_built_in + [live.fault for live in self.in_force[:]]
        states = {c >> 1: words.get(fault.kind, "down") for fault in faults for c in fault.channels}
        return dict(sorted(states.items()))
