"""The NIC's part in a multicast: bursts go up frame by frame on credit, and are put together again."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from typing import NamedTuple

from fabriclab.core.payload import Payload
from fabriclab.model.device import NetworkContext
from fabriclab.model.offload import CREDIT_LOT, Copy, MulticastFrame, encode
from fabriclab.nodes.hostlink import Copied, Delivered, Inbound, OutboundToMany
from fabriclab.nodes.hostlink_ends import LinkToXpu
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.reassembly import Reassembly

# An engine holds up to this many windows and lots of frames for a NIC. One of each would not keep the link
# busy, since credit comes back later than an acknowledgement does.
_CREDIT_WINDOWS = 2
_CREDIT_LOTS = 2


class _WaitingFrame(NamedTuple):
    # Every engine on its route, the root first.
    engines: list[int]
    descriptor: bytes
    payload: Payload
    # That of its burst, on the last frame.
    receipt: int


class NicMulticast:
    def __init__(self, context: NetworkContext, endpoint: Endpoint, to_xpu: LinkToXpu) -> None:
        transport = context.network.transport
        self._address = context.address
        self._fabric = context.fabric
        self._generation = context.generation
        self._mtu = transport.mtu
        self._endpoint = endpoint
        self._to_xpu = to_xpu
        self._bursts = itertools.count()
        self._credit = _CREDIT_WINDOWS * transport.window + _CREDIT_LOTS * CREDIT_LOT
        # By engine: the frames for which it has not returned credit.
        self._charged: Counter[int] = Counter()
        # By root engine.
        self._waiting: dict[int, deque[_WaitingFrame]] = {}
        self._reassembly = Reassembly()

    def from_xpu(self, item: OutboundToMany) -> None:
        burst = next(self._bursts)
        step = item.burst * self._mtu
        offsets = range(0, len(item.payload) or 1, step)
        queue = self._waiting.setdefault(item.engines[0], deque())
        for index, at in enumerate(offsets):
            copy = Copy(
                origin=self._address,
                burst=burst,
                index=index,
                frames=len(offsets),
                descriptor=item.descriptor if index == 0 else b"",
            )
            descriptor = encode(MulticastFrame(item.route, copy))
            receipt = item.receipt if at == offsets[-1] else 0
            queue.append(_WaitingFrame(item.engines, descriptor, item.payload[at : at + step], receipt))
        self._send_from(queue)

    def on_credit(self, engine: int) -> None:
        self._charged[engine] -= CREDIT_LOT
        for queue in self._waiting.values():
            self._send_from(queue)

    def forget(self, engines: tuple[int, ...]) -> None:
        """An engine that has restarted no longer knows of the credit that it owed."""
        for engine in engines:
            del self._charged[engine]

    def _send_from(self, queue: deque[_WaitingFrame]) -> None:
        while queue and all(self._charged[engine] < self._credit for engine in queue[0].engines):
            engines, descriptor, payload, receipt = queue.popleft()
            self._charged.update(engines)
            frames = -(-len(payload) // self._mtu) or 1
            self._endpoint.send(engines[0], descriptor, payload, ack_at_once=False, burst=frames)
            if receipt:
                self._to_xpu.send(Delivered(receipt))

    def on_copy(self, copy: Copy, payload: Payload) -> None:
        whole = self._reassembly.add(
            (copy.origin, copy.burst), copy.index, copy.frames, copy.descriptor, payload
        )
        if whole:
            burst = Inbound(self._fabric.xpu_of(copy.origin), *whole)
            self._to_xpu.send(Copied(self._generation, burst))

    def frames_held(self) -> int:
        return len(self._reassembly) + sum(map(len, self._waiting.values()))
