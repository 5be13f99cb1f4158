"""The version that each device runs now, and what follows from a change: the matrix and the releases act."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.faults.device_state import DeviceStates
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind
from fabriclab.orchestrator.topology.firmware.compatibility import Ruling
from fabriclab.orchestrator.topology.firmware.fleet import Versions
from fabriclab.orchestrator.topology.loading.load import Topology


class FirmwareState:
    # Called with the addresses of all the switches whose engines the matrix now forbids.
    on_engines_barred: Callable[[Collection[int]], None]

    def __init__(
        self, topology: Topology, control_queue: ControlQueue, links: LinkStates, device_states: DeviceStates
    ) -> None:
        self.fleet = topology.fleet
        # Both are replaced and never changed, since a cluster reads them from another thread.
        self.versions: Versions = topology.fleet.versions
        self.ruling = topology.survey.ruling
        self._topology = topology
        self._wiring = topology.wiring
        self._control_queue = control_queue
        self._links = links
        self._device_states = device_states

    def install(self, versions: Mapping[int, str | None]) -> None:
        """Call it while these devices are dead. None puts a device back to stating no version."""
        fleet = self.fleet
        before = self.ruling
        self.versions = {address: each for address, each in {**self.versions, **versions}.items() if each}
        self.ruling = fleet.ruling(self.versions)
        self._note_changes(before, rebooted=versions)
        # A rule is about the two ends of a cable, so no other cable's settings can have changed.
        for channel in sorted(fleet.channels_at(versions)):
            link = fleet.link(channel, self.versions, self.ruling)
            # A port that was built without a replay buffer gains none.
            has_retry = link.retry and self._topology.links[channel].retry
            self._links.set_own_settings(channel, replace(link, retry=has_retry))
        for address in filter(self._wiring.is_switch, versions):
            switch = fleet.switch(address, self.versions, self.ruling)
            slots = self._topology.switches[address].reduce_slots
            self._device_states.set_own_settings(address, replace(switch, reduce_slots=slots))
        self._links.set_shut(fleet.shut_channels(self.ruling))
        if self.ruling.without_engine != before.without_engine:
            # Those that bring-up forbade are in no tree anyway, and get theirs only with the next job.
            self.on_engines_barred(self.ruling.without_engine - self._topology.survey.ruling.without_engine)

    def _note_changes(self, before: Ruling, rebooted: Collection[int]) -> None:
        note = self._control_queue.note
        names = self._wiring.names
        after = self.ruling
        for address, why in after.quarantined.items():
            if address in rebooted or address not in before.quarantined:
                note(BringUpKind.QUARANTINED, f"{names[address]}, for {why}", where=names[address])
        for (address, rule), what in after.degraded.items():
            if address in rebooted or (address, rule) not in before.degraded:
                note(BringUpKind.DEGRADED, what, where=names[address])
        for address in sorted(_restricted(before) - _restricted(after)):
            note(EventKind.ADMITTED, f"{names[address]} now passes the matrix", where=names[address])


def _restricted(ruling: Ruling) -> set[int]:
    return {*ruling.quarantined, *(address for address, _ in ruling.degraded)}
