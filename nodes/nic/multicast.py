"""The NIC's part in a multicast: bursts go up frame by frame on credit, and are put together again."""

from __future__ import annotations

import itertools
from collections import Counter, deque

from fabriclab.model.device import Context
from fabriclab.model.offload import CREDIT_LOT, Copy, MulticastFrame, encode
from fabriclab.nodes.hostlink import Copied, Inbound, LinkToXpu, OutboundToMany
from fabriclab.transport.endpoint import Endpoint
from fabriclab.transport.reassembly import Reassembly


class NicMulticast:
    def __init__(self, context: Context, endpoint: Endpoint, host: LinkToXpu) -> None:
        transport = context.fabric.transport
        self._address = context.address
        self._generation = context.generation
        self._mtu = transport.mtu
        self._endpoint = endpoint
        self._host = host
        self._bursts = itertools.count()
        # The most frames that one engine holds for this NIC: credit comes back later than an acknowledgement.
        self._credit = 2 * transport.window + 2 * CREDIT_LOT
        self._charged: Counter[int] = Counter()
        # Per root engine: each waiting frame's engines, descriptor and payload.
        self._waiting: dict[int, deque[tuple[list[int], bytes, memoryview]]] = {}
        self._reassembly = Reassembly()

    def from_xpu(self, item: OutboundToMany) -> None:
        burst = next(self._bursts)
        offsets = range(0, len(item.payload) or 1, self._mtu)
        queue = self._waiting.setdefault(item.engines[0], deque())
        for index, at in enumerate(offsets):
            copy = Copy(self._address, burst, index, len(offsets), b"" if index else item.descriptor)
            queue.append(
                (item.engines, encode(MulticastFrame(item.route, copy)), item.payload[at : at + self._mtu])
            )
        self._send_from(queue)

    def on_spent(self, engine: int) -> None:
        self._charged[engine] -= CREDIT_LOT
        for queue in self._waiting.values():
            self._send_from(queue)

    def _send_from(self, queue: deque[tuple[list[int], bytes, memoryview]]) -> None:
        while queue and all(self._charged[engine] < self._credit for engine in queue[0][0]):
            engines, descriptor, payload = queue.popleft()
            self._charged.update(engines)
            self._endpoint.send(engines[0], descriptor, payload, ack_at_once=False)

    def on_copy(self, copy: Copy, payload: memoryview) -> None:
        whole = self._reassembly.add(
            (copy.origin, copy.burst), copy.index, copy.frames, copy.descriptor, payload
        )
        if whole:
            self._host.send(Copied(self._generation, Inbound(copy.origin, *whole)))

    def frames_held(self) -> int:
        return len(self._reassembly) + sum(map(len, self._waiting.values()))
