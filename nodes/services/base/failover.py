"""Brings each burst to its peer exactly once, though the way there may change while it is under way.

The transport does that only within one connection. When a NIC dies or loses its cables, its xPU cannot tell
which of the bursts that it had handed over got through. So an xPU that has more than one way keeps each
burst, as a *parcel*, until it is known to have arrived. Over one leg, the transport's acknowledgement shows
that, so a healthy fabric carries nothing more. Through relays, the receiving xPU sends an `Arrival` back
along the same way. A relay keeps nothing, and so may die too.

Only the managers' notices change a way. They tell every xPU alike which NICs have a path, which are dead, and
which connections have given up, so the sender also learns of a break on a leg that is not its own. It then
sends each parcel whose way is broken again, by the best way that is open. The first copy may have arrived, or
may yet arrive once a cable is mended, so parcels are numbered for each peer, and the receiver drops a second
copy.

No order is kept here. Spraying reorders bursts even on one network, so messages and posted accesses already
carry numbers of their own, and those hold across networks too.

A drain breaks no way, so a parcel that a NIC has already been given is left to arrive. Only the rest move.

A way over a damped or drained cable is taken only if there is no other. While no way is open, parcels wait
in the transport of a way that may come back, as they do on one network. A peer is given up when that
connection gives up too, or when no such way is left.
"""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from fabriclab.core.payload import Payload, joined
from fabriclab.model.addresses import NetworkId
from fabriclab.model.delay_line import DelayLine
from fabriclab.model.device import Context
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.management import MANAGEMENT_LATENCY, NoWay
from fabriclab.model.ways import MOST_GIVE_UPS, Connectivity, Way, pair_of, views_of, way_back
from fabriclab.nodes.hostlink import COMMAND_MARK, SHORT_BYTES, Burst, Commands, Inbound, Outbound
from fabriclab.nodes.services.base.attachment import Attachment

# The label of one command among several that share a frame: the mark, its number, and its length.
_COMMAND_LABEL = struct.Struct("<cQH")


class Label(msgspec.Struct, array_like=True, gc=False, tag=0):
    """The descriptor of a parcel. A parcel with none of its own inside is a load, a store or an answer."""

    # It counts the parcels from one xPU to another.
    number: int
    descriptor: bytes
    # The rest are only for a parcel that is relayed.
    way: Way = ()
    receipt: int = 0
    transfer_size: int = 0


class FlowLabel(Label, tag=2):
    """That of a parcel of a flow, which has queue pairs of its own on every leg."""

    flow: int = 0
    ends_flow: bool = False


class Arrival(msgspec.Struct, array_like=True, gc=False, tag=1):
    """Tells the sender of a relayed parcel that it has arrived."""

    way: Way
    receipt: int


_encode = msgspec.msgpack.Encoder().encode
decode_label: Callable[[bytes], Label | Arrival] = msgspec.msgpack.Decoder(Label | FlowLabel | Arrival).decode


@dataclass(slots=True)
class _Parcel:
    item: Outbound | Commands
    number: int
    receipt: int
    transfer_size: int
    way: Way
    # Whether a NIC has been given it, and whether its way has been drained since then.
    has_left: bool = False
    is_finishing: bool = False

    @property
    def flow(self) -> int:
        return self.item.flow if isinstance(self.item, Outbound) else 0


@dataclass(slots=True)
class _Seen:
    """The numbers of the parcels that have come from one peer: all below `first_missing`, and some more."""

    first_missing: int = 0
    beyond: set[int] = field(default_factory=set)

    def is_new(self, number: int) -> bool:
        """It is not new the next time."""
        if number < self.first_missing or number in self.beyond:
            return False
        self.beyond.add(number)
        while self.first_missing in self.beyond:
            self.beyond.remove(self.first_missing)
            self.first_missing += 1
        return True


