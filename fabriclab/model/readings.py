"""What an operator can read off a device. Times are picoseconds, and rates bits a second."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

import msgspec

from fabriclab.model.settings import Fec

# A collective's latencies are counted in buckets that end at 1, 2, 4, ... us. The last has no end.
LATENCY_BUCKETS = 20


def summed_histograms(*histograms: Sequence[int]) -> tuple[int, ...]:
    """A histogram may leave out the empty bins at its end."""
    return tuple(map(sum, zip_longest(*histograms, fillvalue=0)))


class PortReading(msgspec.Struct, omit_defaults=True):
    """One port's figures. They are of the direction in which it sends, unless a comment says otherwise."""

    channel: int
    sent_bytes: int = 0
    # Frames that the far end never saw, the most of them in a row, and frames that it saw with a bad FCS.
    lost: int = 0
    longest_gap: int = 0
    damaged: int = 0
    replays: int = 0
    # Frames that it discarded as longer than the link's MTU.
    giants: int = 0
    # What the far end's FEC decoder has met: its code, all codewords, those that it corrected with their bad
    # symbols, and those that it could not. The histogram counts corrected ones with 1, 2, ... bad symbols.
    fec: Fec = Fec.NONE
    fec_codewords: int = 0
    fec_corrected: int = 0
    fec_symbols: int = 0
    fec_uncorrectable: int = 0
    fec_histogram: tuple[int, ...] = ()
    # The port's speed and the cable's delay: now, and the worst under which it has sent anything.
    rate: int = 0
    least_rate: int = 0
    delay: int = 0
    most_delay: int = 0
    # Its queues, all classes together for the counts, and the fullest class for the bytes.
    queue_bytes: int = 0
    peak_queue: int = 0
    dropped: int = 0
    # The fewest bytes, its own included, for which the buffer has had to drop or trim a frame.
    least_overflow: int = 0
    trimmed: int = 0
    marked: int = 0
    # How long flow control has held a class back, summed over the classes.
    held_back: int = 0
    # These are of the incoming direction. It is dark while its link is down.
    is_dark: bool = False
    outages: int = 0
    dark_time: int = 0
    pauses_sent: int = 0
    pause_above: int = 0
    peak_ingress: int = 0
    # Frames that came after a pause and found the headroom full. Only a port that has had any gives its
    # headroom, and what the planned cable needs.
    overruns: int = 0
    headroom: int = 0
    headroom_needed: int = 0


class HostLinkReading(msgspec.Struct, omit_defaults=True):
    """One direction of a host link, read at its sending end."""

    # Such as `xpu3->nic3`.
    direction: str
    # What it was built for, as PCIe gives a link's capability beside its status. `cable_rate` is that of the
    # NIC's cables together.
    cable_rate: int
    planned_rate: int
    planned_delay: int
    sent_bytes: int = 0
    busy_time: int = 0
    # Its rate now, and the worst rate and delay under which it has sent anything.
    rate: int = 0
    least_rate: int = 0
    most_delay: int = 0
    stalls: int = 0
    stalled_time: int = 0

    @property
    def link(self) -> str:
        """Such as `xpu3-nic3`, for either direction."""
        sender, _, receiver = self.direction.partition("->")
        return f"{sender}-{receiver}" if sender.startswith("xpu") else f"{receiver}-{sender}"


class ClassReading(msgspec.Struct, omit_defaults=True):
    """All of a NIC's connections in one class."""

    traffic_class: int
    payload_bytes: int = 0
    # The part of it that a congestion controller steered.
    controlled_bytes: int = 0
    # The RTT samples: how many there are, their sum, and the largest.
    round_trips: int = 0
    round_trip_total: int = 0
    round_trip_most: int = 0


# Stands for the xPU of a peer that is a switch's engine.
NO_XPU = -1


