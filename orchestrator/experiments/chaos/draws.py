"""Random jobs, wires and faults, as the keys of a drill."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from fabriclab.core.rng import stream
from fabriclab.core.units import NS, US
from fabriclab.model.trees import trees_for
from fabriclab.nodes.collectives.choice import ALGORITHMS, COLLECTIVES, REDUCING, ROOTED
from fabriclab.numerics.arithmetic import OPS
from fabriclab.numerics.dtypes import FLOATS, REDUCIBLE
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.jobs.collectives import usable_size
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.transport.congestion.choice import controller_names

T = TypeVar("T")

_PROGRAMS = ("memory", "groups", "elastic")
_SIZES = (0, 8, 1000, 8200, 40_000, 40_000, 100_000)
_WIRES: dict[str, tuple[object, ...]] = {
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
    "transport.paths": ("ecmp", "pinned"),
    "transport.telemetry": (True,),
    "transport.burst": (2, 4),
    "qos.classes": (
        [{"weight": 1}, {"match": "nic0", "weight": 3}],
        [{}, {"match": "nic0", "priority": 1}],
        [{}, {"match": "nic1", "priority": 7}],
        [{"priority": 2}, {"match": "nic0", "priority": 1}, {"match": "nic1"}],
    ),
}
# Settings that only bite together, since the jobs are small.
_BLENDS: tuple[dict[str, Any], ...] = (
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
# Their sizes are in frames.
_SIZED = ("switch.buffer", "switch.pause_above", "links.credits", "links.replay_buffer")
# Each as often as it is listed.
_KINDS = (
    ("flap",) * 3
    + ("switch",) * 4
    + ("down", "flapping", "degrade", "drop", "partition", "pause", "node")
    + ("blackhole",) * 2
    + ("long frames lost", "storm", "storm")
)


class Dice:
    def __init__(self, seed: int, run: int) -> None:
        self._draw = stream(seed, "chaos", run).random

    def below(self, limit: int) -> int:
        return int(self._draw() * limit)

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.below(len(choices))]

    def chance(self, probability: float) -> bool:
        return self._draw() < probability

    def spread(self, least: int, most: int) -> int:
        """Each order of magnitude is as likely as the next."""
        return int(least * (max(least, most) / least) ** self._draw())


def draw_job(
    dice: Dice, topology: Topology, asked: dict[str, Any], collectives: Sequence[str]
) -> dict[str, Any]:
    """`asked` has the keys that the user has fixed."""
    if "program" in asked:
        return dict(asked)
    room = topology.wiring.xpus - int(asked.get("spares", 0))
    ranks = int(asked.get("ranks") or min(room, 2 + dice.below(dice.pick((3, 5, 7, 7, 15)))))
    if len(collectives) == len(COLLECTIVES) and "algo" not in asked and dice.chance(0.3):
        name = dice.pick(_PROGRAMS)
        spares = {"spares": min(room - ranks, dice.below(3))} if name == "elastic" else {}
        return {"program": str(catalog.DRILLS / "programs" / f"{name}.py"), "ranks": ranks, **spares, **asked}
    name = "allreduce" if "allreduce" in collectives and dice.chance(0.25) else dice.pick(collectives)
    algos = [algo for algo, module in ALGORITHMS.items() if hasattr(module, name)]
    if "switch" in algos:
        algos = algos + ["switch"] * len(algos) if trees_for(topology.engines, range(ranks)) else algos[1:]
    job: dict[str, Any] = {
        "collective": name,
        "algo": dice.pick(algos),
        "size": dice.pick(_SIZES),
        "iters": 1 + dice.below(6),
    }
    job["dtype"] = dice.pick(FLOATS if name == "combine" else list(REDUCIBLE))
    job["size"] = usable_size(name, job["size"], job["dtype"], ranks)
    if name == "barrier":
        del job["dtype"]
    job |= {"op": dice.pick(["sum", *OPS])} if name in REDUCING else {}
    job |= {"root": dice.below(ranks)} if name in ROOTED else {}
    return {**job, "ranks": ranks, **asked}


def draw_settings(dice: Dice, topology: Topology) -> dict[str, Any]:
    settings = {key: dice.pick(choices) for key, choices in _WIRES.items() if dice.chance(0.25)}
    if dice.chance(0.4):
        settings["transport.congestion"] = dice.pick(controller_names())
    if dice.chance(0.4):
        frame = topology.keys.transport.full_frame
        blend = dice.pick(_BLENDS)
        settings |= {key: value * frame if key in _SIZED else value for key, value in blend.items()}
    if topology.keys.links.length is not None:
        settings.pop("links.optics", None)
    if topology.keys.switch.reduce_slots and dice.chance(0.4):
        settings["switch.reduce_slots"] = dice.pick((1, 2, 5))
    if topology.wiring.cables and not topology.keys.overrides and dice.chance(0.2):
        channel = 2 * dice.below(topology.wiring.cables)
        cable = topology.wiring.channel_name(channel, exactly=True).replace("->", "-")
        settings["overrides"] = [{"match": cable, "set": dice.pick(_ODD_CABLES)}]
    # A quick manager acts while the traffic that a fault hit is still under way.
    if dice.chance(0.7):
        settings |= {f"manager.{key}": dice.pick(("200ns", "1us", "4us")) for key in ("detect", "converge")}
    return settings


class FaultDraws:
    """Faults on the parts that a job uses, in the microseconds in which it is busy without them."""

    def __init__(self, dice: Dice, topology: Topology, ranks: int, ticks: list[int], give_up: int) -> None:
        self._dice = dice
        self._wiring = wiring = topology.wiring
        self._ranks = ranks
        self._ticks = [tick for tick in ticks if tick] or ticks
        self._give_up = give_up
        self._has_pfc = all(link.flow_control == "pfc" for link in topology.links)
        idle = range(ranks, wiring.xpus)
        self._cables = [
            cable for cable in range(wiring.cables) if not any(end in idle for end in wiring.ends(cable))
        ]

    def draw(self, loses_ranks: bool) -> list[dict[str, Any]]:
        dice = self._dice
        kinds = [dice.pick(_KINDS) for _ in range(1 + dice.below(4))] + ["node"] * (
            loses_ranks * dice.below(3)
        )
        faults = [self._fault(kind) for kind in kinds if self._cables or kind in ("node", "pause")]
        return [
            {**fault, "at": _time(max(0, dice.pick(self._ticks) - 1 - dice.below(US)))} for fault in faults
        ]

    def _fault(self, kind: str) -> dict[str, Any]:
        dice = self._dice
        if kind == "node":
            return {"kill": self._node(), **self._perhaps_duration(0.3)}
        if kind == "pause":
            return {"pause": self._switch() if dice.chance(0.4) else self._node(), "duration": self._outage()}
        if kind == "switch":
            return (
                {"restart": self._switch()}
                if dice.chance(0.2)
                else {"kill": self._switch(), **self._perhaps_duration(0.6)}
            )
        if kind == "partition":
            return {
                "partition": self._switch() if dice.chance(0.6) else self._node(),
                **self._perhaps_duration(0.8),
            }
        if kind == "blackhole":
            return {
                "blackhole": self._switch() if dice.chance(0.3) else self._link(),
                **self._perhaps_duration(0.6),
            }
        if kind == "storm" and self._has_pfc:
            return {"degrade": self._link(one_way=1), "set": {"storm": True}, **self._perhaps_duration(0.6)}
        if kind == "long frames lost":
            wire = {"fec": "none", "ber": dice.pick(_BIT_ERROR_RATES)}
            return {"degrade": self._link(), "set": wire, **self._perhaps_duration(0.4)}
        if kind in ("degrade", "storm"):
            key, value = dice.pick(
                (("loss", "30%"), ("corrupt", "20%"), ("rate", "10Gbps"), ("delay", "3us"))
            )
            return {"degrade": self._link(), "set": {key: value}, **self._perhaps_duration(0.7)}
        if kind == "drop":
            return {"drop": self._link(one_way=1), "nth": 1 + dice.below(4)}
        if kind == "flapping":
            down = dice.spread(100 * NS, 10 * US)
            return {
                "flap": self._link(),
                "duration": _time(down),
                "every": _time(2 * down),
                "times": 3 + dice.below(6),
            }
        return (
            {"down": self._link()} if kind == "down" else {"flap": self._link(), "duration": self._outage()}
        )

    def _link(self, one_way: float = 0.3) -> str:
        channel = 2 * self._dice.pick(self._cables) + self._dice.below(2)
        name = self._wiring.channel_name(channel, exactly=True)
        return name if self._dice.chance(one_way) else name.replace("->", "-")

    def _node(self) -> str:
        return f"{self._dice.pick(('xpu', 'nic'))}{self._dice.below(self._ranks)}"

    def _switch(self) -> str:
        used = sorted(
            {
                end
                for cable in self._cables
                for end in self._wiring.ends(cable)
                if end in self._wiring.switches
            }
        )
        return self._wiring.names[self._dice.pick(used)] if used else self._node()

    def _outage(self) -> str:
        dice = self._dice
        if dice.chance(0.1):
            return _time(dice.pick((self._give_up * 2 // 5, self._give_up * 3)))
        return _time(dice.spread(200 * NS, min(100 * US, self._give_up // 16)))

    def _perhaps_duration(self, probability: float) -> dict[str, str]:
        return {"duration": self._outage()} if self._dice.chance(probability) else {}


def _time(picoseconds: int) -> str:
    return f"{picoseconds // NS}ns"
