"""Finds what each flow crosses, by the choices that xPUs, NICs and switches would make for its frames.

An end of a flow is an xPU's index or an engine's address. A flow's way has one or more legs (see `legs`), and
each leg is a connection, whose frames are sprayed (see `spraying`) or keep to a path (see `walking`).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from fabriclab.flow.connections import NO_CONNECTION, Connections, Legs, Paths
from fabriclab.flow.legs import Stage, WayFinder
from fabriclab.flow.network import FlowNetwork
from fabriclab.flow.segments import Segments
from fabriclab.flow.steering import Finders, KeptPaths, Steering
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.host_bursts import BURST_BYTES
from fabriclab.model.ways import Way
from fabriclab.numerics.dtypes import Array
from fabriclab.transport.sender import SPAN_WINDOWS

# Sets of flows are remembered with their paths until they have this many flows in all.
_FLOWS_REMEMBERED = 2**21
# Under go-back-N a loss wastes the RTT until its NAK is back, and half of the next to the restart window.
_RTTS_LOST_GOING_BACK = 1.5
# The losses of a path's channels are added up, which must not reach 1.
_MOST_LOSS = 0.999
# A rate above that of any link. It is finite, so that every flow takes some time.
_NO_LIMIT = 1e9


@dataclass(frozen=True, kw_only=True)
class Routed:
    """Some flows as they are routed at present. Each array has an entry for each."""

    rows: Array
    # The time that an empty frame takes, and what each byte of its payload adds at all the hops together.
    latencies: Array
    byte_times: Array
    # The payload of a frame, the header that each costs, and the payload's share of its network's full frame.
    mtus: Array
    headers: Array
    payload_shares: Array
    # The rate of its slowest channel, the most that its transport reaches, and what it has on an idle fabric.
    # None of them is ever 0, even on a broken path.
    link_rates: Array
    transport_rates: Array
    rates_alone: Array
    # The bytes that it may send before the first acknowledgement is back.
    windows: Array
    # The share of its frames that are lost at random, and how long it takes to find and resend one.
    losses: Array
    repair_times: Array
    relays: Array
    # That of its first leg.
    networks: Array
    # The index of its class among the fabric's.
    classes: Array
    # The name of a connection on its way that gets no answers, or `NO_CONNECTION`.
    silent: Array
    # Whether that is because frames are lost, and not because they wait in a paused device.
    is_broken: Array
    # The queue pairs that share its bytes, and the channel by which the first leaves if it keeps to one port.
    queue_pair_counts: Array
    first_channels: Array
    # If any has several queue pairs: how the first of each is routed, the second, and so on.
    queue_pairs: tuple[Routed, ...] = ()

    def delays(self, sizes: Array) -> Array:
        """How much longer a message takes than its bytes do at its rate. Each hop stores a frame."""
        frames = np.minimum(sizes, self.mtus)
        in_relays = self.relays * np.minimum(sizes - frames, BURST_BYTES) / self.rates_alone
        stored = frames * np.maximum(0, self.byte_times - 1 / self.link_rates)
        delays: Array = self.latencies + stored + in_relays
        return delays + self._waits_for_repairs(sizes) if self.losses.any() else delays

    def _waits_for_repairs(self, sizes: Array) -> Array:
        """The mean wait for a frame that was lost too near the end to be sent again among the others."""
        tail = np.minimum(sizes / self.rates_alone, self.repair_times)
        frames = np.maximum(1, tail * self.rates_alone / self.mtus)
        chance = 1 - (1 - self.losses) ** frames
        # The last of n losses at random times lies 1 / (n + 1) of the tail before its end.
        lost = np.maximum(1, frames * self.losses)
        waits: Array = chance * (self.repair_times - tail / (lost + 1))
        return waits

    def with_headers(self, sizes: Array) -> Array:
        """Capacities allow for the headers of full frames, so a shorter frame counts as a little more."""
        frames = np.maximum(1, np.ceil(sizes / self.mtus))
        amounts: Array = (sizes + frames * self.headers) * self.payload_shares
        return amounts

    def limits(self, sizes: Array) -> Array:
        """The most that each message's rate can be. Its first window does not wait for the transport."""
        sizes = np.maximum(1, sizes)
        at_once = np.minimum(sizes, self.windows)
        fastest = np.maximum(self.link_rates, self.transport_rates)
        limits: Array = sizes / (at_once / fastest + (sizes - at_once) / self.transport_rates)
        return limits

    def patched(self, flows: Array, part: Routed, segments: Segments) -> Routed:
        """A copy in which these flows are routed as in `part`."""
        names = [each.name for each in fields(self) if each.name not in ("rows", "queue_pairs")]
        columns = {name: getattr(self, name).copy() for name in names}
        for name, column in columns.items():
            column[flows] = getattr(part, name)
        rows = segments.stacked([self.rows, part.rows])
        rows[flows] = rows[len(self.rows) :]
        pairs = zip(self.queue_pairs, part.queue_pairs, strict=True)
        queue_pairs = tuple(whole.patched(flows, own, segments) for whole, own in pairs)
        return Routed(rows=rows[: len(self.rows)], queue_pairs=queue_pairs, **columns)


