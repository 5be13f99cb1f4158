"""Turns observations into Prometheus metrics. docs/metrics.md lists them."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from fabriclab.core.units import SECOND, US
from fabriclab.model.channels import cable_of, channel_count, sending_end_of
from fabriclab.model.readings import LATENCY_BUCKETS, PortReading
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.orchestrator.results.observation import Life, Observation, Plan
from fabriclab.orchestrator.results.recent_errors import RecentErrors
from fabriclab.orchestrator.topology.faults.fault import CableState

# Past this many links or devices, those whose names differ only in a number share a series.
MOST_NAMES = 1024

# A metric's name, and the values of its labels.
Figures = Counter[tuple[str, tuple[str, ...]]]

# Each table gives a metric's name and help text, by the field of a reading that it is taken from.
_OF_LINKS = {
    "sent_bytes": ("link_sent_bytes", "Bytes put on the wire."),
    "lost": ("link_lost_frames", "Frames that the far end never saw."),
    "damaged": ("link_damaged_frames", "Frames that the far end saw with a bad FCS."),
    "giants": ("link_giant_frames", "Frames discarded as longer than the link's MTU."),
    "fec_codewords": ("link_fec_codewords", "Codewords that the far end's FEC decoder has met."),
    "fec_corrected": ("link_fec_corrected_codewords", "Codewords that it corrected."),
    "fec_symbols": ("link_fec_corrected_symbols", "The bad symbols in those."),
    "fec_uncorrectable": ("link_fec_uncorrectable_codewords", "Codewords that it could not correct."),
    "replays": ("link_replayed_frames", "Frames sent again by link retry."),
    "dropped": ("link_dropped_frames", "Frames dropped at the full queue in front of the link."),
    "trimmed": ("link_trimmed_frames", "Frames cut to their header there."),
    "marked": ("link_marked_frames", "Frames marked with ECN there."),
    "pauses_sent": ("link_pauses", "Pause frames sent."),
    "held_back": ("link_held_seconds", "Virtual time for which flow control held a class back."),
    "outages": ("link_outages", "Times that the sending port lost its light."),
}
_OF_HOST_LINKS = {
    "sent_bytes": ("host_link_sent_bytes", "Bytes that have crossed between an xPU and its NIC."),
    "busy_time": ("host_link_busy_seconds", "Virtual time for which the host link carried them."),
    "stalled_time": ("host_link_stalled_seconds", "Virtual time for which it was stalled."),
}
_OF_DEVICES = {
    "frame_hops": ("sent_frames", "Data frames sent or forwarded."),
    "retransmitted": ("retransmitted_frames", "Frames sent again by the transport."),
    "timeouts": ("timeouts", "Timeouts of the transport."),
    "switch_reductions": ("offload_reductions", "Chunks that a switch's engine reduced."),
    "relayed_bytes": ("relayed_bytes", "Bytes that an xPU passed on for others."),
    "network_failovers": ("network_failovers", "Times that an xPU sent data again by another way."),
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
_HOST_LINK_LABELS = ("link", "sender", "network")
_LINK_LABELS = ("link", "sender", "firmware", "network")
_DEVICE_LABELS = ("device", "firmware", "network")
_CLASS_LABELS = ("class", "network")
# The numbers that may give way to a star, tried in turn: none, those of nodes and parallel cables, and all.
_NUMBERS_TO_HIDE = (r"(?!)", r"(?<=nic|xpu)\d+|(?<=:)\d+", r"\d+")


def _labels_for(names: Sequence[str]) -> list[str]:
    """A label for each name, with as few numbers hidden as keeps the series within `MOST_NAMES`."""
    for numbers in _NUMBERS_TO_HIDE:
        labels = [re.sub(numbers, "*", name) for name in names]
        if len(set(labels)) <= MOST_NAMES:
            return labels
    return ["*"] * len(names)


def _label_of_end(link: str, end: int) -> str:
    """The first or second device in a label such as 'leaf0-spine*:*'. A lone star stands for both."""
    devices = link.partition(":")[0].split("-")
    return devices[0] if end == 0 else devices[-1]


def _host_link_labels(plan: Plan, network_of: Mapping[str, str]) -> dict[str, tuple[str, str, str]]:
    """The values of `_HOST_LINK_LABELS`, by the name of each direction."""
    directions = [each for nic, xpu in plan.xpu_of.items() for each in (f"{xpu}->{nic}", f"{nic}->{xpu}")]
    labels = {}
    for direction, label in zip(directions, _labels_for(directions), strict=True):
        sender, _, receiver = label.partition("->")
        link = f"{sender}-{receiver}" if direction.startswith("xpu") else f"{receiver}-{sender}"
        nic = next(end for end in direction.split("->") if end in plan.xpu_of)
        labels[direction] = (link, sender, network_of[nic])
    return labels


class Exposition:
    """What is counted in one fabric's observations, and under which labels."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Whoever reads job after job replaces this as each begins.
        self.recent_errors = RecentErrors()
        # Prometheus takes an empty label for none, so the series of a fabric with one network have none.
        self._networks = {network: network.title if plan.scale_up else "" for network in plan.networks}
        xpus = plan.xpu_names
        nics_and_switches = [*plan.xpu_of, *plan.switches]
        network_of = {name: self._networks[plan.network_of(name)] for name in nics_and_switches}
        names = [*xpus, *nics_and_switches]
        # The values of `_DEVICE_LABELS`, by the device's name.
        self._devices = {
            name: (label, plan.firmware.get(name, ""), network_of.get(name, ""))
            for name, label in zip(names, _labels_for(names), strict=True)
        }
        self._host_links = _host_link_labels(plan, network_of)
        # The values of `_LINK_LABELS`, by channel.
        self._links: list[tuple[str, str, str, str]] = []
        cable_labels = _labels_for([cable.name for cable in plan.cables])
        for channel in range(channel_count(len(plan.cables))):
            end = sending_end_of(channel)
            cable = plan.cables[cable_of(channel)]
            firmware = plan.firmware.get(cable.ends[end], "")
            network = self._networks[plan.network_of_cable(cable)]
            link = cable_labels[cable_of(channel)]
            self._links.append((link, _label_of_end(link, end), firmware, network))

    def counted_in(self, observation: Observation) -> Figures:
        figures: Figures = Counter()
        for life in observation.lives:
            network = self._networks[self._plan.network_of(life.name)]
            for field, (metric, _) in _OF_DEVICES.items():
                figures[metric, self._devices[life.name]] += getattr(life.counters, field)
            for port, (field, (metric, _)) in itertools.product(life.reading.ports, _OF_LINKS.items()):
                figures[metric, self._links[port.channel]] += getattr(port, field)
            for each, (field, (metric, _)) in itertools.product(life.reading.classes, _OF_CLASSES.items()):
                figures[metric, (str(each.traffic_class), network)] += getattr(each, field)
            for link, (field, (metric, _)) in itertools.product(
                life.reading.host_links, _OF_HOST_LINKS.items()
            ):
                figures[metric, self._host_links[link.direction]] += getattr(link, field)
            if life.reading.rank is None:
                continue
            for call, latencies in life.reading.rank.latencies.items():
                figures[_LATENCY, (call, _LATENCY_SUM)] += latencies.total
                for bucket, calls in enumerate(latencies.buckets):
                    figures[_LATENCY, (call, str(bucket))] += calls
        return figures

    def counters(self, figures: Figures) -> Iterator[Metric]:
        """Every series starts at 0, or a rate would miss its first rise."""
        classes = {labels for metric, labels in figures if metric == "round_trips"}
        numbers = [str(number + 1) for number in range(len(self._plan.classes))]
        classes.update(itertools.product(numbers, self._networks.values()))
        for table, keys, series in (
            (_OF_LINKS, _LINK_LABELS, set(self._links)),
            (_OF_HOST_LINKS, _HOST_LINK_LABELS, set(self._host_links.values())),
            (_OF_DEVICES, _DEVICE_LABELS, set(self._devices.values())),
            (_OF_CLASSES, _CLASS_LABELS, classes),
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
        """`dead` names devices, and `states` has the state of each cable by its name, as in `status`."""
        lives = latest.lives if latest else []
        ports = [port for life in lives if not life.has_died for port in life.reading.ports]
        yield from self._queue_gauges(ports, is_idle=is_idle)
        yield from self._link_gauges(ports, states, is_idle=is_idle)
        yield self._bit_error_rates(ports)
        yield self._host_link_speeds(lives, states, is_idle=is_idle)
        alive: dict[tuple[str, ...], list[bool]] = defaultdict(list)
        for name, labels in self._devices.items():
            alive[labels].append(name not in dead)
        meaning = "1 while it is alive; for several, the share that are."
        yield self._gauge("device_up", meaning, _DEVICE_LABELS, _shares(alive))
        figures = {(label,): self._plan.figures_of(network) for network, label in self._networks.items()}
        rtts = {labels: each.round_trip / SECOND for labels, each in figures.items()}
        frames = {labels: each.frame for labels, each in figures.items()}
        yield self._gauge("idle_round_trip_seconds", "The longest on an idle fabric.", ("network",), rtts)
        yield self._gauge("frame_bytes", "The size of a full frame.", ("network",), frames)

    def _queue_gauges(self, ports: list[PortReading], *, is_idle: bool) -> Iterator[Metric]:
        for field, (metric, meaning) in _LINK_GAUGES.items():
            fullest = dict.fromkeys(self._links, 0)
            # Between jobs every queue is empty, whatever it held when it was last read.
            if not (is_idle and field == "queue_bytes"):
                for port in ports:
                    labels = self._links[port.channel]
                    fullest[labels] = max(fullest[labels], getattr(port, field))
            yield self._gauge(metric, meaning, _LINK_LABELS, fullest)

    def _link_gauges(
        self, ports: list[PortReading], states: Mapping[str, str], *, is_idle: bool
    ) -> Iterator[Metric]:
        read_rates = {port.channel: port.rate for port in ports}
        planned = Counter[tuple[str, ...]]()
        actual = Counter[tuple[str, ...]]()
        up: dict[tuple[str, ...], list[bool]] = defaultdict(list)
        for channel, labels in enumerate(self._links):
            cable = self._plan.cables[cable_of(channel)]
            state = states.get(cable.name)
            rate = cable.rates[sending_end_of(channel)]
            planned[labels] += rate // 8
            # Between jobs, the rate that was last read holds only for a cable that is still degraded.
            if not is_idle or state == CableState.DEGRADED:
                rate = read_rates.get(channel, rate)
            actual[labels] += rate // 8
            link, *_, network = labels
            up[link, network].append(cable.in_service and state != CableState.DOWN)
        meaning = "The rate of the link in the plan."
        yield self._gauge("link_planned_bytes_per_second", meaning, _LINK_LABELS, planned)
        yield self._gauge("link_speed_bytes_per_second", "Its rate as last read.", _LINK_LABELS, actual)
        meaning = "1 while it has light; for several, the share that do."
        yield self._gauge("link_up", meaning, ("link", "network"), _shares(up))

    def _bit_error_rates(self, ports: list[PortReading]) -> Metric:
        """Links that share a series give their worst, since a sum of counters would hide one bad optic."""
        self.recent_errors.note(ports)
        worst = dict.fromkeys(self._links, 0.0)
        for port in ports:
            labels = self._links[port.channel]
            worst[labels] = max(worst[labels], self.recent_errors.ber(port))
        meaning = "The bit error rate before FEC as last read, or 0 if too few errors tell it."
        return self._gauge("link_pre_fec_ber", meaning, _LINK_LABELS, worst)

    def _host_link_speeds(self, lives: list[Life], states: Mapping[str, str], *, is_idle: bool) -> Metric:
        speeds = dict.fromkeys(self._host_links.values(), 0)
        for each in (link for life in lives if not life.has_died for link in life.reading.host_links):
            is_current = not is_idle or states.get(each.link) == CableState.DEGRADED
            rate = each.rate if is_current else each.planned_rate
            speeds[self._host_links[each.direction]] += rate // 8
        meaning = "The rate of the host link as last read, and 0 before the first job."
        return self._gauge("host_link_speed_bytes_per_second", meaning, _HOST_LINK_LABELS, speeds)

    def _gauge(self, name: str, meaning: str, keys: Sequence[str], values: Mapping[Any, float]) -> Metric:
        return self.family(GaugeMetricFamily, name, meaning, keys, values)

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
