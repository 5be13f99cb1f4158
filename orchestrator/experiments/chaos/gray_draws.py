"""Random gray failures and maintenance, which a run gets on top of the faults of `draws`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import NS, US, parse_time
from fabriclab.orchestrator.experiments.chaos.draws import FaultDraws, as_time
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.loading.load import load_topology

_FaultKeys = dict[str, Any]

# The chance of a first such fault, and then of each further one.
_CHANCE_OF_ANY = 0.6
_CHANCE_OF_MORE = 0.55
_CHANCE_TO_REPEAT = 0.15
# A fault that lasts longer is not repeated, so that the run's time limit stays fair.
_LONGEST_REPEATED = 100 * US
_SPEEDS = (0.1, 0.5, 0.9)
_SWITCH_CHANGES: tuple[dict[str, Any], ...] = (
    {"latency": "5us"},
    {"latency": "1ns"},
    {"buffer": 2},
    {"shared_buffer": 4},
    {"alpha": 0.03125},
    {"pause_above": 1},
    {"pause_above": 64},
    {"ecn": [0, 1], "ecn_probability": 1},
    {"ecn": False},
    {"reduce_efficiency": 0.1},
    {"loss": "2%"},
    {"corrupt": "2%", "latency": "1us"},
    {"rate": "25Gbps"},
)
# Above, these keys are given in frames.
_SIZED_IN_FRAMES = ("buffer", "shared_buffer", "pause_above")
# Not every change suits every switch, nor every drain or rollout every fabric, so a draw has this many tries.
_TRIES = 4


class GrayDraws(FaultDraws):
    def added_to(self, faults: list[_FaultKeys], *, checks_results: bool) -> list[_FaultKeys]:
        """Only a job that `checks_results` gets a wrong addition, since no other could notice it."""
        dice = self._dice
        scenarios = [self._degraded_switch] * 4 + [self._dead_manager] * 3 + [self._drain] * 3
        scenarios += [self._slow_xpu] * 2 + [self._wrong_addition] * checks_results
        scenarios += [self._upgrade] * 2
        added: list[_FaultKeys] = []
        chance = _CHANCE_OF_ANY
        while dice.chance(chance):
            added += self._first_possible(dice.pick(scenarios), added)
            chance = _CHANCE_OF_MORE
        faults = faults + added
        return [self._repeated(fault) if dice.chance(_CHANCE_TO_REPEAT) else fault for fault in faults]

    def _first_possible(
        self, scenario: Callable[[], list[_FaultKeys]], earlier: list[_FaultKeys]
    ) -> list[_FaultKeys]:
        for _ in range(_TRIES):
            drawn = scenario()
            documents = [Document.of(keys, "chaos") for keys in (*earlier, *drawn)]
            try:
                load_topology(self._topology.recorded(), faults=documents)
            except ConfigError:
                continue
            return drawn
        return []

    def _repeated(self, fault: _FaultKeys) -> _FaultKeys:
        if "duration" not in fault or "every" in fault:
            return fault
        duration = parse_time(fault["duration"])
        if duration > _LONGEST_REPEATED:
            return fault
        every = duration + self._dice.spread(200 * NS, 20 * US)
        return {**fault, "every": as_time(every), "times": 2 + self._dice.below(4)}

    def _degraded_switch(self) -> list[_FaultKeys]:
        frame = max(keys.transport.full_frame for keys in self._topology.keys.networks)
        drawn = self._dice.pick(_SWITCH_CHANGES)
        changes = {key: value * frame if key in _SIZED_IN_FRAMES else value for key, value in drawn.items()}
        fault = {"degrade": self._switch(), "set": changes, **self._perhaps_duration(0.7)}
        return [{**fault, "at": self._start()}]

    def _slow_xpu(self) -> list[_FaultKeys]:
        fault = {"degrade": self._xpu(), "set": {"speed": self._dice.pick(_SPEEDS)}}
        return [{**fault, **self._perhaps_duration(0.7), "at": self._start()}]

    def _wrong_addition(self) -> list[_FaultKeys]:
        return [{"miscompute": self._xpu(), "at": self._start()}]

    def _dead_manager(self) -> list[_FaultKeys]:
        return self._ended_in_some_way({"kill": "manager"}, repair={"restart": "manager"})

    def _drain(self) -> list[_FaultKeys]:
        if not self._cables:
            return []
        part = self._link(one_way=0) if self._dice.chance(0.4) else self._switch_or_nic()
        return self._ended_in_some_way({"drain": part}, repair={"undrain": part})

    def _upgrade(self) -> list[_FaultKeys]:
        """The version is one that no rule of a compatibility matrix is likely to name."""
        if not self._switches:
            return []
        dice = self._dice
        switches = list(dict.fromkeys(self._switch() for _ in range(1 + dice.below(2))))
        rollout = {"upgrade": switches, "firmware": "99.0", "reboot": as_time(dice.spread(US, 50 * US))}
        # No step meets this target, so the canary is rolled back.
        canary = {"canary": 1, "slo": {"p99": "1ns"}} if dice.chance(0.3) else {}
        return [{**rollout, **canary, "drain": dice.chance(0.7), "at": self._start()}]

    def _ended_in_some_way(self, fault: _FaultKeys, repair: _FaultKeys) -> list[_FaultKeys]:
        """It ends by its duration, by the repair, or never."""
        start = self._start()
        if self._dice.chance(0.2):
            end = parse_time(start) + parse_time(self._outage())
            return [{**fault, "at": start}, {**repair, "at": as_time(end)}]
        return [{**fault, **self._perhaps_duration(0.75), "at": start}]

    def _switch_or_nic(self) -> str:
        return self._switch() if self._dice.chance(0.75) else self._wiring.names[self._dice.pick(self._nics)]

    def _xpu(self) -> str:
        return f"xpu{self._dice.pick(self._xpus)}"
