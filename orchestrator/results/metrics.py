"""Turns observations into Prometheus metrics. docs/metrics.md lists them."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from fabriclab.core.units import SECOND, US
from fabriclab.model.channels import cable_of, sending_end_of
from fabriclab.model.readings import LATENCY_BUCKETS
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.orchestrator.results.observation import Observation, Plan
from fabriclab.orchestrator.topology.faults.fault import CableState

# Past this many links or devices, those whose names differ only in a number share a series.
MOST_NAMES = 1024

# A metric's name, and the values of its labels.
Figures = Counter[tuple[str, tuple[str, ...]]]

# By the field of a reading.
_OF_LINKS = {
    "sent_bytes": ("link_sent_bytes", "Bytes put on the wire."),
    "lost": ("link_lost_frames", "Frames that the far end never saw."),
    "damaged": ("link_damaged_frames", "Frames that the far end saw with a bad FCS."),
    "replays": ("link_replayed_frames", "Frames sent again by link retry."),
    "dropped": ("link_dropped_frames", "Frames dropped at the full queue in front of the link."),
    "trimmed": ("link_trimmed_frames", "Frames cut to their header there."),
    "marked": ("link_marked_frames", "Frames marked with ECN there."),
    "pauses_sent": ("link_pauses", "Pause frames sent."),
    "held_back": ("link_held_seconds", "Virtual time for which flow control held a class back."),
    "outages": ("link_outages", "Times that the sending port lost its light."),
}
_OF_DEVICES = {
    "frame_hops": ("sent_frames", "Data frames sent or forwarded."),
    "retransmitted": ("retransmitted_frames", "Frames sent again by the transport."),
    "timeouts": ("timeouts", "Timeouts of the transport."),
    "switch_reductions": ("offload_reductions", "Chunks that a switch's engine reduced."),
    "host_fallbacks": ("offload_failures", "Collectives that an xPU had to finish without the engines."),
}
_OF_CLASSES = {
    "round_trips": ("round_trips", "Round trips that the NICs timed."),
    "round_trip_total": ("round_trip_seconds", "The sum of those round trips, in virtual time."),
}
_LINK_GAUGES = {
    "queue_bytes": ("link_queue_bytes", "Bytes now in the fullest queue in front of the link."),
    "peak_queue": ("link_queue_peak_bytes", "The most that this queue has held in the latest job."),
}
_LATENCY = "collective_latency_seconds"
_LATENCY_SUM = "sum"
# What a program can call on a whole group.
_CALLS = (*COLLECTIVES, "split", "window", "group_window", "free")


def _labels_for(names: Sequence[str]) -> list[str]:
    for numbers in (r"(?!)", r"(?<=nic|xpu)\d+|(?<=:)\d+", r"\d+"):
        if len(set(labels := [re.sub(numbers, "*", name) for name in names])) <= MOST_NAMES:
            return labels
    return ["*"] * len(names)


class Exposition:
    """What is counted in one fabric's observations, and under which labels."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        ends = [cable.ends[::way] for cable in plan.cables for way in (1, -1)]
        cables = _labels_for([cable.name for cable in plan.cables])
        names = [*(f"{kind}{n}" for kind in ("xpu", "nic") for n in range(plan.xpus)), *plan.switches]
        labels = dict(zip(names, _labels_for(names), strict=True))
        self._devices = {name: (label, plan.firmware.get(name, "")) for name, label in labels.items()}
        self._links = [
            (
                cables[cable_of(channel)],
                *self._sender(name, cables[cable_of(channel)], sending_end_of(channel)),
            )
            for channel, (name, _) in enumerate(ends)
        ]

    def _sender(self, name: str, cable: str, end: int) -> tuple[str, str]:
        return cable.partition(":")[0].split("-")[-end], self._plan.firmware.get(name, "")

    def counted_in(self, observation: Observation) -> Figures:
        figures: Figures = Counter()
        for life in observation.lives:
            for field, (metric, _) in _OF_DEVICES.items():
                figures[metric, self._devices[life.name]] += getattr(life.counters, field)
            for port, (field, (metric, _)) in itertools.product(life.reading.ports, _OF_LINKS.items()):
                figures[metric, self._links[port.channel]] += getattr(port, field)
            for each, (field, (metric, _)) in itertools.product(life.reading.classes, _OF_CLASSES.items()):
                figures[metric, (str(each.traffic_class),)] += getattr(each, field)
            for call, latencies in life.reading.rank.latencies.items() if life.reading.rank else ():
                figures[_LATENCY, (call, _LATENCY_SUM)] += latencies.total
                for bucket, calls in enumerate(latencies.buckets):
                    figures[_LATENCY, (call, str(bucket))] += calls
        return figures

    def counters(self, figures: Figures) -> Iterator[Metric]:
        """Every series starts at 0, or a rate would miss its first rise."""
        classes = {labels for metric, labels in figures if metric == "round_trips"}
        classes |= {(str(number + 1),) for number in range(len(self._plan.classes))}
        for table, keys, series in (
            (_OF_LINKS, ("link", "sender", "firmware"), set(self._links)),
            (_OF_DEVICES, ("device", "firmware"), set(self._devices.values())),
            (_OF_CLASSES, ("class",), classes),
        ):
            for metric, meaning in table.values():
                scale = SECOND if metric.endswith("seconds") else 1
                values = {labels: figures[metric, labels] / scale for labels in series}
                yield self.family(CounterMetricFamily, metric, meaning, keys, values)
        yield self._latencies(figures)

    def _latencies(self, figures: Figures) -> Metric:
        family = HistogramMetricFamily(
            f"fabriclab_{_LATENCY}", "Virtual time of each rank's calls.", labels=["topology", "collective"]
        )
        edges = [*(str(2**bucket * US / SECOND) for bucket in range(LATENCY_BUCKETS - 1)), "+Inf"]
        for call in sorted({*_CALLS, *(labels[0] for metric, labels in figures if metric == _LATENCY)}):
            calls = itertools.accumulate(figures[_LATENCY, (call, str(n))] for n in range(LATENCY_BUCKETS))
            total = figures[_LATENCY, (call, _LATENCY_SUM)] / SECOND
            family.add_metric([self._plan.name, call], list(zip(edges, calls, strict=True)), total)
        return family

    def gauges(
        self, latest: Observation | None, dead: set[str], states: Mapping[str, str], *, is_idle: bool
    ) -> Iterator[Metric]:
        """`dead` are devices, and `states` those of the cables, as `status` has them."""
        plan = self._plan
        keys = ("link", "sender", "firmware")
        ports = (
            [port for life in latest.lives if not life.has_died for port in life.reading.ports]
            if latest
            else []
        )
        for field, (metric, meaning) in _LINK_GAUGES.items():
            fullest = dict.fromkeys(self._links, 0)
            for port in () if is_idle and field == "queue_bytes" else ports:
                fullest[self._links[port.channel]] = max(
                    fullest[self._links[port.channel]], getattr(port, field)
                )
            yield self.family(GaugeMetricFamily, metric, meaning, keys, fullest)
        planned = Counter[tuple[str, ...]]()
        now = Counter[tuple[str, ...]]()
        lit: dict[tuple[str, ...], list[bool]] = defaultdict(list)
        alive: dict[tuple[str, ...], list[bool]] = defaultdict(list)
        rates = {
            port.channel: port.rate
            for port in ports
            if not is_idle or states.get(plan.cables[cable_of(port.channel)].name) == CableState.DEGRADED
        }
        for channel, labels in enumerate(self._links):
            cable = plan.cables[cable_of(channel)]
            planned[labels] += cable.rates[sending_end_of(channel)] // 8
            now[labels] += rates.get(channel, cable.rates[sending_end_of(channel)]) // 8
            lit[labels[:1]].append(cable.in_service and states.get(cable.name) != CableState.DOWN)
        for name, device in self._devices.items():
            alive[device].append(name not in dead)
        for metric, meaning, names, values in (
            ("link_planned_bytes_per_second", "The rate of the link in the plan.", keys, planned),
            ("link_speed_bytes_per_second", "Its rate as last read.", keys, now),
            ("link_up", "1 while it has light; for several, the share that do.", keys[:1], _shares(lit)),
            (
                "device_up",
                "1 while it is alive; for several, the share that are.",
                ("device", "firmware"),
                _shares(alive),
            ),
            ("idle_round_trip_seconds", "The longest on an idle fabric.", (), {(): plan.round_trip / SECOND}),
            ("frame_bytes", "The size of a full frame.", (), {(): plan.frame}),
        ):
            yield self.family(GaugeMetricFamily, metric, meaning, names, values)

    def family(
        self,
        kind: type[CounterMetricFamily] | type[GaugeMetricFamily],
        name: str,
        meaning: str,
        keys: Sequence[str],
        values: Mapping[Any, float],
    ) -> Metric:
        family = kind(f"fabriclab_{name}", meaning, labels=["topology", *keys])
        for labels, value in sorted(values.items()):
            family.add_metric([self._plan.name, *labels], value)
        return family


def _shares(flags: Mapping[tuple[str, ...], list[bool]]) -> dict[tuple[str, ...], float]:
    return {labels: sum(each) / len(each) for labels, each in flags.items()}
