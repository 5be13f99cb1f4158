"""Transfers of any length between xPUs: cut into bursts here, and written in place as they land."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec

from fabriclab.core.payload import Blank, Payload, write_parts
from fabriclab.model.device import Context
from fabriclab.model.frames import NO_BYTES
from fabriclab.model.offload import Tree
from fabriclab.model.trees import engines_in
from fabriclab.nodes.hostlink import (
    SHORT_BYTES,
    Burst,
    Inbound,
    Outbound,
    OutboundToMany,
    ToEngine,
    frames_per_burst,
)
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.descriptors import Descriptor, Envelope, Put, Reply, Request
from fabriclab.nodes.services.base.memory import foreign_key
from fabriclab.nodes.services.base.networks import Networks
from fabriclab.nodes.services.base.pacing import OnSettled, Pacer, limit_for
from fabriclab.nodes.services.base.progress import Progress

# This much of a burst is enough to tell whether its bytes are new to the rank.
_SAMPLE_BYTES = 4096
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


@dataclass(slots=True)
class Landing:
    """Where an incoming transfer goes (None for nowhere), and what to do once all of it has."""

    memory: Payload | None
    on_landed: Callable[[], None]
    landed: int = 0
    descriptor: Descriptor | None = None


@dataclass(slots=True)
class _Receipt:
    """A transfer whose sender wants to hear when it has been delivered."""

    peer: int
    bursts_left: int
    on_settled: OnSettled


class Arriving(NamedTuple):
    """The payload of a transfer whose first burst has arrived."""

    size: int
    is_blank: bool

    def new_memory(self) -> Payload:
        return Blank(self.size) if self.is_blank else memoryview(bytearray(self.size))


# Called with the peer and the descriptor when the first burst of a transfer arrives.
Opener = Callable[[int, Any, Arriving], Landing]


def _is_refusal(envelope: Envelope) -> bool:
    return isinstance(envelope.descriptor, Reply) and bool(envelope.descriptor.refusal) and not envelope.size


class Transfers:
    def __init__(self, context: Context, networks: Networks, progress: Progress) -> None:
        self._context = context
        self._networks = networks
        self._progress = progress
        self._numbers = networks.numbers
        self._openers: dict[type, Opener] = {}
        # By peer and transfer. Multicasts are kept apart, since a new generation ends them.
        self._landings: dict[tuple[int, int], Landing] = {}
        self._multicast_landings: dict[Attachment, dict[tuple[int, int], Landing]] = {
            network: {} for network in networks.attachments
        }
        self._receipts: dict[int, _Receipt] = {}
        self._pacer = Pacer()

    def accept(self, kind: type, opener: Opener) -> None:
        """Has `opener` say where each transfer with this kind of descriptor is to land."""
        self._openers[kind] = opener

    def accept_note(self, kind: type, act: Callable[[int, Any], None]) -> None:
        """Like `accept`, for a descriptor that comes with no payload."""
        self._openers[kind] = lambda peer, note, _: Landing(None, partial(act, peer, note))

    def send(
        self,
        peer: int,
        descriptor: Descriptor,
        payload: Payload = NO_BYTES,
        on_settled: OnSettled | None = None,
        *,
        flow: int = 0,
        coarseness: int = 1,
    ) -> None:
        """`on_settled` hears True once the peer's NIC has it all, or False if it never will.

        With a `flow` above 0, it takes turns with the peer's other transfers and does not wait behind them.
        Its bursts are those of a transfer that is `coarseness` times as long.
        """
        number = next(self._numbers)
        size = len(payload)
        transport = self._networks.towards(peer).transport
        nominal_size = size if size <= SHORT_BYTES else size * coarseness
        frames = transport.bursts.of_message(nominal_size // transport.mtu)
        step = frames_per_burst(transport.mtu, frames) * transport.mtu

        def burst_at(receipt: int, offset: int) -> Outbound:
            envelope, part = self._cut(number, descriptor, payload, offset, step)
            return Outbound(
                peer,
                envelope,
                part,
                express=size <= SHORT_BYTES,
                receipt=receipt,
                burst=frames,
                flow=flow,
                ends_flow=offset + step >= size,
            )

        def send_lot(offsets: range, on_lot_settled: OnSettled | None) -> None:
            lot_number = next(self._numbers) if offsets.start else number
            receipt = self._open_receipt(peer, len(offsets), on_lot_settled, lot_number)
            self._networks.send(peer, map(partial(burst_at, receipt), offsets), nominal_size, flow)

        offsets = range(0, size or 1, step)
        if size <= SHORT_BYTES:
            send_lot(offsets, on_settled)
        else:
            self._pacer.send((peer, flow), offsets, send_lot, on_settled, limit_for(transport, step))

    def multicast(
        self,
        trees: list[Tree],
        descriptor: Descriptor,
        payload: Payload,
        address: int | None = None,
        first_tree: int | None = None,
        coarseness: int = 1,
    ) -> None:
        """The bursts take the trees in turn. They carry the `address` these are registered at, if any."""
        number = next(self._numbers)
        if first_tree is None:
            first_tree = number
        size = len(payload)
        network = self._networks.of_engine(trees[0].engine)
        generation = network.generation
        mtu = network.transport.mtu
        frames = network.transport.bursts.of_multicast(size * coarseness // (len(trees) * mtu))
        burst_bytes = frames_per_burst(mtu, frames) * mtu

        def burst_at(tree: Tree, receipt: int, offset: int) -> Burst:
            envelope, part = self._cut(number, descriptor, payload, offset, burst_bytes)
            route = tree if address is None else address
            item = OutboundToMany(generation, route, engines_in(tree), envelope, part, receipt, burst=frames)
            return item, len(part)

        def send_lot(tree: Tree, offsets: range, on_lot_settled: OnSettled | None) -> None:
            receipt = 0
            if on_lot_settled:
                receipt = self._open_receipt(tree.engine, len(offsets), on_lot_settled, next(self._numbers))
            self._send_to_engine(tree.engine, size, map(partial(burst_at, tree, receipt), offsets))

        limit = limit_for(network.transport, burst_bytes)
        offsets = range(0, size or 1, burst_bytes)
        for turn in range(min(len(trees), len(offsets))):
            tree = trees[(first_tree + turn) % len(trees)]
            self._pacer.send(tree.engine, offsets[turn :: len(trees)], partial(send_lot, tree), None, limit)

    def tell_engine(
        self,
        engine: int,
        message: bytes,
        payload: Payload = NO_BYTES,
        on_settled: OnSettled | None = None,
    ) -> None:
        size = len(payload)
        receipt = self._open_receipt(engine, bursts=1, on_settled=on_settled, number=next(self._numbers))
        outbound = Outbound(engine, message, payload, express=size <= SHORT_BYTES, receipt=receipt)
        burst = (ToEngine(self._networks.of_engine(engine).generation, outbound), size)
        self._send_to_engine(engine, size, iter([burst]))

    def _open_receipt(self, peer: int, bursts: int, on_settled: OnSettled | None, number: int) -> int:
        """The number for the bursts' `receipt`, or 0 if nobody wants to hear."""
        if on_settled is None:
            return 0
        self._receipts[number] = _Receipt(peer, bursts, on_settled)
        return number

    def _cut(
        self, number: int, descriptor: Descriptor, payload: Payload, at: int, step: int
    ) -> tuple[bytes, Payload]:
        envelope = Envelope(transfer=number, offset=at, size=len(payload), descriptor=descriptor)
        return _encode(envelope), payload[at : at + step]

    def _send_to_engine(self, engine: int, size: int, bursts: Iterator[Burst]) -> None:
        link = self._networks.of_engine(engine).link
        if size <= SHORT_BYTES:
            link.send_short(*next(bursts))
        else:
            link.send_bursts(engine, bursts)

    def on_inbound(self, item: Inbound, copied_by: Attachment | None = None) -> None:
        """`copied_by` is the network whose engines have brought it, if it came by multicast."""
        envelope = _decode(item.descriptor)
        landings = self._multicast_landings[copied_by] if copied_by else self._landings
        is_admitted = self._context.fabric.tenancy.admits(item.peer, self._context.address)
        if not is_admitted and not _is_refusal(envelope):
            self._refuse(item.peer, envelope)
            return
        key = (item.peer, envelope.transfer)
        landing = landings.pop(key, None)
        if landing is None:
            arriving = Arriving(envelope.size, is_blank=isinstance(item.parts[0], Blank))
            landing = self._openers[type(envelope.descriptor)](item.peer, envelope.descriptor, arriving)
            landing.descriptor = envelope.descriptor
        end = write_parts(landing.memory, envelope.offset, item.parts)
        landing.landed += end - envelope.offset
        if landing.landed == envelope.size:
            landing.on_landed()
        else:
            landings[key] = landing
            self._progress.was_read(item.parts[0][:_SAMPLE_BYTES], item.peer, envelope.offset)

    def partly_landed(self) -> Iterable[Landing]:
        return self._landings.values()

    def _refuse(self, peer: int, envelope: Envelope) -> None:
        """Refuses a transfer from another job's xPU, once, at its first burst."""
        if envelope.offset:
            return
        self._context.counters.partition_refusals += 1
        request = envelope.descriptor
        if isinstance(request, Request) and not (isinstance(request, Put) and request.posted):
            self.send(peer, Reply(request.number, foreign_key(self._context, peer)))

    def on_delivered(self, number: int) -> None:
        receipt = self._receipts.get(number)
        if receipt:
            receipt.bursts_left -= 1
            if not receipt.bursts_left:
                self._receipts.pop(number).on_settled(True)

    def on_unreachable(self, peer: int) -> None:
        self._fail_receipts(lambda address: address == peer)

    def on_new_generation(self, network: Attachment) -> None:
        def is_its_engine(peer: int) -> bool:
            return self._context.fabric.is_switch(peer) and self._networks.of_engine(peer) is network

        network.link.drop_bursts(to=is_its_engine)
        self._multicast_landings[network].clear()
        self._fail_receipts(is_its_engine)

    def _fail_receipts(self, to: Callable[[int], bool]) -> None:
        failed = [number for number, receipt in self._receipts.items() if to(receipt.peer)]
        for number in failed:
            self._receipts.pop(number).on_settled(False)