class PeerReading(msgspec.Struct, omit_defaults=True):
    """All of a NIC's connections to one other NIC, or to one switch's engine."""

    # The number of that NIC's xPU, or `NO_XPU`.
    xpu: int
    # The bytes that the connections may have in flight together, and the planned path's rate and idle RTT.
    window: int
    rate: int
    round_trip: int
    payload_bytes: int = 0
    # How long data has waited for room in a window, summed over the connections.
    window_wait: int = 0


class HopReading(msgspec.Struct, omit_defaults=True):
    """One hop of a path: the sending device's pipeline and queue, and the cable. Totals are over frames."""

    channel: int
    queue_total: float = 0.0
    queue_most: int = 0
    pipeline_total: float = 0.0
    wait_total: float = 0.0
    wait_most: int = 0
    wire_total: float = 0.0
    delay_most: int = 0


class PathReading(msgspec.Struct, omit_defaults=True):
    """The frames of one watched flow that came to this device by one path."""

    hops: list[HopReading]
    frames: int
    # When the first and the last arrived.
    first: int
    last: int
    # The xPUs that a relayed flow passes, with both its ends.
    relayed: tuple[int, ...] = ()
    payload_bytes: int = 0
    latency_total: float = 0.0
    latency_most: int = 0
    has_bursts: bool = False


class Starvation(msgspec.Struct):
    """The longest time for which a switch's port sent only higher priorities while one class waited."""

    channel: int
    traffic_class: int
    # The class that had the wire at the end of that time.
    served_class: int
    time: int


class ReductionWait(msgspec.Struct):
    """A switch reduction that a rank has joined, and that has not given it a result."""

    # It is the same for all who join one reduction.
    key: int
    # The numbers of the group's xPUs.
    members: list[int]
    since: int
    # Whether the rank has been told that the wait could never end.
    has_failed: bool = False


class EcmpSpread(msgspec.Struct):
    """How many flows a switch's hash has put on each of several equally good ports."""

    channels: tuple[int, ...]
    flows: list[int]


class Latencies(msgspec.Struct):
    """A histogram with `LATENCY_BUCKETS`, and the sum of its samples."""

    total: int
    buckets: list[int]


class RankReading(msgspec.Struct, omit_defaults=True):
    # The first collectives, each with its start, and its end unless it had none.
    calls: list[tuple[str, int, int | None]] = []
    # By collective: the latencies of all the calls that ended.
    latencies: dict[str, Latencies] = {}
    # The time for which it waited on nothing in the fabric, and so computed or slept.
    computing: int = 0
    reductions: list[ReductionWait] = []


class Series(msgspec.Struct, omit_defaults=True):
    """A device's past in slots of `interval`, by the slots' numbers. Slots with nothing are left out."""

    interval: int
    # By channel: the bytes sent, the peak queue, and the frames lost, damaged, dropped or trimmed.
    ports: dict[int, dict[int, tuple[int, int, int]]] = {}
    retransmitted: dict[int, int] = {}


class Reading(msgspec.Struct, omit_defaults=True):
    """All that is read off one device. These structs are stored in a run folder's observed.json."""

    ports: list[PortReading] = []
    # The longest that any of its work waited for the device to take it up.
    stall: int = 0
    # Whether some of its work still waited when it was read.
    is_stalled: bool = False
    series: Series | None = None
    # Of an xPU or a NIC.
    host_links: list[HostLinkReading] = []
    # Of a NIC: `senders` are the NICs that sent it a fair part of what it got.
    classes: list[ClassReading] = []
    senders: int = 0
    # The few peers to which it has sent most, and the one for which it has waited longest on its window.
    peers: list[PeerReading] = []
    # Of a NIC or a switch: the watched flows that end there.
    paths: list[PathReading] = []
    # Of a switch.
    spreads: list[EcmpSpread] = []
    starvations: list[Starvation] = []
    # Of an xPU: by how much its count of clock cycles is behind the time that has passed.
    throttled: int = 0
    # Of an xPU that runs a rank.
    rank: RankReading | None = None
