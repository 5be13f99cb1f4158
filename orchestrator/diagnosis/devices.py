"""Rules about devices, and about what the manager found at bring-up."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.control.timeline import EventKind
from fabriclab.orchestrator.diagnosis.finding import Cause, Finding
from fabriclab.orchestrator.diagnosis.view import View
from fabriclab.orchestrator.topology.bring_up.survey import BringUpKind

# A NIC or a switch is hung, and not just late, once it has stood still for this many RTTs.
_HUNG_RTTS = 50
# This long is enough on any fabric, since long cables are no excuse for a chip that takes up no frame.
_HUNG_TIME = 100 * US
_FIRMWARE = (Cause.FIRMWARE_MISMATCH, "bring it to a version that the compatibility matrix admits")
# The events of bring-up that are findings by themselves, each with its cause and its advice.
_AT_BRING_UP = {
    BringUpKind.MISWIRED: (Cause.MISWIRED, "move the cable back to its planned port"),
    BringUpKind.QUARANTINED: _FIRMWARE,
    BringUpKind.DEGRADED: _FIRMWARE,
    BringUpKind.UNTRAINED: (
        Cause.LINK_DOWN,
        "clean or replace the optics, and check that both ends share a rate",
    ),
    BringUpKind.UNHEARD: (Cause.LINK_DOWN, "check that the cable is seated and both ends have power"),
    BringUpKind.SLOWED: (Cause.SLOW_LINK, "clean or replace the optics, and check the rates of both ends"),
}


def dead(view: View, *, in_use: bool) -> Iterator[Finding]:
    """Finds the dead devices that the job used, or else the others. Those that are still dead come first.

    A server that has died whole is one finding, and so is an xPU with its NICs.
    """
    servers = {name: devices for name, devices in view.plan.servers.items() if _has_died_whole(view, devices)}
    for name, devices in servers.items():
        if in_use != view.members.isdisjoint(devices):
            yield _dead_server(view, name, devices)
    on_their_own = view.has_died.difference(*servers.values())
    for name in sorted(on_their_own, key=lambda each: (each not in view.absent, each)):
        xpu = view.plan.xpu_of.get(name, name)
        if view.is_nic(name) and _has_died_with_its_xpu(view, name):
            continue
        if in_use == (name in view.plan.switches or xpu in view.members):
            yield _dead_device(view, name)


def _has_died_whole(view: View, server: list[str]) -> bool:
    """A server that is no more than one xPU and its NICs goes by the xPU's name."""
    others_than_nics = [name for name in server if not view.is_nic(name)]
    if len(others_than_nics) < 2:
        return False
    has_restarted = view.has_died.issuperset(server) and view.absent.isdisjoint(server)
    return has_restarted or view.absent.issuperset(server)


def _has_died_with_its_xpu(view: View, nic: str) -> bool:
    xpu = view.plan.xpu_of[nic]
    return xpu in (view.absent if nic in view.absent else view.has_died)


def _dead_server(view: View, name: str, devices: list[str]) -> Finding:
    if view.absent.issuperset(devices):
        evidence = f"none of its {len(devices)} devices answers"
        advice = "check its power, or replace it"
    else:
        evidence = f"the counters of all its {len(devices)} devices have started again from 0"
        advice = "find out why it restarted"
    if not view.members.isdisjoint(devices):
        advice += ", and let the job shrink or take in a spare"
    return Finding(Cause.DEAD_DEVICE, name, evidence + _signs_of_death(view, devices), advice)


def _dead_device(view: View, name: str) -> Finding:
    if name in view.absent:
        evidence = "it does not answer"
        advice = "restart or replace it"
    else:
        evidence = "its counters have started again from 0"
        advice = "find out why it restarted"
    devices = [name]
    if view.is_nic(name):
        evidence += f", while {view.plan.xpu_of[name]} lives"
        advice += "; meanwhile its xPU has only the other network"
    elif name not in view.plan.switches:
        devices += view.plan.nics_of(name)
    if name in view.members:
        advice += ", and let the job shrink or take in a spare"
    return Finding(Cause.DEAD_DEVICE, name, evidence + _signs_of_death(view, devices), advice)


