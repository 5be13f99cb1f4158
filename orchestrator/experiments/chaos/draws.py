"""Random settings and faults, as the keys of a drill.

A campaign's seed and a run's number must always give the same run. So the order of the draws, and the order
and length of every list here, are part of the behaviour.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fabriclab.core.rng import stream
from fabriclab.core.units import NS, US
from fabriclab.model.addresses import NetworkId
from fabriclab.model.channels import channels_of
from fabriclab.model.settings import FlowControl
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.topology.schema import NetworkKeys
from fabriclab.transport.congestion.choice import controller_names

T = TypeVar("T")
_FaultKeys = dict[str, Any]

# Each of these keys is set in a quarter of the runs, to one of its values.
_SETTINGS: dict[str, tuple[object, ...]] = {
    "links.loss": (0.002, 0.02, 0.1),
    "links.corrupt": (0.002, 0.03),
    "links.duplicate": (0.01, 0.1),
    "links.reorder": (0.02, 0.2),
    "links.jitter": ("20ns", "400ns"),
    "links.retrain": ("1us", "20us"),
    "switch.buffer": ("128KiB", "32KiB"),
    "links.optics": ("copper", "fro", "lpo", "npo", "cpo"),
    "links.retry": (True, False),
    "links.flow_control": ("pfc", "credits", "none"),
    "transport.recovery": ("go-back-n",),
    "transport.paths": ("ecmp", "pinned", "adaptive", "weighted"),
    "transport.connections": (2, 3, 8),
    "transport.telemetry": (True,),
    "transport.burst": (2, 4),
    "qos.classes": (
        [{"weight": 1}, {"match": "nic0", "weight": 3}],
        [{}, {"match": "nic0", "priority": 1}],
        [{}, {"match": "nic1", "priority": 7}],
        [{"priority": 2}, {"match": "nic0", "priority": 1}, {"match": "nic1"}],
    ),
}
# Settings that have an effect only together, since the jobs are small.
_COMBINATIONS: tuple[dict[str, Any], ...] = (
    {"links.fec": "rs544", "links.ber": 1.2e-3},
    {"links.fec": "rs272", "links.ber": 7e-4},
    {"switch.trim": True, "switch.buffer": 1, "links.flow_control": "none"},
    {"switch.trim": True, "switch.buffer": 2, "links.flow_control": "none"},
    {"links.flow_control": "pfc", "switch.pause_above": 1},
    {"links.flow_control": "pfc", "switch.pause_above": 1, "qos.watchdog": "300ns"},
    {"links.flow_control": "credits", "links.credits": 2, "qos.watchdog": "20us"},
    {"links.retry": True, "links.replay_buffer": 2},
    # A fabric that was built to be lossless, with its flow control switched off.
    {"links.flow_control": "none", "switch.buffer": 2, "transport.recovery": "go-back-n"},
    {
        "links.flow_control": "none",
        "switch.buffer": 4,
        "transport.recovery": "go-back-n",
        "transport.congestion": "dcqcn",
    },
)
# One cable that is very unlike the rest. Each is within the reach of any optics.
_ODD_CABLES = (
    {"rate": "1Gbps"},
    {"rate": "10Gbps", "delay": "20us"},
    {"delay": "250us"},
    {"rate": "6.4Tbps"},
)
# Without FEC these lose a full frame of 4 KiB with a chance of 28%, 96% and 100%, and a short one seldom.
_BIT_ERROR_RATES = (1e-5, 1e-4, 5e-4)
# The first lets through little but acknowledgements, and the last is too small only for frames of 4 KiB.
_MTUS = (16, 128, 1500)
_SHARED_BUFFER_FRAMES = (4, 16, 128)
_ALPHAS = (0.125, 1, 8)
# In the combinations above, these keys are given in frames.
_SIZED_IN_FRAMES = ("switch.buffer", "switch.pause_above", "links.credits", "links.replay_buffer")
_HOST_LINK_DEGRADATIONS = (("rate", "10Gbps"), ("delay", "3us"), ("delay", "5ns"))
_DEGRADATIONS = (("loss", "30%"), ("corrupt", "20%"), ("rate", "10Gbps"), ("delay", "3us"))


class Dice:
    def __init__(self, seed: int, run: int, purpose: str = "chaos") -> None:
        self._draw = stream(seed, purpose, run).random

    def below(self, limit: int) -> int:
        return int(self._draw() * limit)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def chance(self, probability: float) -> bool:
        return self._draw() < probability

    def spread(self, least: int, most: int) -> int:
        """A log-uniform draw: each order of magnitude is as likely as the next."""
        return int(least * (max(least, most) / least) ** self._draw())


def draw_settings(dice: Dice, topology: Topology) -> dict[str, Any]:
    settings = _draw_network(dice, topology.keys)
    if topology.wiring.cables and not topology.keys.overrides and dice.chance(0.2):
        cable = topology.wiring.cable_name(dice.below(topology.wiring.cables), exactly=True)
        settings["overrides"] = [{"match": cable, "set": dice.pick(_ODD_CABLES)}]
    settings |= _draw_manager(dice)
    if topology.keys.scale_up:
        inner = _draw_network(dice, topology.keys.scale_up) | _draw_manager(dice)
        # Both networks have the classes of the top level.
        inner.pop("qos.classes", None)
        settings |= {f"scale_up.{key}": value for key, value in inner.items()}
        # A time that is given does not grow to suit an odd cable.
        if "overrides" not in settings and dice.chance(0.2):
            settings[dice.pick(("transport.give_up", "scale_up.transport.give_up"))] = "30ms"
    return settings


def _draw_network(dice: Dice, keys: NetworkKeys) -> dict[str, Any]:
    settings = {key: dice.pick(choices) for key, choices in _SETTINGS.items() if dice.chance(0.25)}
    if dice.chance(0.4):
        settings["transport.congestion"] = dice.pick(controller_names())
    if dice.chance(0.4):
        frame = keys.transport.full_frame
        for key, value in dice.pick(_COMBINATIONS).items():
            settings[key] = value * frame if key in _SIZED_IN_FRAMES else value
    if dice.chance(0.2):
        settings.pop("switch.buffer", None)
        settings["switch.shared_buffer"] = dice.pick(_SHARED_BUFFER_FRAMES) * keys.transport.full_frame
        settings["switch.alpha"] = dice.pick(_ALPHAS)
    if keys.links.length is not None:
        # Other optics might not reach that far.
        settings.pop("links.optics", None)
    if keys.switch.reduce_slots and dice.chance(0.4):
        settings["switch.reduce_slots"] = dice.pick((1, 2, 5))
    return settings


def _draw_manager(dice: Dice) -> dict[str, Any]:
    """A quick manager acts while the traffic that a fault hit is still under way."""
    if not dice.chance(0.7):
        return {}
    return {f"manager.{key}": dice.pick(("200ns", "1us", "4us")) for key in ("detect", "converge")}


class FaultDraws:
    """Faults on the parts that a job uses, in the microseconds in which it is busy without them."""

    def __init__(
        self, dice: Dice, topology: Topology, xpus: Sequence[int], ticks: list[int], give_up: int
    ) -> None:
        """`xpus` are those whose parts may fail, and `ticks` are the ends of those microseconds."""
        wiring = topology.wiring
        self._dice = dice
        self._topology = topology
        self._wiring = wiring
        self._xpus = xpus
        self._ticks = [tick for tick in ticks if tick] or ticks
        self._give_up = give_up
        idle_nics = {nic for nic in wiring.nics if wiring.xpu_of(nic) not in xpus}
        self._cables = [cable for cable in range(wiring.cables) if idle_nics.isdisjoint(wiring.ends(cable))]
        with_pfc = [network for network in wiring.network_ids if _has_pfc(topology, network)]
        self._pfc_cables = [cable for cable in self._cables if wiring.network_of_cable(cable) in with_pfc]
        ends = {end for cable in self._cables for end in wiring.ends(cable)}
        self._nics = sorted(filter(wiring.is_nic, ends))
        self._switches = sorted(filter(wiring.is_switch, ends))

    def draw(self, loses_ranks: bool) -> list[_FaultKeys]:
        """One to four faults, and perhaps some on host links. A job that survives deaths gets more."""
        dice = self._dice
        weighted = [scenario for scenario, weight in self._scenarios() for _ in range(weight)]
        chosen = [dice.pick(weighted) for _ in range(1 + dice.below(4))]
        more_deaths = dice.below(3)
        if loses_ranks:
            chosen += [self._dead_node] * more_deaths
        if not self._cables:
            chosen = [scenario for scenario in chosen if scenario in (self._dead_node, self._pause)]
        faults = [scenario() for scenario in chosen]
        timed = [{**fault, "at": self._start()} for fault in faults]
        # Trouble on a host link matters most beside another fault, such as the death of its NIC.
        while dice.chance(0.25):
            timed.append({**self._troubled_host_link(), "at": self._start()})
        return timed

    def _scenarios(self) -> list[tuple[Callable[[], _FaultKeys], int]]:
        """Each way to draw a fault, with its weight."""
        return [
            (self._flap, 3),
            (self._dead_switch, 4),
            (self._down, 1),
            (self._repeated_flaps, 1),
            (self._degraded_link, 1),
            (self._drop, 1),
            (self._partition, 1),
            (self._pause, 1),
            (self._dead_node, 1),
            (self._blackhole, 2),
            (self._long_frames_lost, 1),
            (self._wrong_mtu, 1),
            (self._pause_storm if self._pfc_cables else self._degraded_link, 2),
        ]

    def _flap(self) -> _FaultKeys:
        return {"flap": self._link(), "duration": self._outage()}

    def _dead_switch(self) -> _FaultKeys:
        if self._dice.chance(0.2):
            return {"restart": self._switch()}
        return {"kill": self._switch(), **self._perhaps_duration(0.6)}

    def _down(self) -> _FaultKeys:
        return {"down": self._link()}

    def _repeated_flaps(self) -> _FaultKeys:
        duration = self._dice.spread(100 * NS, 10 * US)
        return {
            "flap": self._link(),
            "duration": as_time(duration),
            "every": as_time(2 * duration),
            "times": 3 + self._dice.below(6),
        }

    def _degraded_link(self) -> _FaultKeys:
        key, value = self._dice.pick(_DEGRADATIONS)
        return {"degrade": self._link(), "set": {key: value}, **self._perhaps_duration(0.7)}

    def _troubled_host_link(self) -> _FaultKeys:
        dice = self._dice
        wiring = self._wiring
        nic = dice.pick(wiring.nics_of(dice.pick(self._xpus)))
        direction = wiring.channel_name(dice.pick(wiring.host_channels(nic)))
        link = direction if dice.chance(0.5) else wiring.host_link_name(nic)
        if dice.chance(0.5):
            return {"flap": link, "duration": self._outage()}
        key, value = dice.pick(_HOST_LINK_DEGRADATIONS)
        return {"degrade": link, "set": {key: value}, **self._perhaps_duration(0.7)}

    def _drop(self) -> _FaultKeys:
        return {"drop": self._link(one_way=1), "nth": 1 + self._dice.below(4)}

    def _partition(self) -> _FaultKeys:
        device = self._switch() if self._dice.chance(0.6) else self._node()
        return {"partition": device, **self._perhaps_duration(0.8)}

    def _pause(self) -> _FaultKeys:
        device = self._switch() if self._dice.chance(0.4) else self._node()
        return {"pause": device, "duration": self._outage()}

    def _dead_node(self) -> _FaultKeys:
        return {"kill": self._node(), **self._perhaps_duration(0.3)}

    def _blackhole(self) -> _FaultKeys:
        target = self._switch() if self._dice.chance(0.3) else self._link()
        return {"blackhole": target, **self._perhaps_duration(0.6)}

    def _long_frames_lost(self) -> _FaultKeys:
        changes = {"fec": "none", "ber": self._dice.pick(_BIT_ERROR_RATES)}
        return {"degrade": self._link(), "set": changes, **self._perhaps_duration(0.4)}

    def _wrong_mtu(self) -> _FaultKeys:
        changes = {"mtu": self._dice.pick(_MTUS)}
        return {"degrade": self._link(), "set": changes, **self._perhaps_duration(0.4)}

    def _pause_storm(self) -> _FaultKeys:
        link = self._link(one_way=1, among=self._pfc_cables)
        return {"degrade": link, "set": {"storm": True}, **self._perhaps_duration(0.6)}

    def _link(self, one_way: float = 0.3, among: Sequence[int] = ()) -> str:
        """The name of a cable or, with the chance `one_way`, of one of its directions."""
        cable = self._dice.pick(among or self._cables)
        name = self._wiring.channel_name(self._dice.pick(channels_of(cable)), exactly=True)
        return name if self._dice.chance(one_way) else name.replace("->", "-")

    def _node(self) -> str:
        return f"{self._dice.pick(('xpu', 'nic'))}{self._dice.pick(self._xpus)}"

    def _switch(self) -> str:
        """The name of a switch, or of a node if the job uses no switch."""
        return self._wiring.names[self._dice.pick(self._switches)] if self._switches else self._node()

    def _start(self) -> str:
        tick = self._dice.pick(self._ticks)
        return as_time(max(0, tick - 1 - self._dice.below(US)))

    def _outage(self) -> str:
        """Mostly short. One in ten is near the longest that the transport must ride out, or far beyond it."""
        dice = self._dice
        if dice.chance(0.1):
            return as_time(dice.pick((self._give_up * 2 // 5, self._give_up * 3)))
        return as_time(dice.spread(200 * NS, min(100 * US, self._give_up // 16)))

    def _perhaps_duration(self, probability: float) -> dict[str, str]:
        return {"duration": self._outage()} if self._dice.chance(probability) else {}


class RelayFaultDraws(FaultDraws):
    """Where xPUs relay, most faults are of the kinds that make them change their ways."""

    def _scenarios(self) -> list[tuple[Callable[[], _FaultKeys], int]]:
        scenarios = [
            *super()._scenarios(),
            (self._nic_cut_off, 6),
            (self._host_link_trouble, 3),
            (self._wrong_mtu, 1),
        ]
        # With one network a rank dies with its NIC, which `_dead_node` draws.
        if self._wiring.has_two_networks:
            scenarios += [(self._dead_nic, 8), (self._hung_nic, 2)]
        if self._wiring.servers:
            scenarios += [(self._dead_server, 1), (self._partitioned_server, 2)]
        return scenarios

    def _dead_nic(self) -> _FaultKeys:
        if self._dice.chance(0.2):
            return {"restart": self._nic()}
        return {"kill": self._nic(), **self._perhaps_duration(0.3)}

    def _hung_nic(self) -> _FaultKeys:
        for_long = as_time(3 * self._give_up)
        return {"pause": self._nic(), "duration": for_long if self._dice.chance(0.5) else self._outage()}

    def _nic_cut_off(self) -> _FaultKeys:
        kind = self._dice.pick(("partition", "partition", "blackhole"))
        return {kind: self._nic(), **self._perhaps_duration(0.6)}

    def _host_link_trouble(self) -> _FaultKeys:
        link = self._wiring.host_link_name(self._dice.pick(self._nics))
        if self._dice.chance(0.3):
            return {"degrade": link, "set": {"rate": "10Gbps"}, **self._perhaps_duration(0.7)}
        return {"flap": link, "duration": self._outage()}

    def _wrong_mtu(self) -> _FaultKeys:
        return {"degrade": self._link(), "set": {"mtu": 128}, **self._perhaps_duration(0.4)}

    def _dead_server(self) -> _FaultKeys:
        return {"kill": self._server(), **self._perhaps_duration(0.3)}

    def _partitioned_server(self) -> _FaultKeys:
        return {"partition": self._server(), **self._perhaps_duration(0.7)}

    def _nic(self) -> str:
        return self._wiring.names[self._dice.pick(self._nics)]

    def _server(self) -> str:
        assert self._wiring.server_of
        return f"host{self._wiring.server_of[self._dice.pick(self._xpus)]}"


def _has_pfc(topology: Topology, network: NetworkId) -> bool:
    return all(link.flow_control == FlowControl.PFC for link in topology.links_in(network))


def as_time(picoseconds: int) -> str:
    return f"{picoseconds // NS}ns"
