"""The true state of every link, and the commands that make its ends act accordingly.

A channel is *dark* when its receiver has no light: a fault holds it down, an end of it is dead, bring-up has
shut it, or it is still retraining. Ports see that at once. A channel is *silent* when it has light but data
cannot cross, which no port sees. The manager learns of either only later, in `manager.link_view`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from fabriclab.core.units import NEVER
from fabriclab.link.fec import frame_loss
from fabriclab.model.channels import cable_of, channels_of, reverse_of
from fabriclab.model.management import LinkCommand, SetFarEnd, SetLink, SetLinkUp
from fabriclab.model.settings import LinkSettings, PathChoice
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.scheduler import ControlQueue, Phase
from fabriclab.orchestrator.topology.faults.fault import CableState
from fabriclab.orchestrator.topology.keys.optics import WORST_USABLE_LOSS, amended
from fabriclab.orchestrator.topology.loading.load import Topology

# A link is a black hole if bit errors lose even the smallest Ethernet frame almost every time.
_SMALLEST_FRAME_BYTES = 64
_BLACK_HOLE_LOSS = 0.999


class LinkStates:
    """Faults are known here by their numbers."""

    # Called whenever a direction of a cable changes, with the cable and whether that has just made it dark.
    on_change: Callable[[int, bool], None]

    def __init__(self, topology: Topology, control_queue: ControlQueue, devices: Devices) -> None:
        self._topology = topology
        self._wiring = topology.wiring
        self._control_queue = control_queue
        self._devices = devices
        self._dead_addresses: set[int] = set()
        # For each channel, the faults that hold it down, and each fault's changes to it, oldest first.
        self._held_down_by: dict[int, set[int]] = {}
        self._changes: dict[int, dict[int, Mapping[str, Any]]] = {}
        # The settings of the channels whose ends have changed firmware. Faults' changes are laid over them.
        self._own_settings: dict[int, LinkSettings] = {}
        # Bring-up or the matrix has put these channels out of service, and no repair changes that.
        self._shut = frozenset(topology.survey.shut_channels)
        self._dark = set(self._shut)
        # When each channel that is retraining will have its light back.
        self._retrained_at: dict[int, int] = {}
        # When each channel last went from passing frames to being dark or a black hole.
        self._died_at = dict.fromkeys(self._shut, -NEVER)
        # These are the four ways in which a channel can be silent.
        self._black_holes = {channel for channel, link in enumerate(topology.links) if _is_black_hole(link)}
        self._known_storms: set[int] = set()
        self._losing_full_frames = {
            channel for channel, link in enumerate(topology.links) if self._loses_full_frames(channel, link)
        }
        # Each with its MTU.
        self._narrow = {
            channel: link.mtu
            for channel, link in enumerate(topology.links)
            if topology.drops_full_frames(channel, link)
        }

    def start(self) -> None:
        for channel in sorted(self._shut):
            self._order(self._wiring.receiver(channel), SetLinkUp(channel, up=False))

    # What is true of the links.

    def dead_channels(self) -> frozenset[int]:
        """The channels that let nothing through at present."""
        return frozenset(self._dark | self._black_holes)

    def dead_since(self, time: int) -> list[int]:
        """The channels that have let nothing through since that time."""
        return [channel for channel in self.dead_channels() if self._died_at.get(channel, 0) <= time]

    def is_dark(self, cable: int) -> bool:
        return not self._dark.isdisjoint(channels_of(cable))

    def lit_at(self, cable: int) -> int:
        """When the cable got its light back after its latest outage, or will. 0 if that is not known."""
        return max(self._retrained_at.get(channel, 0) for channel in channels_of(cable))

    def usable_rate(self, channel: int) -> int:
        return self._settings(channel).usable_rate

    def silent_cables(self) -> dict[int, str]:
        """The cables that are silent in some direction, each with the worst that it does, in words."""
        harms = (
            (self._losing_full_frames, "loses most full frames"),
            (self._known_storms, "is stuck in a storm of pauses"),
            (self._black_holes, "loses every frame"),
        )
        narrow = {
            cable_of(channel): f"drops frames above its MTU of {mtu} bytes"
            for channel, mtu in self._narrow.items()
        }
        return narrow | {cable_of(channel): harm for channels, harm in harms for channel in channels}

    def cable_states(self) -> dict[int, str]:
        """The worst `CableState` of each cable that is not simply up."""
        # A cluster asks from another thread, so each collection is copied in one step before it is read.
        changed = [channel for channel, changes in list(self._changes.items()) if changes]
        states = (
            (changed, CableState.DEGRADED),
            (set(self._black_holes), CableState.BLACK_HOLE),
            (set(self._dark), CableState.DOWN),
        )
        return {cable_of(channel): state.value for channels, state in states for channel in channels}

    # What faults do to them.

    def hold_down(self, channel: int, fault: int) -> None:
        self._held_down_by.setdefault(channel, set()).add(fault)
        self._update_light(channel)

    def release(self, channel: int, fault: int) -> None:
        self._held_down_by.get(channel, set()).discard(fault)
        self._update_light(channel)

    def release_for_all(self, channel: int) -> None:
        self._held_down_by.pop(channel, None)
        self._update_light(channel)

    def change(self, channel: int, fault: int, changes: Mapping[str, Any]) -> None:
        self._changes.setdefault(channel, {})[fault] = changes
        self._update_settings(channel)

    def undo_changes(self, channel: int, fault: int) -> None:
        if self._changes.get(channel, {}).pop(fault, None):
            self._update_settings(channel)

    # What follows from the devices at their ends.

    def set_own_settings(self, channel: int, link: LinkSettings) -> None:
        if link != self._own_settings.get(channel, self._topology.links[channel]):
            self._own_settings[channel] = link
            self._update_settings(channel)

    def set_shut(self, channels: Collection[int]) -> None:
        changed = self._shut.symmetric_difference(channels)
        self._shut = frozenset(channels)
        for channel in sorted(changed):
            self._update_light(channel)

    def on_watchdog_trip(self, channel: int) -> bool:
        """Says whether a pause storm holds this channel back. A storm is unknown until the watchdog trips."""
        pausing = reverse_of(channel)
        is_storm = self._settings(pausing).storm
        if is_storm:
            self._known_storms.add(pausing)
        return is_storm

    def on_death(self, address: int) -> None:
        self._dead_addresses.add(address)
        if self._wiring.is_nic(address):
            to_nic, _ = self._wiring.host_channels(address)
            self._devices.order(self._wiring.xpu_of(address), SetFarEnd(to_nic, present=False))
        self._tell_neighbours(address)

    def on_restart(self, address: int) -> None:
        """The device starts from its plan, so it is told how its links differ from that."""
        self._dead_addresses.remove(address)
        for channel in self._wiring.channels_from(address):
            is_far_end_alive = self._wiring.receiver(channel) not in self._dead_addresses
            self._order(address, SetFarEnd(channel, present=is_far_end_alive))
            self._order(address, SetLinkUp(reverse_of(channel), up=False))
            if self._changes.get(channel) or channel in self._own_settings:
                self._order(address, SetLink(channel, self._settings(channel)))
        self._tell_neighbours(address)

    def _tell_neighbours(self, address: int) -> None:
        is_alive = address not in self._dead_addresses
        for channel in self._wiring.channels_from(address):
            self._order(self._wiring.receiver(channel), SetFarEnd(reverse_of(channel), present=is_alive))
            self._update_light(channel)
            self._update_light(reverse_of(channel))

    def _order(self, address: int, command: LinkCommand) -> None:
        self._devices.order(self._wiring.device_number(address), command)

    def _update_light(self, channel: int) -> None:
        now = self._control_queue.now
        has_dead_end = not self._dead_addresses.isdisjoint(self._wiring.ends(cable_of(channel)))
        if channel in self._shut or self._held_down_by.get(channel) or has_dead_end:
            self._retrained_at.pop(channel, None)
            self._set_dark(channel, True)
        elif channel in self._dark:
            if channel not in self._retrained_at:
                self._start_retraining(channel)
            self._set_dark(channel, now < self._retrained_at[channel])

    def _start_retraining(self, channel: int) -> None:
        retrain = self._settings(channel).retrain
        done_at = self._control_queue.now + retrain
        self._retrained_at[channel] = done_at
        if retrain:
            self._control_queue.at(done_at, Phase.FAULT_ENDS, partial(self._update_light, channel))

    def _set_dark(self, channel: int, is_dark: bool) -> None:
        if is_dark == (channel in self._dark):
            return
        cable_had_light = not self.is_dark(cable_of(channel))
        self._note_time_of_death(channel)
        _set_membership(self._dark, channel, is_dark)
        self._order(self._wiring.receiver(channel), SetLinkUp(channel, up=not is_dark))
        self.on_change(cable_of(channel), cable_had_light)

    def _update_settings(self, channel: int) -> None:
        link = self._settings(channel)
        cable = cable_of(channel)
        self._order(self._wiring.sender(channel), SetLink(channel, link))
        # A port reports its rate, but only a manager that weighs paths has a use for that.
        if self._topology.keys_at(channel).transport.paths is PathChoice.WEIGHTED:
            self.on_change(cable, False)
        is_black_hole = _is_black_hole(link)
        if is_black_hole != (channel in self._black_holes):
            self._note_time_of_death(channel)
            _set_membership(self._black_holes, channel, is_black_hole)
            self.on_change(cable, False)
        if channel in self._known_storms and not link.storm:
            self._known_storms.remove(channel)
            self.on_change(cable, False)
        loses_full_frames = self._loses_full_frames(channel, link)
        if loses_full_frames != (channel in self._losing_full_frames):
            _set_membership(self._losing_full_frames, channel, loses_full_frames)
            self.on_change(cable, False)
        self._update_mtu(channel, link)

    def _update_mtu(self, channel: int, link: LinkSettings) -> None:
        was_narrow = channel in self._narrow
        self._narrow.pop(channel, None)
        if self._topology.drops_full_frames(channel, link):
            self._narrow[channel] = link.mtu
        if was_narrow != (channel in self._narrow):
            self.on_change(cable_of(channel), False)

    def _note_time_of_death(self, channel: int) -> None:
        """Called just before a channel's state changes. If it was passing frames, this is when it died."""
        if channel not in self._dark and channel not in self._black_holes:
            self._died_at[channel] = self._control_queue.now

    def _loses_full_frames(self, channel: int, link: LinkSettings) -> bool:
        if not link.ber:
            return False
        size = self._topology.keys_at(channel).transport.full_frame
        return frame_loss(link.fec, link.ber, size) > WORST_USABLE_LOSS

    def _settings(self, channel: int) -> LinkSettings:
        link = self._own_settings.get(channel, self._topology.links[channel])
        for changes in self._changes.get(channel, {}).values():
            link = amended(link, changes)
        return link


def _is_black_hole(link: LinkSettings) -> bool:
    if link.loss == 1 or link.corrupt == 1:
        return True
    return link.ber > 0 and frame_loss(link.fec, link.ber, _SMALLEST_FRAME_BYTES) > _BLACK_HOLE_LOSS


def _set_membership(channels: set[int], channel: int, is_member: bool) -> None:
    if is_member:
        channels.add(channel)
    else:
        channels.discard(channel)
