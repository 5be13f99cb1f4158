"""htsim's `.topo`: a fat tree of two or three tiers, whose wiring follows from its radixes."""

from __future__ import annotations

import itertools
from fractions import Fraction

from fabriclab.core.errors import suggest
from fabriclab.core.units import parse_rate, parse_time
from fabriclab.orchestrator.importing.graph import Graph, Link, require_size
from fabriclab.orchestrator.importing.source import ImportFile, Word

_HEADER = "nodes", "tiers", "podsize"
_DROPPED = "queue_up", "queue_down"
_OF_A_TIER = (
    "downlink_speed_gbps",
    "downlink_latency_ns",
    "radix_down",
    "radix_up",
    "oversubscribed",
    "bundle",
    "switch_latency_ns",
    *_DROPPED,
)
_DEFAULTS = {"oversubscribed": "1", "bundle": "1", "switch_latency_ns": "0"}
_NAMES = "leaf", "spine", "core"


class _Block:
    def __init__(self, source: ImportFile, name: str, line: int) -> None:
        self.line = line
        self._source = source
        self._name = name
        self.words: dict[str, Word] = {}

    def word(self, key: str) -> Word:
        if key not in self.words and key not in _DEFAULTS:
            raise self._source.error(self.line, f"{self._name} has no {key}; add it")
        return self.words.get(key) or Word(_DEFAULTS[key], self.line)

    def count(self, key: str, most: int = 10**15, least: int = 1) -> int:
        return self._source.whole(self.word(key), key, most, least)

    def time(self, key: str) -> int:
        return self._source.parsed(self.word(key), key, lambda text: parse_time(f"{text}ns"))

    @property
    def rate(self) -> int:
        key = "downlink_speed_gbps"
        return self._source.parsed(self.word(key), key, lambda text: parse_rate(f"{text}Gbps"))

    def share(self, amount: int | Fraction, key: str, what: str) -> int:
        """`amount` over the key's figure, which must come out even."""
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


def _blocks(source: ImportFile) -> tuple[_Block, list[_Block]]:
    header = block = _Block(source, "the header", source.lines[0][0].line)
    tiers: dict[int, _Block] = {}
    for word, *values in source.lines:
        key = word.text.lower()
        known = _HEADER if block is header else _OF_A_TIER
        if key not in (*known, "tier"):
            raise source.error(
                word.line, f"{word.text:.40}: unknown key here; {suggest(key[:40], (*known, 'tier'))}"
            )
        if len(values) != 1:
            raise source.error(word.line, f"{key}: takes one value; write it like '{key} 2'")
        number = source.whole(values[0], key, header.count("tiers", 3, 2) - 1) if key == "tier" else None
        if number in tiers or key in block.words:
            raise source.error(word.line, f"{key}: is given twice; keep one")
        if number is None:
            block.words[key] = values[0]
        else:
            tiers[number] = block = _Block(source, f"tier {number}", word.line)
        if key in _DROPPED:
            source.note("dropped: the sizes of queues; give them as switch.buffer")
    for number in range(header.count("tiers", 3, 2)):
        if number not in tiers:
            raise source.error(source.lines[-1][0].line, f"it ends without tier {number}; add it")
    return header, [tiers[number] for number in sorted(tiers)]


def read_fat_tree(source: ImportFile) -> Graph:
    header, tiers = _blocks(source)
    hosts = header.count("nodes")
    pods = header.share(hosts, "podsize", "the nodes") if len(tiers) == 3 else 1
    # By tier: the cables that come up to it, and its switches.
    cables = [hosts * tiers[0].count("bundle")]
    switches = []
    for tier, above in itertools.zip_longest(tiers, tiers[1:]):
        switches.append(tier.share(cables[-1], "radix_down", "the tier's downlinks"))
        if above:
            cables.append(
                tier.share(
                    Fraction(cables[-1] * tier.rate, above.rate),
                    "oversubscribed",
                    "the uplinks that it needs",
                )
            )
            tier.require("radix_up", Fraction(cables[-1], switches[-1]))
    require_size(source, header.line, hosts, sum(switches), sum(cables))
    if hosts % switches[0] or switches[0] % pods or switches[1] % pods:
        raise source.error(
            header.line,
            f"{switches[0]} leaves and {switches[1]} spines do not make {pods} equal pods; mend the radixes",
        )
    leaves = switches[0] // pods
    spines = switches[1] // pods
    tiers[0].require("radix_up", spines * tiers[1].count("bundle"))
    pairs = [
        [(f"nic{host}", f"leaf{host // (hosts // switches[0])}") for host in range(hosts)],
        [
            (f"leaf{leaf}", f"spine{leaf // leaves * spines + n}")
            for leaf in range(switches[0])
            for n in range(spines)
        ],
    ]
    if len(tiers) == 3:
        tiers[2].require("radix_down", pods * tiers[2].count("bundle"))
        cores = tiers[2].share(tiers[1].count("radix_up"), "bundle", "the radix_up below")
        pairs.append(
            [
                (f"spine{spine}", f"core{spine % spines + n * spines}")
                for spine in range(switches[1])
                for n in range(cores)
            ]
        )
    graph = Graph(
        hosts, [f"{name}{n}" for name, count in zip(_NAMES, switches, strict=False) for n in range(count)], []
    )
    for name, tier, own in zip(_NAMES, tiers, pairs, strict=False):
        link = Link(("", ""), tier.rate, tier.time("downlink_latency_ns"))
        graph.links += [link._replace(ends=pair) for pair in own for _ in range(tier.count("bundle"))]
        graph.latencies[f"{name}*"] = tier.time("switch_latency_ns")
    return graph
