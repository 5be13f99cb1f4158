"""Settings that the user gave, but that nothing on this fabric, or in this job, reads.

They give no wrong result, and one `--set` may serve several fabrics, so they get a warning and no refusal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabriclab.model.management import DeviceSummary
from fabriclab.orchestrator.files.document import KeyPath
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.planning.marking import DEAF_TO_MARKS


def unused_settings(topology: Topology) -> Iterator[str]:
    for (section, key), needs in _idle_keys(topology).items():
        for path in _places_of(topology, section, key):
            if origin := topology.given_at(*path):
                yield f"{origin}: {section}.{key} does nothing without {needs}; turn that on, or leave it out"
                break


def unused_controller(topology: Topology, devices: Sequence[DeviceSummary]) -> list[str]:
    """For a run that has ended. A switch's engine paces its own traffic, by credit."""
    origin = topology.given_at("transport", "congestion")
    classes = [each for device in devices for each in device.reading.classes]
    is_steered = any(each.controlled_bytes for each in classes)
    used_engines = any(
        device.counters.switch_reductions or device.counters.switch_copies for device in devices
    )
    if not origin or topology.keys.transport.congestion == "none" or is_steered or not used_engines:
        return []
    return [
        f"{origin}: transport.congestion steered nothing, since all data went through the switches' engines; "
        "to try the controller, use an algorithm on the hosts, such as ring"
    ]


def _idle_keys(topology: Topology) -> dict[tuple[str, str], str]:
    """Each key whose mechanism is off everywhere, with what would turn it on."""
    links = set(topology.links)
    switches = set(topology.switches.values())
    keys = topology.keys
    flow_controls = {link.flow_control for link in links}
    marks_by_default = keys.transport.congestion not in DEAF_TO_MARKS or bool(topology.survey.abilities)
    marks = any(marks_by_default if switch.ecn is None else switch.ecn for switch in switches)
    mechanisms = [
        ("credits" in flow_controls, "links.flow_control: credits", ["links.credits"]),
        ("pfc" in flow_controls, "links.flow_control: pfc", ["links.headroom"]),
        (
            bool(flow_controls - {"none"}),
            "links.flow_control",
            ["switch.pause_above", "qos.watchdog", "qos.watchdog_restore"],
        ),
        (any(link.retry for link in links), "links.retry", ["links.replay_buffer"]),
        (any(link.flit for link in links), "links.flit", ["links.flit_overhead"]),
        (marks, "switch.ecn", ["switch.ecn_probability"]),
        (
            any(switch.reduce_slots for switch in switches),
            "switch.reduce_slots",
            ["switch.reduce_efficiency", "host.offload_cost"],
        ),
        (bool(keys.host.step_cost or keys.host.offload_cost), "host.step_cost", ["host.small_rate"]),
    ]
    return {
        (section, key): needs
        for is_on, needs, names in mechanisms
        if not is_on
        for section, key in (name.split(".") for name in names)
    }


def _places_of(topology: Topology, section: str, key: str) -> Iterator[KeyPath]:
    yield section, key
    if section == "links":
        yield from (("shape", role, key) for role in ("uplinks", "scale_up"))
        yield from (("shape", "cables", index, key) for index in range(len(topology.keys.shape.cables)))
    if section in ("links", "switch"):
        yield from (("overrides", index, "set", key) for index in range(len(topology.keys.overrides)))
