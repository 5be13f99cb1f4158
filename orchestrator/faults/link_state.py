"""The true state of every link, and the commands that make its ends act accordingly."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from fabriclab.core.units import NEVER
from fabriclab.link.fec import frame_loss
from fabriclab.model.management import LinkCommand, SetFarEnd, SetLink, SetLinkUp
from fabriclab.model.settings import LinkSettings
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import FAULT_ENDS, ControlQueue
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, amended
from fabriclab.orchestrator.topology.loading.load import Topology


class LinkStates:
    # Told a cable, and whether a port has just lost its light, whenever one of its directions changes.
    on_change: Callable[[int, bool], None]

    def __init__(self, topology: Topology, control_queue: ControlQueue, devices: Devices) -> None:
        self._topology = topology
        self._wiring = topology.wiring
        self._control_queue = control_queue
        self._devices = devices
        # Per channel: the faults that hold it down, and the changes to it by fault, oldest first.
        self._holders: dict[int, set[Hashable]] = {}
        self._changes: dict[int, dict[int, Mapping[str, Any]]] = {}
        self._dead: set[int] = set()
        # Bring-up has left these out of service, and no fault or mend changes that.
        self._shut = frozenset(topology.survey.shut_channels)
        self._dark = set(self._shut)
        self._trained_at: dict[int, int] = {}
        self._died_at = dict.fromkeys(self._shut, -NEVER)
        self._hopeless = {channel for channel, link in enumerate(topology.links) if _is_hopeless(link)}
        self._known_storms: set[int] = set()
        self._losing_full_frames = {
            channel for channel, link in enumerate(topology.links) if self._loses_full_frames(link)
        }

    def start(self) -> None:
        for channel in sorted(self._shut):
            self.order(self._wiring.receiver(channel), SetLinkUp(channel, False))

    def dead_channels(self) -> frozenset[int]:
        """Those that let nothing through just now."""
        return frozenset(self._dark | self._hopeless)

    def dead_since(self, time: int) -> list[int]:
        """Those that have let nothing through since then."""
        return [channel for channel in self.dead_channels() if self._died_at.get(channel, 0) <= time]

    def cable_states(self) -> dict[int, str]:
        """Those that are not simply up. Another thread may ask."""
        changed = [channel for channel, changes in list(self._changes.items()) if changes]
        states = (("degraded", changed), ("black hole", set(self._hopeless)), ("down", set(self._dark)))
        return {channel >> 1: state for state, channels in states for channel in channels}

    def is_dark(self, cable: int) -> bool:
        return 2 * cable in self._dark or 2 * cable + 1 in self._dark

    def silent_cables(self) -> dict[int, str]:
        """Those that data cannot cross in some direction, though no port shows it, each with what it does."""
        silent = {channel >> 1: "loses most full frames" for channel in self._losing_full_frames}
        silent |= {channel >> 1: "is stuck in a storm of pauses" for channel in self._known_storms}
        return silent | {channel >> 1: "loses every frame" for channel in self._hopeless}

    def on_watchdog_trip(self, channel: int) -> bool:
        """Whether a storm is what holds this channel back. It shows nowhere until the watchdog trips."""
        is_storm = self._settings(channel ^ 1).storm
        if is_storm:
            self._known_storms.add(channel ^ 1)
        return is_storm

    def hold_down(self, channel: int, holder: Hashable) -> None:
        self._holders.setdefault(channel, set()).add(holder)
        self._update(channel)

    def release(self, channel: int, holder: Hashable | None) -> None:
        """None stands for every holder."""
        holders = self._holders.get(channel, set())
        holders -= holders if holder is None else {holder}
        self._update(channel)

    def change(self, channel: int, fault: int, changes: Mapping[str, Any] | None) -> None:
        """None undoes that fault's changes."""
        active = self._changes.setdefault(channel, {})
        if changes:
            active[fault] = changes
        elif not active.pop(fault, None):
            return
        link = self._settings(channel)
        self.order(self._wiring.sender(channel), SetLink(channel, link))
        if _is_hopeless(link) != (channel in self._hopeless):
            self._note_change(channel)
            self._hopeless ^= {channel}
            self.on_change(channel >> 1, False)
        if channel in self._known_storms and not link.storm:
            self._known_storms.remove(channel)
            self.on_change(channel >> 1, False)
        if self._loses_full_frames(link) != (channel in self._losing_full_frames):
            self._losing_full_frames ^= {channel}
            self.on_change(channel >> 1, False)

    def on_death(self, address: int) -> None:
        self._dead.add(address)
        self._tell_far_ends(address)

    def on_restart(self, address: int) -> None:
        self._dead.remove(address)
        for channel in self._wiring.channels_from(address):
            self.order(address, SetFarEnd(channel, self._wiring.receiver(channel) not in self._dead))
            self.order(address, SetLinkUp(channel ^ 1, False))
            if self._changes.get(channel):
                self.order(address, SetLink(channel, self._settings(channel)))
        self._tell_far_ends(address)

    def _tell_far_ends(self, address: int) -> None:
        for channel in self._wiring.channels_from(address):
            self.order(self._wiring.receiver(channel), SetFarEnd(channel ^ 1, address not in self._dead))
            self._update(channel)
            self._update(channel ^ 1)

    def order(self, address: int, command: LinkCommand) -> None:
        self._devices.order(self._wiring.device_number(address), command)

    def _update(self, channel: int) -> None:
        control_queue = self._control_queue
        is_held = channel in self._shut or self._holders.get(channel)
        if is_held or not self._dead.isdisjoint(self._wiring.ends(channel >> 1)):
            self._trained_at.pop(channel, None)
            self._set_dark(channel, True)
        elif channel in self._dark:
            if channel not in self._trained_at:
                self._trained_at[channel] = control_queue.now + self._settings(channel).retrain
                if self._trained_at[channel] > control_queue.now:
                    control_queue.at(self._trained_at[channel], FAULT_ENDS, partial(self._update, channel))
            self._set_dark(channel, control_queue.now < self._trained_at[channel])

    def _set_dark(self, channel: int, dark: bool) -> None:
        if dark != (channel in self._dark):
            cable_goes_dark = not self.is_dark(channel >> 1)
            self._note_change(channel)
            self._dark ^= {channel}
            self.order(self._wiring.receiver(channel), SetLinkUp(channel, not dark))
            self.on_change(channel >> 1, cable_goes_dark)

    def _note_change(self, channel: int) -> None:
        if channel not in self._dark and channel not in self._hopeless:
            self._died_at[channel] = self._control_queue.now

    def _loses_full_frames(self, link: LinkSettings) -> bool:
        size = self._topology.keys.transport.full_frame
        return link.ber > 0 and frame_loss(link.fec, link.ber, size) > WORST_USABLE_LOSS

    def _settings(self, channel: int) -> LinkSettings:
        link = self._topology.links[channel]
        for changes in self._changes.get(channel, {}).values():
            link = amended(link, changes)
        return link


def _is_hopeless(link: LinkSettings) -> bool:
    return 1 in (link.loss, link.corrupt) or (bool(link.ber) and frame_loss(link.fec, link.ber, 64) > 0.999)