def _signs_of_death(view: View, devices: list[str]) -> str:
    """What the rest of the fabric saw of the death of these devices."""
    outward = [
        channel
        for name in devices
        for channel in view.channels_from[name]
        if view.receiver(channel) not in devices
    ]
    dark = [channel for channel in outward if view.far_port(channel).outages]
    signs = f"; cables of its that went dark at the far end: {len(dark)} of {len(outward)}"
    detections = [news.time for news in view.told(EventKind.DETECTED) if news.where in devices]
    if detections:
        # A device that is dead now may have been rebooted before, and that is not the death to tell of.
        is_dead_now = view.absent.issuperset(devices)
        signs += f"; the manager found it dead at {format_time(detections[-1 if is_dead_now else 0])}"
    return signs


def dead_manager(view: View) -> Iterator[Finding]:
    if view.manager_outage is None:
        return
    start, end = view.manager_outage
    if end is None:
        evidence = f"it has not answered since {format_time(start)}, so no route or group changes"
        advice = "restart it; until then, nothing is routed round a failure"
    else:
        evidence = f"it did not answer from {format_time(start)} to {format_time(end)}"
        evidence += ", and changed no route or group then"
        advice = "find out why it restarted"
    yield Finding(Cause.DEAD_MANAGER, "manager", evidence, advice)


def stalled(view: View) -> Iterator[Finding]:
    """Finds devices that left work waiting, as a paused one does."""
    stalls = {name: max(life.reading.stall for life in lives) for name, lives in view.lives.items()}
    for name in sorted(filter(stalls.__getitem__, stalls), key=lambda each: -stalls[each]):
        rtt_ps = view.plan.figures_of(view.plan.network_of(name)).round_trip
        waited = format_time(min(stalls[name], view.time))
        round_trip = f"where a round trip takes {format_time(rtt_ps)}"
        is_still_stalled = view.lives[name][-1].reading.is_stalled
        # A NIC answers for its xPU, so an xPU that stands still only makes the others wait.
        if name in view.plan.xpu_names:
            is_hung = False
        else:
            is_long = stalls[name] > min(_HUNG_RTTS * rtt_ps, _HUNG_TIME)
            is_hung = is_still_stalled or is_long or _was_given_up(view, name)
        if not is_hung:
            evidence = f"its work waited for up to {waited} to be taken up, {round_trip}"
            advice = "look for throttling or a busy processor there, or drain it"
            yield Finding(Cause.STRAGGLER, name, evidence, advice)
            continue
        evidence = f"it took up no frame for {waited} while its ports had light, {round_trip}"
        if is_still_stalled:
            evidence += "; it still takes up none"
        if _was_given_up(view, name):
            evidence += "; its peers gave it up"
        yield Finding(Cause.HUNG_DEVICE, name, evidence, "reset it, and check its firmware if it hangs again")


def _was_given_up(view: View, name: str) -> bool:
    return any(re.search(rf"\bon {name}\b", news.what) for news in view.told(EventKind.GAVE_UP))


def found_at_bring_up(view: View) -> Iterator[Finding]:
    cables_of_the_dead = {
        view.cable_name(channel) for name in view.has_died for channel in view.channels_from[name]
    }
    admitted_at = {news.where: news.time for news in view.told(EventKind.ADMITTED)}
    for kind, (cause, advice) in _AT_BRING_UP.items():
        for news in view.told(kind):
            is_explained = kind is BringUpKind.UNHEARD and news.where in cables_of_the_dead
            is_mended = admitted_at.get(news.where, -1) > news.time
            if not (is_explained or is_mended):
                when = "after an upgrade" if news.time else "at bring-up"
                yield Finding(cause, news.where, f"{when}: {news.what}", advice)


def odd_firmware(view: View) -> Iterator[Finding]:
    """With no rule of the matrix to say so, a version is suspect if it is rare and can do less."""
    firmware = {name: version for name, version in view.plan.firmware.items() if view.has(name)}
    versions = Counter(version for name, version in firmware.items() if view.is_nic(name))
    if not versions:
        return
    usual, count = versions.most_common(1)[0]
    for news in view.told(BringUpKind.LIMITED):
        own = firmware.get(news.where)
        if own not in (None, usual):
            evidence = f"{news.what}; it runs {own}, and {count} other NICs run {usual}"
            yield Finding(Cause.FIRMWARE_MISMATCH, news.where, evidence, f"bring it to {usual}")
