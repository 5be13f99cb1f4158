"""What devices count."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec


class Counters(msgspec.Struct):
    """One device's counts; docs/results.md says what each means."""

    frame_hops: int = 0
    wire_bytes: int = 0
    lost: int = 0
    corrupted: int = 0
    congestion_drops: int = 0
    retransmitted: int = 0
    link_replays: int = 0
    switch_reductions: int = 0
    switch_copies: int = 0
    duplicated: int = 0
    reordered: int = 0
    crc_drops: int = 0
    duplicate_drops: int = 0
    timeouts: int = 0
    stale_drops: int = 0
    port_failovers: int = 0
    path_failovers: int = 0
    host_fallbacks: int = 0
    pauses: int = 0
    watchdog_trips: int = 0
    marked: int = 0
    trimmed: int = 0
    queue_bytes_met: int = 0
    partition_refusals: int = 0
    network_failovers: int = 0
    relayed_bytes: int = 0
    giants: int = 0
    scale_out_fallback_bytes: int = 0


# A run without frames has only these. Its result gives the others as None.
COUNTED_BY_FLOWS = ("wire_bytes", "relayed_bytes")


def total(parts: Iterable[Counters]) -> Counters:
    rows = map(msgspec.structs.astuple, parts)
    return Counters(*(sum(column) for column in zip(*rows, strict=True)))


class Activity(msgspec.Struct, array_like=True):
    """What has happened lately, by which the orchestrator tells a job that works from one that hangs.

    `news`, `exchanges`, `wakeups`, `steps`, `deliveries` and `retries` leave out background jobs. Every grant
    of time adds and takes these counts, so each is spelt out there and not looped over.
    """

    # Steps, ranks that ended, and data that told a rank something new.
    news: int = 0
    # Messages and writes, new or not.
    exchanges: int = 0
    wakeups: int = 0
    steps: int = 0
    events: int = 0
    # Collectives that were started.
    calls: int = 0
    # Wake-ups of any program, in the background too.
    all_wakeups: int = 0
    # Times that a connection got its oldest frame through, or gave up.
    deliveries: int = 0
    # Times that a connection timed out, or found its oldest frame lost.
    retries: int = 0
    # The bytes that have reached the foreground's xPUs. They serve only to show progress.
    payload: int = 0

    def add(self, other: Activity) -> None:
        self.news += other.news
        self.exchanges += other.exchanges
        self.wakeups += other.wakeups
        self.steps += other.steps
        self.events += other.events
        self.calls += other.calls
        self.all_wakeups += other.all_wakeups
        self.deliveries += other.deliveries
        self.retries += other.retries
        self.payload += other.payload

    def take(self) -> Activity:
        """The counts so far, which then start again from 0."""
        taken = msgspec.structs.replace(self)
        self.news = 0
        self.exchanges = 0
        self.wakeups = 0
        self.steps = 0
        self.events = 0
        self.calls = 0
        self.all_wakeups = 0
        self.deliveries = 0
        self.retries = 0
        self.payload = 0
        return taken
