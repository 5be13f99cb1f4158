"""What is read off the devices in a run of flows: what each link has carried, and in what state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from msgspec.structs import replace

from fabriclab.flow.fluid import Fluid
from fabriclab.link.host_gauges import HostLinkMeter
from fabriclab.model.channels import reverse_of
from fabriclab.model.counters import Counters
from fabriclab.model.management import DeviceSummary, SetHostLink, SetLinkUp
from fabriclab.model.readings import HostLinkReading, PortReading, Reading
from fabriclab.model.settings import HostLinkPlan
from fabriclab.runtime.flow_process.jobs import Jobs


class Readings:
    def __init__(self, fluid: Fluid, jobs: Jobs, host_links: Mapping[int, HostLinkPlan]) -> None:
        self._fluid = fluid
        self._network = fluid.network
        self._wiring = fluid.network.wiring
        self._jobs = jobs
        self._host_links = host_links
        self._removed: set[int] = set()
        # By device number, its longest pause.
        self._stalls: dict[int, int] = {}
        # The rest are by channel. This is the payload that is already in one of the next two.
        self._counted = np.zeros(len(fluid.carried))
        # These have only the channels that have changed, and cover the time up to the latest change.
        self._ports: dict[int, PortReading] = {}
        self._meters: dict[int, HostLinkMeter] = {}
        # For the port that sends on a channel, since when the reverse one has been dark.
        self._dark_since: dict[int, int] = {}

    # Changes.

    def before_link_changes(self, channel: int) -> None:
        self._ports[channel] = self._with_bytes(channel, self._take_payload(channel))

    def on_light(self, command: SetLinkUp) -> None:
        channel = reverse_of(command.channel)
        port = self._ports.setdefault(channel, PortReading(channel))
        now = self._fluid.now
        if command.up:
            port.dark_time += now - self._dark_since.pop(channel, now)
        elif channel not in self._dark_since:
            self._dark_since[channel] = now
            port.outages += 1

    def on_host_link(self, command: SetHostLink) -> None:
        channel = command.channel
        meter = self._meters.setdefault(channel, HostLinkMeter(self._host_links[channel]))
        bits = round(8 * self._take_payload(channel))
        meter.change(self._fluid.now, command.settings, is_stalled=command.is_stalled, sent_bits=bits)

    def on_pause(self, device: int, duration: int) -> None:
        self._stalls[device] = max(self._stalls.get(device, 0), duration)

    def _take_payload(self, channel: int) -> float:
        """What the channel has carried since this was last asked."""
        self._fluid.settle_accounts()
        payload = float(self._fluid.carried[channel] - self._counted[channel])
        self._counted[channel] += payload
        return payload

    def remove(self, devices: list[int]) -> list[DeviceSummary]:
        """Gives their last summaries. A device that restarts counts from 0 again."""
        self._fluid.settle_accounts()
        summaries = self._summaries(devices, self._fluid.now)
        for summary, device in zip(summaries, devices, strict=True):
            for channel in (*(port.channel for port in summary.reading.ports), *self._host_channels(device)):
                self._take_payload(channel)
                self._ports.pop(channel, None)
                self._meters.pop(channel, None)
        self._removed.update(devices)
        return summaries

    def revive(self, device: int) -> None:
        self._removed.remove(device)

    # Summaries.

    def of_the_living(self, time: int) -> list[DeviceSummary]:
        living = [device for device in range(self._wiring.devices) if device not in self._removed]
        summaries = self._summaries(living, max(time, self._fluid.now))
        if summaries:
            # Flows count this for the fabric as a whole, so it is put down to one device.
            relayed = self._fluid.carried_by(time)[self._network.relay_channel]
            summaries[0].counters.relayed_bytes = round(relayed)
        return summaries

    def _summaries(self, devices: Iterable[int], time: int) -> list[DeviceSummary]:
        payloads = (self._fluid.carried_by(time) - self._counted).tolist()
        return [self._summary(device, payloads, time) for device in devices]

    def _summary(self, device: int, payloads: list[float], time: int) -> DeviceSummary:
        wiring = self._wiring
        name = wiring.device_name(device)
        reading = Reading(
            stall=self._stalls.get(device, 0),
            throttled=self._network.speeds.pace_of(device).time_lost_by(time),
            host_links=[self._host_link(each, payloads[each], time) for each in self._host_channels(device)],
        )
        if not wiring.is_xpu(device):
            channels = self._network.channels_from(wiring.address_of(device))
            reading.ports = [self._port(channel, payloads[channel], time) for channel in channels]
        counters = Counters(wire_bytes=sum(port.sent_bytes for port in reading.ports))
        running = self._jobs.job_on.get(device)
        if running is None or device in self._network.dead:
            return DeviceSummary(name, counters, reading=reading)
        ranks = running.ranks
        # One xPU tells of all the rows of a flow file.
        puts = ranks.latest_puts if device == running.job.members[0] else None
        return DeviceSummary(
            name,
            counters,
            steps=ranks.steps.copy(),
            algorithms=sorted(ranks.algorithms),
            reading=reading,
            flows=puts.so_far(time) if puts and running.job.program.may_outlast_a_time_limit else None,
        )

    def _host_channels(self, device: int) -> list[int]:
        """Those on which this device sends."""
        wiring = self._wiring
        if wiring.is_xpu(device):
            return [wiring.host_channels(nic)[0] for nic in wiring.nics_of(device)]
        address = wiring.address_of(device)
        return [wiring.host_channels(address)[1]] if wiring.is_nic(address) else []

    def _host_link(self, channel: int, payload: float, time: int) -> HostLinkReading:
        meter = self._meters.get(channel) or HostLinkMeter(self._host_links[channel])
        return meter.read(time, round(8 * payload))

    def _port(self, channel: int, payload: float, time: int) -> PortReading:
        port = self._with_bytes(channel, payload)
        if channel in self._dark_since:
            port.is_dark = True
            port.dark_time += time - self._dark_since[channel]
        return port

    def _with_bytes(self, channel: int, payload: float) -> PortReading:
        """The port's reading, once it has sent this much more under its present settings."""
        link = self._network.links[channel]
        port = replace(self._ports[channel]) if channel in self._ports else PortReading(channel)
        port.rate = link.rate
        port.delay = link.flight + link.jitter // 2
        if payload > 0:
            port.sent_bytes += round(payload * self._network.wire_bytes_per_payload.item(channel))
            port.least_rate = min(port.least_rate or port.rate, port.rate)
            port.most_delay = max(port.most_delay, port.delay)
        return port
