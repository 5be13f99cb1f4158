"""htsim's `.topo`: a fat tree of two or three tiers, whose wiring follows from its radixes."""

from __future__ import annotations

from fractions import Fraction

from fabriclab.core.errors import suggest
from fabriclab.core.units import parse_rate, parse_time
from fabriclab.orchestrator.files.words import ANY_COUNT, ImportFile, Word
from fabriclab.orchestrator.importing.graph import Graph, Link, require_size

_HEADER_KEYS = ("nodes", "tiers", "podsize")
_DROPPED_KEYS = ("queue_up", "queue_down")
_TIER_KEYS = (
    "downlink_speed_gbps",
    "downlink_latency_ns",
    "radix_down",
    "radix_up",
    "oversubscribed",
    "bundle",
    "switch_latency_ns",
    *_DROPPED_KEYS,
)
_DEFAULTS = {"oversubscribed": "1", "bundle": "1", "switch_latency_ns": "0"}
_TIER_NAMES = ("leaf", "spine", "core")


class _Block:
    """The keys of the header, or of one tier."""

    def __init__(self, source: ImportFile, name: str, line: int) -> None:
        self.line = line
        self._source = source
        self._name = name
        self.words: dict[str, Word] = {}

    def word(self, key: str) -> Word:
        if key not in self.words and key not in _DEFAULTS:
            raise self._source.error(self.line, f"{self._name} has no {key}; add it")
        return self.words.get(key) or Word(_DEFAULTS[key], self.line)

    def count(self, key: str, *, least: int = 1, most: int = ANY_COUNT) -> int:
        return self._source.whole(self.word(key), key, least=least, most=most)

    def time(self, key: str) -> int:
        return self._source.parsed(self.word(key), key, lambda text: parse_time(f"{text}ns"))

    @property
    def rate(self) -> int:
        key = "downlink_speed_gbps"
        return self._source.parsed(self.word(key), key, lambda text: parse_rate(f"{text}Gbps"))

    def divide(self, amount: int | Fraction, key: str, what: str) -> int:
        """Divides `amount`, which `what` names, by the key's value. It must come out even."""
        parts = Fraction(amount) / self.count(key)
        if parts.denominator != 1:
            raise self._source.error(
                self.word(key).line, f"{key}: does not divide {what} ({float(amount):g}); mend one of them"
            )
        return int(parts)

    def require(self, key: str, wanted: int | Fraction) -> None:
        if self.count(key) != wanted:
            raise self._source.error(
                self.word(key).line, f"{key}: the other figures make it {float(wanted):g}; mend one of them"
            )


def _read_blocks(source: ImportFile) -> tuple[_Block, list[_Block]]:
    """The header, and the tiers from the bottom up."""
    header = _Block(source, "the header", source.lines[0][0].line)
    tiers: dict[int, _Block] = {}
    block = header
    for word, *values in source.lines:
        key = word.text.lower()
        known = (*(_HEADER_KEYS if block is header else _TIER_KEYS), "tier")
        if key not in known:
            raise source.error(word.line, f"{word.text:.40}: unknown key here; {suggest(key[:40], known)}")
        if len(values) != 1:
            raise source.error(word.line, f"{key}: takes one value; write it like '{key} 2'")
        if key == "tier":
            number = source.whole(values[0], key, most=_tier_count(header) - 1)
            is_repeated = number in tiers
            block = _Block(source, f"tier {number}", word.line)
            tiers[number] = block
        else:
            is_repeated = key in block.words
            block.words[key] = values[0]
        if is_repeated:
            raise source.error(word.line, f"{key}: is given twice; keep one")
        if key in _DROPPED_KEYS:
            source.note("dropped: the sizes of queues; give them as switch.buffer")
    for number in range(_tier_count(header)):
        if number not in tiers:
            raise source.error(source.lines[-1][0].line, f"it ends without tier {number}; add it")
    return header, [tiers[number] for number in sorted(tiers)]


def _tier_count(header: _Block) -> int:
    return header.count("tiers", least=2, most=3)


def read_fat_tree(source: ImportFile) -> Graph:
    header, tiers = _read_blocks(source)
    hosts = header.count("nodes")
    pods = header.divide(hosts, "podsize", "the nodes") if len(tiers) == 3 else 1
    switches, downlinks = _sizes_of_tiers(hosts, tiers)
    require_size(source, header.line, hosts=hosts, switches=sum(switches), links=sum(downlinks))
    leaves, spines = switches[:2]
    if hosts % leaves or leaves % pods or spines % pods:
        problem = f"{leaves} leaves and {spines} spines do not make {pods} equal pods"
        raise source.error(header.line, f"{problem}; mend the radixes")
    pairs = _cabled_pairs(tiers, hosts=hosts, leaves=leaves, spines=spines, pods=pods)
    graph = Graph(hosts=hosts, switches=[], links=[])
    for name, tier, count, pairs_below in zip(_TIER_NAMES, tiers, switches, pairs, strict=False):
        graph.switches += [f"{name}{index}" for index in range(count)]
        rate = tier.rate
        delay = tier.time("downlink_latency_ns")
        bundle = tier.count("bundle")
        graph.links += [Link(pair, rate=rate, delay=delay) for pair in pairs_below for _ in range(bundle)]
        graph.latencies[f"{name}*"] = tier.time("switch_latency_ns")
    return graph


def _sizes_of_tiers(hosts: int, tiers: list[_Block]) -> tuple[list[int], list[int]]:
    """How many switches each tier has, and how many cables lead down from it."""
    switches = []
    downlinks = [hosts * tiers[0].count("bundle")]
    for number, tier in enumerate(tiers):
        switches.append(tier.divide(downlinks[number], "radix_down", "the tier's downlinks"))
        if tier is not tiers[-1]:
            for_full_rate = Fraction(downlinks[number] * tier.rate, tiers[number + 1].rate)
            uplinks = tier.divide(for_full_rate, "oversubscribed", "the uplinks that it needs")
            tier.require("radix_up", Fraction(uplinks, switches[number]))
            downlinks.append(uplinks)
    return switches, downlinks


def _cabled_pairs(
    tiers: list[_Block], *, hosts: int, leaves: int, spines: int, pods: int
) -> list[list[tuple[str, str]]]:
    """For each tier, the pairs of a device below it and a switch in it that a bundle of cables joins."""
    hosts_per_leaf = hosts // leaves
    leaves_per_pod = leaves // pods
    spines_per_pod = spines // pods
    tiers[0].require("radix_up", spines_per_pod * tiers[1].count("bundle"))
    to_leaves = [(f"nic{host}", f"leaf{host // hosts_per_leaf}") for host in range(hosts)]
    to_spines = [
        (f"leaf{leaf}", f"spine{leaf // leaves_per_pod * spines_per_pod + index}")
        for leaf in range(leaves)
        for index in range(spines_per_pod)
    ]
    if len(tiers) == 2:
        return [to_leaves, to_spines]
    tiers[2].require("radix_down", pods * tiers[2].count("bundle"))
    cores_per_spine = tiers[2].divide(tiers[1].count("radix_up"), "bundle", "the radix_up below")
    to_cores = [
        (f"spine{spine}", f"core{spine % spines_per_pod + index * spines_per_pod}")
        for spine in range(spines)
        for index in range(cores_per_spine)
    ]
    return [to_leaves, to_spines, to_cores]