class Router:
    def __init__(self, network: FlowNetwork, segments: Segments) -> None:
        self.connections = Connections(network)
        self._network = network
        self._segments = segments
        fabric = network.fabric
        transports = [each.transport for each in fabric.networks]
        self._most_queue_pairs = max(each.connections for each in transports)
        self._payload_shares = np.array([each.mtu / each.full_frame for each in transports])
        self._class_of = np.zeros(len(network.wiring.names), np.int64)
        self._class_of[list(fabric.class_of)] = [each - DATA_CLASS for each in fabric.class_of.values()]
        self._relaying = segments.number({network.relay_channel: 1})
        self._state = -1
        self._version = -1
        self._routed: dict[tuple[object, ...], Routed] = {}
        self._remembered_flows = 0
        # By network: its paths while it is as planned, and those of them that the next state may use.
        self._planned: list[Finders] = [{} for _ in fabric.networks]
        self._kept: dict[int, KeptPaths] = {}

    def keep_paths_of(self, networks: Mapping[int, Sequence[int]]) -> None:
        """The caller knows each of these networks to be as planned, but for lost cables to some of its NICs.

        It gives the ends of those cables, and calls again whenever the fabric changes.
        """
        self._kept = {number: KeptPaths(self._planned[number], ends) for number, ends in networks.items()}
        self._state = -1

    def _catch_up(self) -> None:
        network = self._network
        if self._version != network.version or self._remembered_flows > _FLOWS_REMEMBERED:
            self._version = network.version
            self._routed.clear()
            self._remembered_flows = 0
        if self._state != network.state:
            self._state = network.state
            self._ways = WayFinder(network)
            self._steering = Steering(network, self._segments, self.connections, self._kept)
            self._has_losses = bool(network.losses.any())
            self._has_mtus = bool(
                np.any(np.isfinite(network.longest_payloads) & (network.longest_payloads > 0))
            )

    def way_between(self, sender: int, receiver: int, barred: Collection[int] = ()) -> Way:
        self._catch_up()
        return self._ways.way_between(sender, receiver, barred)

    def route(
        self,
        senders: Array,
        receivers: Array,
        barred: Collection[int] = (),
        *,
        sizes: Array | None = None,
        turns: Array | None = None,
    ) -> Routed:
        """`barred` are the xPUs that may not relay. Without `sizes`, frames fit every link's MTU.

        `turns` is for flows with queue pairs of their own: how many such went before between the same ends.
        """
        self._catch_up()
        if not self._has_mtus:
            sizes = None
        arrays = (senders, receivers, sizes, turns)
        key = (barred, *(None if each is None else each.tobytes() for each in arrays))
        if key not in self._routed:
            self._remembered_flows += len(senders)
            zeros = np.zeros(len(senders), np.int64)
            senders = senders.astype(np.int64, copy=False)
            receivers = receivers.astype(np.int64, copy=False)
            stages = self._ways.stages(senders, receivers, barred)
            queue_pairs = [
                self._route(
                    senders,
                    receivers,
                    stages,
                    sizes=zeros if sizes is None else sizes,
                    turns=zeros if turns is None else turns,
                    place=place,
                )
                for place in range(self._most_queue_pairs)
            ]
            self._routed[key] = queue_pairs[0] if len(queue_pairs) == 1 else _together(queue_pairs)
        return self._routed[key]

    def _route(
        self, senders: Array, receivers: Array, stages: list[Stage], *, sizes: Array, turns: Array, place: int
    ) -> Routed:
        """For the queue pair at this place among those of each flow."""
        routed = self._without_way(senders, receivers)
        blocks = []
        for number, stage in enumerate(stages):
            kinds = self.connections.kinds(stage.sources, stage.targets)
            terms = self.connections.terms
            counts = terms["queue_pairs"][kinds]
            legs = Legs(
                sources=stage.sources,
                targets=stage.targets,
                queue_pairs=turns[stage.flows] * counts + place % counts,
                kinds=kinds,
                payloads=np.minimum(sizes[stage.flows], terms["mtu"][kinds]),
            )
            paths = self._steering.paths(legs)
            if number:
                routed.relays[stage.flows] += 1
                blocks.append((stage.flows, np.full((len(kinds), 1), self._relaying)))
            else:
                self._take_first_legs(routed, stage.flows, legs, paths)
            self._add_legs(routed, stage.flows, legs, paths)
            blocks.append((stage.flows, paths.rows))
        # Where nothing is crossed there is no rate, and any will do.
        routed.link_rates[np.isinf(routed.link_rates)] = 1
        return replace(
            routed,
            rows=self._segments.side_by_side(len(senders), blocks),
            rates_alone=np.minimum(routed.link_rates, routed.transport_rates),
        )

    def _without_way(self, senders: Array, receivers: Array) -> Routed:
        """Flows that cross nothing and get no answer, to which their legs are then added."""
        count = len(senders)
        transport = self._network.fabric.networks[0].transport
        zeros = np.zeros(count, np.int64)
        return Routed(
            rows=zeros,
            latencies=np.zeros(count),
            byte_times=np.zeros(count),
            mtus=np.full(count, float(transport.mtu)),
            headers=np.zeros(count),
            payload_shares=np.ones(count),
            link_rates=np.full(count, np.inf),
            transport_rates=np.full(count, _NO_LIMIT),
            rates_alone=zeros,
            windows=np.full(count, np.inf),
            losses=np.zeros(count),
            repair_times=np.zeros(count),
            relays=zeros.copy(),
            networks=zeros.copy(),
            classes=np.maximum(self._class_of[senders], self._class_of[receivers]),
            silent=self.connections.names(Legs(senders, receivers, zeros, kinds=zeros, payloads=zeros)),
            is_broken=np.ones(count, bool),
            queue_pair_counts=np.ones(count, np.int64),
            first_channels=zeros.copy(),
        )

    def _take_first_legs(self, routed: Routed, flows: Array, legs: Legs, paths: Paths) -> None:
        terms = self.connections.terms
        networks = self._network.network_of[legs.sources]
        routed.mtus[flows] = terms["mtu"][legs.kinds]
        routed.headers[flows] = terms["header"][legs.kinds]
        routed.queue_pair_counts[flows] = terms["queue_pairs"][legs.kinds]
        routed.payload_shares[flows] = self._payload_shares[networks]
        routed.networks[flows] = networks
        routed.first_channels[flows] = paths.first_channels
        routed.silent[flows] = NO_CONNECTION
        routed.is_broken[flows] = False

    def _add_legs(self, routed: Routed, flows: Array, legs: Legs, paths: Paths) -> None:
        network = self._network
        terms = self.connections.terms
        host_channels = np.array([network.from_host[legs.sources], network.to_host[legs.targets]])
        routed.latencies[flows] += paths.latencies + network.latencies[host_channels].sum(axis=0)
        routed.byte_times[flows] += paths.byte_times + network.byte_times[host_channels].sum(axis=0)
        is_broken = paths.is_broken
        if network.lost_engines:
            is_broken = is_broken | np.isin([legs.sources, legs.targets], list(network.lost_engines)).any(
                axis=0
            )
        routed.is_broken[flows] |= is_broken
        is_silent = is_broken | paths.is_paused
        if network.pauses:
            # A sender that is itself paused notices nothing, and only waits.
            is_silent &= ~np.isin(legs.sources, network.paused_addresses)
        routed.silent[flows[is_silent]] = self.connections.names(legs.only(is_silent))

        crossings = self._segments.crossings(paths.rows)
        link_rates = crossings.rates_alone(network.rates[crossings.channels])
        mtus = terms["mtu"][legs.kinds]
        windows = terms["window"][legs.kinds]
        slowest_round_trips = np.maximum(1, 2 * paths.latencies + mtus * paths.byte_times)
        # All branches share one window, so their mean counts, until the gap behind the slowest is too wide.
        on_cables = crossings.channels < network.wiring.channels
        mean_latencies = crossings.sum_on_path(np.where(on_cables, network.latencies[crossings.channels], 0))
        round_trips = np.maximum(
            slowest_round_trips - 2 * (paths.latencies - mean_latencies), slowest_round_trips / SPAN_WINDOWS
        )
        # A frame holds its place in the window until the last of those that share its acknowledgement is in.
        rates = windows / (round_trips + (terms["frames_per_ack"][legs.kinds] - 1) * mtus / link_rates)
        if self._has_losses:
            losses = np.minimum(_MOST_LOSS, crossings.sum_on_path(network.losses[crossings.channels]))
            own = terms[legs.kinds]
            repair_times = round_trips + own["reorder_allowance"]
            rates = _under_loss(own, losses, np.minimum(rates, link_rates), round_trips, repair_times)
            # Only selective retransmit lets the other frames go on meanwhile.
            is_held_up = (own["go_back_n"] | own["halves_on_loss"]) & (losses > 0)
            windows = np.where(is_held_up, 0, windows)
            routed.losses[flows] = np.maximum(routed.losses[flows], np.where(own["go_back_n"], 0, losses))
            routed.repair_times[flows] = np.maximum(routed.repair_times[flows], repair_times)
        routed.link_rates[flows] = np.minimum(routed.link_rates[flows], link_rates)
        routed.transport_rates[flows] = np.minimum(routed.transport_rates[flows], rates)
        routed.windows[flows] = np.minimum(routed.windows[flows], windows)

    def have_other_paths(self, connections: Array) -> Array:
        """Whether some of the frames of each of these silent connections still get through."""
        self._catch_up()
        with self.connections.as_if_steered(connections) as legs:
            paths = self._steering.paths(legs)
        return ~(paths.is_broken | paths.is_paused)


