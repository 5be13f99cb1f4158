"""The networks that an xPU is on, and its choice among them: scale-up in its domain, scale-out beyond."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from fabriclab.model.addresses import NetworkId
from fabriclab.model.device import Context
from fabriclab.nodes.hostlink import SHORT_BYTES, Commands, Outbound
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.failover import Failover


class Networks:
    def __init__(self, context: Context, attachments: list[Attachment], barred: Collection[int]) -> None:
        """`barred` are the xPUs that may not relay for this one."""
        self.attachments = attachments
        # It numbers transfers and receipts. A receipt of 0 is none.
        self.numbers = itertools.count(1)
        # With one way to each peer there is nothing to fail over to, and the transport alone is enough.
        has_relays = attachments[0].plan.connectivity is not None
        self.failover = Failover(context, attachments, self.numbers, barred) if has_relays else None
        self._fabric = context.fabric
        self._xpu = context.address

    def of_group(self, members: Sequence[int]) -> Attachment:
        """The network whose engines and software serve a group. It does not change when parts fail."""
        return self.attachments[self._fabric.network_among(members)]

    def towards(self, peer: int) -> Attachment:
        """The network that leads to this peer in the healthy fabric."""
        return self.of_group((self._xpu, peer))

    def of_engine(self, engine: int) -> Attachment:
        return self.attachments[self._fabric.network_of(engine)]

    def call_cost(self, members: Sequence[int]) -> int:
        """Software's time at the start of a collective. One that may use both networks pays the dearer."""
        inside_a_domain = self.of_group(members).id is NetworkId.SCALE_UP
        used = self.attachments[NetworkId.SCALE_UP :] if inside_a_domain else self.attachments
        return max(attachment.plan.software.call for attachment in used)

    def send(self, peer: int, bursts: Iterator[Outbound], transfer_size: int, flow: int) -> None:
        if self.failover:
            self.failover.send(peer, bursts, transfer_size)
        elif transfer_size <= SHORT_BYTES:
            self.attachments[0].link.send_short(next(bursts), transfer_size)
        else:
            with_sizes = ((burst, len(burst.payload)) for burst in bursts)
            self.attachments[0].link.send_bursts(peer, with_sizes, queue=flow)

    def send_commands(self, item: Commands) -> None:
        if self.failover:
            self.failover.send(item.peer, iter([item]), len(item.commands))
        else:
            self.attachments[0].link.send_commands(item)

    @property
    def is_busy(self) -> bool:
        is_refusing = self.failover is not None and bool(self.failover.refusals)
        return is_refusing or any(attachment.link.is_busy for attachment in self.attachments)