class Failover:
    # These hear what they would hear from a NIC if there were only one way.
    on_inbound: Callable[[Inbound], None]
    on_commands: Callable[[Commands], None]
    on_delivered: Callable[[int], None]
    on_unreachable: Callable[[int], None]

    def __init__(
        self,
        context: Context,
        attachments: Sequence[Attachment],
        receipts: Iterator[int],
        barred: Collection[int],
    ) -> None:
        """`barred` are the xPUs of other jobs, which do not relay for this one."""
        # By receipt, oldest first.
        self.parcels: dict[int, _Parcel] = {}
        self.refusals = DelayLine(context)
        self._context = context
        self._xpu = context.address
        self._attachments = attachments
        self._receipts = receipts
        self._barred = barred
        # These are by peer.
        self._sent: Counter[int] = Counter()
        self._seen: defaultdict[int, _Seen] = defaultdict(_Seen)
        self._give_ups: Counter[int] = Counter()
        self._lost: set[int] = set()
        self._chosen: dict[int, Way | None] = {}
        # Since when no way has been open, for the peers that have none.
        self._cut_off_at: dict[int, int] = {}
        self._look_at_networks()

    # Choosing.

    def _look_at_networks(self) -> None:
        healthy = []
        planned = []
        for attachment in self._attachments:
            now = attachment.connectivity
            assert now and attachment.plan.connectivity
            healthy.append(now)
            planned.append(attachment.plan.connectivity)
        self._networks: list[Connectivity] = healthy
        self._healthy, self._usable, self._mendable = views_of(
            healthy, planned, self._context.fabric.domain_of
        )
        self._chosen.clear()
        for peer in list(self._cut_off_at):
            if self._usable.find(self._xpu, peer, self._barred):
                del self._cut_off_at[peer]

    def way_to(self, peer: int) -> Way | None:
        if peer in self._lost:
            return None
        if peer not in self._chosen:
            ends = (self._xpu, peer, self._barred)
            way = self._healthy.find(*ends) or self._usable.find(*ends)
            if way is None:
                self._cut_off_at.setdefault(peer, self._context.queue.now)
            self._chosen[peer] = way or self._mendable.find(*ends)
        return self._chosen[peer]

    def on_notice(self, dead_nodes: Collection[int], *, is_planned: bool = False) -> None:
        """Sends the parcels whose ways have broken by others, and gives up the peers that have none."""
        self._look_at_networks()
        for peer in dead_nodes:
            if peer not in self._lost:
                self._lose(peer)
        stuck: dict[int, list[_Parcel]] = {}
        for parcel in self.parcels.values():
            if self._healthy.is_open(parcel.way):
                parcel.is_finishing = False
                continue
            may_finish = parcel.is_finishing or (is_planned and parcel.has_left)
            parcel.is_finishing = may_finish and self._usable.is_open(parcel.way)
            if not parcel.is_finishing:
                stuck.setdefault(parcel.item.peer, []).append(parcel)
        for peer, parcels in stuck.items():
            self._find_another_way(peer, parcels, is_planned=is_planned)

    @property
    def is_finishing(self) -> bool:
        return any(parcel.is_finishing for parcel in self.parcels.values())

    def _find_another_way(self, peer: int, parcels: list[_Parcel], *, is_planned: bool) -> None:
        has_given_up = any(self._has_given_up(parcel.way) for parcel in parcels)
        if has_given_up:
            self._give_ups[peer] += 1
        way = self.way_to(peer)
        has_waited_in_vain = has_given_up and self._is_long_cut_off(peer)
        if way is None or self._give_ups[peer] >= MOST_GIVE_UPS or has_waited_in_vain:
            self._give_up(peer)
            return
        # A parcel moves only to a way that is in a better state than its own.
        view = next(ways for ways in (self._healthy, self._usable, self._mendable) if ways.is_open(way))
        parcels = [parcel for parcel in parcels if not view.is_open(parcel.way)]
        if parcels:
            if not is_planned:
                self._context.counters.network_failovers += 1
            self._context.info("changed way", peer=peer, relays=[leg.sender for leg in way[1:]])
            self._dispatch(peer, parcels, way)

    def _is_long_cut_off(self, peer: int) -> bool:
        """A connection may give up over an old outage just as the last way flaps, and that is ridden out."""
        now = self._context.queue.now
        give_up = min(attachment.transport.give_up for attachment in self._attachments)
        return now - self._cut_off_at.get(peer, now) >= give_up // 2

    def _has_given_up(self, way: Way) -> bool:
        return any(pair_of(leg.sender, leg.receiver) in self._networks[leg.network].given_up for leg in way)

    def _give_up(self, peer: int) -> None:
        self._context.runtime.report(NoWay(self._context.queue.now, self._xpu, peer))
        self._lose(peer)

    def _lose(self, peer: int) -> None:
        self._lost.add(peer)
        self.parcels = {receipt: each for receipt, each in self.parcels.items() if each.item.peer != peer}
        # The error takes time, so that a program which tries again at once cannot stop the clock.
        self.refusals.at(self._context.queue.now + MANAGEMENT_LATENCY, partial(self.on_unreachable, peer))

    # Sending.

    def send(self, peer: int, items: Iterator[Outbound | Commands], transfer_size: int) -> None:
        way = self.way_to(peer)
        if way is None:
            refuse = self._lose if peer in self._lost else self._give_up
            refuse(peer)
            return
        parcels = []
        for item in items:
            parcel = _Parcel(item, self._sent[peer], next(self._receipts), transfer_size, way)
            self._sent[peer] += 1
            self.parcels[parcel.receipt] = parcel
            parcels.append(parcel)
        self._dispatch(peer, parcels, way)

    def _dispatch(self, peer: int, parcels: list[_Parcel], way: Way) -> None:
        first_leg = way[0]
        link = self._attachments[first_leg.network].link
        # By flow.
        long_ones: defaultdict[int, list[_Parcel]] = defaultdict(list)
        for parcel in parcels:
            parcel.way = way
            parcel.has_left = False
            if isinstance(parcel.item, Commands) and len(way) == 1:
                parcel.has_left = True
                commands = parcel.item.commands
                label = _COMMAND_LABEL.pack(COMMAND_MARK, parcel.number, len(commands))
                if self._has_fallen_back(way):
                    self._context.counters.scale_out_fallback_bytes += len(commands)
                link.send_commands(Commands(peer, commands, labels=label, receipt=parcel.receipt))
            elif parcel.transfer_size <= SHORT_BYTES:
                link.send_short(*self._first_burst(parcel))
            else:
                long_ones[parcel.flow].append(parcel)
        for flow, in_line in long_ones.items():
            # The host link takes these one by one, and by then some may have moved on to another way.
            still_here = (each for each in in_line if each.way is way and each.receipt in self.parcels)
            bursts = map(self._first_burst, still_here)
            link.send_bursts(first_leg.receiver, bursts, queue=(self._xpu, peer, flow))

    def _has_fallen_back(self, way: Way) -> bool:
        """Whether this way takes the scale-out network between xPUs that the scale-up one should join."""
        is_inside = self._context.fabric.network_among((self._xpu, way[-1].receiver)) is NetworkId.SCALE_UP
        return is_inside and any(leg.network == NetworkId.SCALE_OUT for leg in way)

    def _first_burst(self, parcel: _Parcel) -> Burst:
        parcel.has_left = True
        item = parcel.item
        if isinstance(item, Commands):
            label = Label(parcel.number, b"")
            payload = item.commands
        elif item.flow:
            label = FlowLabel(parcel.number, item.descriptor, flow=item.flow, ends_flow=item.ends_flow)
            payload = item.payload
        else:
            label = Label(parcel.number, item.descriptor)
            payload = item.payload
        if self._has_fallen_back(parcel.way):
            self._context.counters.scale_out_fallback_bytes += len(payload)
        if len(parcel.way) == 1:
            return self._burst(parcel.way, label, payload, parcel.transfer_size, receipt=parcel.receipt)
        label = replace(label, way=parcel.way, receipt=parcel.receipt, transfer_size=parcel.transfer_size)
        return self._burst(parcel.way, label, payload, parcel.transfer_size)

    def _burst(
        self, way: Way, label: Label | Arrival, payload: Payload, transfer_size: int, receipt: int = 0
    ) -> Burst:
        """For this xPU's own leg of the way."""
        leg = next(leg for leg in way if leg.sender == self._xpu)
        transport = self._attachments[leg.network].transport
        item = Outbound(
            peer=leg.receiver,
            descriptor=_encode(label),
            payload=payload,
            express=transfer_size <= SHORT_BYTES,
            receipt=receipt,
            burst=transport.bursts.of_message(transfer_size // transport.mtu),
        )
        if isinstance(label, Arrival):
            item.relayed = None
        elif len(way) > 1:
            item.relayed = (way[0].sender, *(each.receiver for each in way))
        if isinstance(label, FlowLabel):
            item.flow = label.flow
            item.ends_flow = label.ends_flow
        return item, len(payload)

    def _pass_on(self, label: Label | Arrival, payload: Payload = NO_BYTES, transfer_size: int = 0) -> None:
        way = label.way
        leg = next(leg for leg in way if leg.sender == self._xpu)
        link = self._attachments[leg.network].link
        burst = self._burst(way, label, payload, transfer_size)
        if transfer_size <= SHORT_BYTES:
            link.send_short(*burst)
        else:
            flow = label.flow if isinstance(label, FlowLabel) else 0
            link.send_bursts(leg.receiver, iter([burst]), queue=(way[0].sender, way[-1].receiver, flow))

    # Receiving.

    def receive(self, item: Inbound) -> None:
        label = decode_label(item.descriptor)
        is_for_another = bool(label.way) and label.way[-1].receiver != self._xpu
        if isinstance(label, Arrival):
            if is_for_another:
                self._pass_on(label)
            else:
                self.settle(label.receipt)
        elif is_for_another:
            payload = joined(item.parts)
            self._context.counters.relayed_bytes += len(payload)
            self._pass_on(label, payload, label.transfer_size)
        elif label.way:
            self._pass_on(Arrival(way_back(label.way), label.receipt))
            self._open(label.way[0].sender, label, item.parts)
        else:
            self._open(item.peer, label, item.parts)

    def _open(self, sender: int, label: Label, parts: list[Payload]) -> None:
        if not self._is_new(sender, label.number):
            return
        if label.descriptor:
            self.on_inbound(Inbound(sender, label.descriptor, parts))
        else:
            self.on_commands(Commands(sender, joined(parts)))

    def receive_commands(self, item: Commands) -> None:
        start = 0
        for _, number, length in _COMMAND_LABEL.iter_unpack(item.labels):
            if self._is_new(item.peer, number):
                self.on_commands(Commands(item.peer, item.commands[start : start + length]))
            start += length

    def _is_new(self, sender: int, number: int) -> bool:
        is_new = self._seen[sender].is_new(number)
        if not is_new:
            self._context.counters.duplicate_drops += 1
        return is_new

    def settle(self, receipt: int) -> bool:
        """Lets a parcel go once it has arrived. False if there is none with this receipt."""
        parcel = self.parcels.pop(receipt, None)
        if parcel and parcel.item.receipt:
            self.on_delivered(parcel.item.receipt)
        return parcel is not None