def _under_loss(terms: Array, losses: Array, rates: Array, round_trips: Array, repair_times: Array) -> Array:
    """The mean rates of connections that reach `rates` when nothing is lost."""
    resends = losses / (1 - losses)
    # A lost frame holds its place in the window until it has been sent again.
    selective = np.minimum(rates, terms["window"] / (round_trips + resends * repair_times))
    going_back = 1 / (1 / rates + resends * _RTTS_LOST_GOING_BACK * round_trips / terms["mtu"])
    rates = np.where(terms["go_back_n"], going_back, selective)
    # A cwnd that halves at each loss holds sqrt(3 / 2p) frames on average, by the area of its sawtooth.
    cwnds = np.sqrt(np.divide(3 / 2, losses, out=np.full(len(losses), np.inf), where=losses > 0))
    by_cwnd = np.where(terms["halves_on_loss"], cwnds * terms["mtu"] / round_trips, np.inf)
    least: Array = np.minimum(rates, by_cwnd)
    return least


def _together(queue_pairs: list[Routed]) -> Routed:
    """Flows that each have several queue pairs. They are as fast as the ports that those take together."""
    first = queue_pairs[0]
    ports = np.ones(len(first.rows))
    in_order = np.sort([each.first_channels for each in queue_pairs], axis=0)
    ports += np.count_nonzero(np.diff(in_order, axis=0), axis=0)
    link_rates = ports * np.max([each.link_rates for each in queue_pairs], axis=0)
    transport_rates = first.queue_pair_counts * first.transport_rates
    return replace(
        first,
        latencies=np.max([each.latencies for each in queue_pairs], axis=0),
        link_rates=link_rates,
        transport_rates=transport_rates,
        rates_alone=np.minimum(link_rates, transport_rates),
        silent=np.max([each.silent for each in queue_pairs], axis=0),
        is_broken=np.any([each.is_broken for each in queue_pairs], axis=0),
        queue_pairs=tuple(queue_pairs),
    )
