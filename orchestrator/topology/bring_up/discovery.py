"""What the manager makes of the ports' reports. Beside them it has only the plan and the matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.model.discovery import End, Identity, PortReport
from fabriclab.model.negotiation import EVERY_ABILITY
from fabriclab.model.settings import Abilities
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.topology.bring_up.compatibility import Rule, rule_for

# The kinds of finding, in the order in which they are told.
KINDS = ("discovered", "miswired", "unheard", "untrained", "slowed", "quarantined", "degraded", "limited")


class BringUpEvent(NamedTuple):
    kind: str
    what: str
    where: str


@dataclass
class Survey:
    """It is empty for a fabric that had nothing to learn."""

    findings: list[BringUpEvent] = field(default_factory=list)
    # By channel, for the cables that lead elsewhere than planned: the address that sends on it.
    moved: dict[int, int] = field(default_factory=dict)
    # By cable: why it is out of service; the most that it runs at; whether it may not retry.
    shut: dict[int, str] = field(default_factory=dict)
    rates: dict[int, int] = field(default_factory=dict)
    without_retry: set[int] = field(default_factory=set)
    # Those of the shut cables on which training never came to an end.
    unheard: set[int] = field(default_factory=set)
    # By address.
    quarantined: dict[int, str] = field(default_factory=dict)
    without_engine: set[int] = field(default_factory=set)
    abilities: dict[int, Abilities] = field(default_factory=dict)
    firmware: dict[int, str] = field(default_factory=dict)

    @property
    def shut_channels(self) -> list[int]:
        return [channel for cable in self.shut for channel in (2 * cable, 2 * cable + 1)]


class Surveyor:
    def __init__(self, plan: Wiring, rates: Sequence[int], matrix: Sequence[Rule]) -> None:
        """`rates` are the plan's, by cable."""
        self._plan = plan
        self._planned_ends = plan.sockets()
        self._rates = rates
        self._matrix = matrix
        self._survey = Survey()
        self._far_of: dict[End, End] = {}
        self._heard_of: dict[int, Identity] = {}
        # For each cable whose ends are known, their addresses.
        self._found: dict[int, tuple[int, int]] = {}

    def read(self, reports: Iterable[PortReport]) -> Survey:
        survey = self._survey
        cables = self._plan.cables
        by_end = {each.end: each for each in reports}
        for end, report in by_end.items():
            if hello := report.heard:
                self._far_of[end] = hello.sender
                self._far_of[hello.sender] = end
                self._heard_of[hello.sender.address] = hello.identity
        for cable in range(cables):
            self._trace(cable)
        survey.abilities = {
            nic: each.abilities for nic, each in self._heard_of.items() if each.abilities != EVERY_ABILITY
        }
        survey.firmware = {at: each.firmware for at, each in sorted(self._heard_of.items()) if each.firmware}
        found = self._plan.recabled(survey.moved)
        for cable in range(cables):
            self._compare(cable, found.cable_name(cable))
            self._judge_training(cable, found.cable_name(cable), by_end)
        self._apply_matrix()
        for nic, abilities in sorted(survey.abilities.items()):
            self._note("limited", f"{self._plan.names[nic]} has {_limits(abilities)}", self._plan.names[nic])
        took = format_time(max((each.time for each in by_end.values()), default=0))
        self._note("discovered", f"{cables - len(survey.shut):,} of {cables:,} cables in service ({took})")
        survey.findings.sort(key=lambda each: KINDS.index(each.kind))
        return survey

    def _note(self, kind: str, what: str, where: str = "") -> None:
        self._survey.findings.append(BringUpEvent(kind, what, where))

    def _trace(self, cable: int) -> None:
        """A cable is known by its near end, and the reports say where that leads."""
        channel = self._plan.near_channel(cable)
        near = self._planned_ends[channel]
        planned = self._planned_ends[channel ^ 1]
        far = self._far_of.get(near)
        if far is None:
            return
        self._found[cable] = near.address, far.address
        if far != planned:
            self._survey.moved[channel ^ 1] = far.address

    def _compare(self, cable: int, name: str) -> None:
        channel = self._plan.near_channel(cable)
        if channel ^ 1 not in self._survey.moved:
            return
        planned = self._planned_ends[2 * cable : 2 * cable + 2]
        near = self._planned_ends[channel]
        found = [end if end == near else self._far_of[near] for end in planned]
        wanted, got = (f"(ports {first.port} and {second.port})" for first, second in (planned, found))
        meant = self._plan.cable_name(cable)
        self._note("miswired", f"planned {meant} {wanted}, found {name} {got}", meant)

    def _judge_training(self, cable: int, name: str, by_end: dict[End, PortReport]) -> None:
        near = self._planned_ends[self._plan.near_channel(cable)]
        far = self._far_of.get(near)
        if far is None:
            self._shut("unheard", cable, name, f"no frame was heard on {name}")
            return
        leader = by_end[min(near, far)]
        if leader.rate is None or not (by_end[near].heard and by_end[far].heard):
            self._shut("unheard", cable, name, f"an end of {name} did not answer")
        elif not leader.shared_rates:
            most = format_rate(self._rates[cable])
            self._shut("untrained", cable, name, f"the ends of {name} share no rate up to {most}")
        elif not leader.rate:
            self._shut("untrained", cable, name, f"{name} failed to train")
        elif leader.rate < self._rates[cable]:
            self._survey.rates[cable] = leader.rate
            why = (
                "the best that both ends have" if leader.rate == leader.shared_rates[0] else "after failures"
            )
            rates = f"{format_rate(leader.rate)}, not {format_rate(self._rates[cable])}"
            self._note("slowed", f"{name} trained to {rates}, {why}", name)

    def _shut(self, kind: str, cable: int, name: str, why: str) -> None:
        self._survey.shut[cable] = why
        if kind == "unheard":
            self._survey.unheard.add(cable)
        self._note(kind, f"{why}, so it is out of service", name)

    def _apply_matrix(self) -> None:
        survey = self._survey
        names = self._plan.names
        told: set[tuple[int, int]] = set()
        sides = ((cable, *each) for cable, ends in self._found.items() for each in (ends, ends[::-1]))
        for cable, address, other in sorted(sides, key=lambda side: side[1]):
            if address not in self._heard_of:
                continue
            own, theirs = (self._heard_of.get(each, Identity()).firmware for each in (address, other))
            rule = rule_for(self._matrix, address, own, theirs)
            if rule is None or rule.entry.action == "admit":
                continue
            entry = rule.entry
            why = f"firmware {own}" if own else "no stated firmware"
            why += f" beside {names[other]} with {theirs}" * bool(entry.neighbour)
            why += f" (compatibility[{rule.number}])"
            if entry.action == "quarantine":
                if address not in survey.quarantined:
                    survey.quarantined[address] = f"{names[address]} is quarantined for {why}"
                    self._note("quarantined", f"{names[address]}, for {why}", names[address])
                continue
            self._degrade(rule, cable, address)
            if (address, rule.number) not in told:
                told.add((address, rule.number))
                limits = [f"without {each}" for each in entry.without or ()]
                limits += [f"at up to {format_rate(entry.rate)}"] if entry.rate else []
                self._note("degraded", f"{names[address]} runs {', '.join(limits)} for {why}", names[address])
        for cable, ends in self._found.items():
            for address in filter(survey.quarantined.__contains__, ends):
                survey.shut[cable] = survey.quarantined[address]

    def _degrade(self, rule: Rule, cable: int, address: int) -> None:
        survey = self._survey
        without = rule.entry.without or ()
        is_nic = address < self._plan.xpus
        if rule.entry.rate and self._plan.roles.get(cable) != "inner":
            survey.rates[cable] = min(rule.entry.rate, survey.rates.get(cable, self._rates[cable]))
        if "retry" in without:
            survey.without_retry.add(cable)
        if "engine" in without and not is_nic:
            survey.without_engine.add(address)
        if is_nic and (lacks := {each: False for each in ("selective", "spray") if each in without}):
            survey.abilities[address] = replace(survey.abilities.get(address, EVERY_ABILITY), **lacks)


def _limits(abilities: Abilities) -> str:
    words = [f"an MTU of {format_size(abilities.mtu)}"] if abilities.mtu else []
    words += ["only go-back-N"] * (not abilities.selective) + ["no spraying"] * (not abilities.spray)
    if abilities.controllers is not None:
        words.append(
            f"only {' and '.join(abilities.controllers)}" if abilities.controllers else "no controller"
        )
    return ", ".join(words)
