"""The words and tables by which both the terminal and the report show a flow's paths."""

from __future__ import annotations

from collections.abc import Iterator

from fabriclab.core.units import US, format_size, format_time
from fabriclab.core.wording import count
from fabriclab.orchestrator.results.flow_paths import FlowPath, by_flow
from fabriclab.orchestrator.results.observation import Telemetry

HOP_HEADINGS = ("hop", "queue", "max queue", "switch", "wait", "wire", "delay", "max delay")


def describe_watch(telemetry: Telemetry, paths: list[FlowPath]) -> str:
    watched = ", ".join(telemetry.flows)
    if not paths:
        return f"{watched}: no frame of these flows arrived. A collective need not send between every pair"
    cost = f"{count(telemetry.record_bytes, 'byte')} on the wire" if telemetry.record_bytes else "nothing"
    found = f"{count(len(by_flow(paths)), 'flow')} on {count(len(paths), 'path')}"
    return f"{watched}: {found}; each switch's record costs {cost}"


def describe_path(path: FlowPath) -> str:
    words = f"{path.share:.1%} of {path.flow}"
    if path.relays:
        words += f", leg {path.leg} of {len(path.relays) + 1} through {' and '.join(path.relays)}"
    frames = count(path.frames, "frame") + (" in bursts" if path.has_bursts else "")
    return (
        f"{words}: {frames} from {_time(path.first_us)} to {_time(path.last_us)}; "
        f"latency {_time(path.latency_us)}, at most {_time(path.max_latency_us)}"
    )


def hop_rows(path: FlowPath) -> Iterator[list[str]]:
    """The cells under `HOP_HEADINGS`. The sender's own hop has no queue and no switch."""
    for number, hop in enumerate(path.hops):
        in_switch = [
            format_size(round(hop.queue_bytes)),
            format_size(hop.max_queue_bytes),
            _time(hop.switch_us),
            _time(hop.wait_us),
        ]
        delays = map(_time, (hop.wire_us, hop.delay_us, hop.max_delay_us))
        yield [hop.link, *(in_switch if number else ["-"] * len(in_switch)), *delays]


def _time(microseconds: float) -> str:
    """To the nanosecond."""
    return format_time(round(microseconds, 3) * US)
