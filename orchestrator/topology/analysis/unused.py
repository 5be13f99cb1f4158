"""Settings that the user gave, but that nothing on this fabric, or in this job, reads.

They give no wrong result, and one `--set` may serve several fabrics, so they get a warning and no refusal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabriclab.model.management import DeviceSummary
from fabriclab.model.settings import NO_CONTROLLER, FlowControl
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.transport.congestion.choice import wants_marks


def unused_settings(topology: Topology) -> Iterator[str]:
    for key, needs in _idle_keys(topology):
        for path in _paths_of(topology, key):
            if origin := topology.given_at(*path):
                yield f"{origin}: {key} does nothing without {needs}; turn that on, or leave it out"
                break


def unused_controller(topology: Topology, devices: Sequence[DeviceSummary]) -> list[str]:
    """Warns after a run if the controller saw no data, since a switch's engine paces its own traffic."""
    origin = topology.given_at("transport", "congestion")
    classes = [each for device in devices for each in device.reading.classes]
    is_steered = any(each.controlled_bytes for each in classes)
    used_engines = any(
        device.counters.switch_reductions or device.counters.switch_copies for device in devices
    )
    if not origin or topology.keys.transport.congestion == NO_CONTROLLER or is_steered or not used_engines:
        return []
    return [
        f"{origin}: transport.congestion steered nothing, since all data went through the switches' engines; "
        "to try the controller, use an algorithm on the hosts, such as ring"
    ]


def _idle_keys(topology: Topology) -> Iterator[tuple[str, str]]:
    """Each key whose mechanism is off everywhere, with the setting that would turn it on."""
    links = set(topology.links)
    switches = set(topology.switches.values())
    keys = topology.keys
    flow_controls = {link.flow_control for link in links}
    if FlowControl.CREDITS not in flow_controls:
        yield "links.credits", "links.flow_control: credits"
    if FlowControl.PFC not in flow_controls:
        yield "links.headroom", "links.flow_control: pfc"
    if flow_controls <= {FlowControl.NONE}:
        for key in ("switch.pause_above", "qos.watchdog", "qos.watchdog_restore"):
            yield key, "links.flow_control"
    if not any(link.retry for link in links):
        yield "links.replay_buffer", "links.retry"
    if not any(link.flit for link in links):
        yield "links.flit_overhead", "links.flit"
    # NICs that lack the fabric's controller may fall back on one that wants marks.
    marks_by_default = wants_marks(keys.transport.congestion) or bool(topology.survey.abilities)
    if not any(marks_by_default if switch.ecn is None else switch.ecn for switch in switches):
        yield "switch.ecn_probability", "switch.ecn"
    if not any(switch.reduce_slots for switch in switches):
        for key in ("switch.reduce_efficiency", "host.offload_cost"):
            yield key, "switch.reduce_slots"
    if not (keys.host.step_cost or keys.host.offload_cost):
        yield "host.small_rate", "host.step_cost"


def _paths_of(topology: Topology, dotted_key: str) -> Iterator[KeyPath]:
    """Everywhere in a topology that a key such as `links.credits` can be given."""
    section, key = dotted_key.split(".")
    yield section, key
    if section == "links":
        for path, _ in topology.shape.link_keys():
            yield *path, key
    if section in ("links", "switch"):
        for index in range(len(topology.keys.overrides)):
            yield "overrides", index, "set", key
