"""The manager's side of bring-up: it holds the ports' reports against the plan and the matrix."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fabriclab.core.units import format_rate, format_size, format_time
from fabriclab.model.channels import channels_of, reverse_of
from fabriclab.model.discovery import End, Identity, PortReport
from fabriclab.model.settings import EVERY_ABILITY, Abilities
from fabriclab.orchestrator.topology.bring_up.survey import BringUpEvent, BringUpKind, Survey
from fabriclab.orchestrator.topology.firmware.compatibility import Rule, Side, apply_matrix
from fabriclab.orchestrator.topology.hardware import Hardware


class Surveyor:
    """A cable is known by its *near* end, which has the lower address. The reports say where that leads."""

    def __init__(self, planned: Hardware, matrix: Sequence[Rule]) -> None:
        self._plan = planned.wiring
        self._planned_ports = planned.wiring.sending_ports()
        self._planned_rates = [
            max(planned.links[channel].rate for channel in channels_of(cable))
            for cable in range(planned.wiring.cables)
        ]
        self._matrix = matrix
        self._survey = Survey()
        self._reports: dict[End, PortReport] = {}
        self._far_of: dict[End, End] = {}
        # By address, what each device has told its neighbours.
        self._identities: dict[int, Identity] = {}
        # For each cable whose ends are known, their addresses.
        self._found_ends: dict[int, tuple[int, int]] = {}

    def read(self, reports: Iterable[PortReport]) -> Survey:
        survey = self._survey
        cables = self._plan.cables
        self._take_in(reports)
        for cable in range(cables):
            self._trace(cable)
        found = self._plan.recabled(survey.moved)
        for cable in range(cables):
            self._compare_with_plan(cable, found.cable_name(cable))
            self._judge_training(cable, found.cable_name(cable))
        self._apply_matrix()
        for nic, abilities in sorted(survey.abilities.items()):
            name = self._plan.names[nic]
            self._note(BringUpKind.LIMITED, f"{name} has {_limits_in_words(abilities)}", name)
        took = format_time(max((report.time for report in self._reports.values()), default=0))
        in_service = cables - len(survey.shut)
        self._note(BringUpKind.DISCOVERED, f"{in_service:,} of {cables:,} cables in service ({took})")
        kinds = list(BringUpKind)
        survey.findings.sort(key=lambda finding: kinds.index(finding.kind))
        return survey

    def _take_in(self, reports: Iterable[PortReport]) -> None:
        for report in reports:
            self._reports[report.end] = report
            if hello := report.heard:
                self._far_of[report.end] = hello.sender
                self._far_of[hello.sender] = report.end
                self._identities[hello.sender.address] = hello.identity
        for address, identity in self._identities.items():
            if identity.abilities != EVERY_ABILITY:
                self._survey.abilities[address] = identity.abilities
        for address, identity in sorted(self._identities.items()):
            if identity.firmware:
                self._survey.firmware[address] = identity.firmware

    def _note(self, kind: BringUpKind, what: str, where: str = "") -> None:
        self._survey.findings.append(BringUpEvent(kind, what, where))

    def _near_port(self, cable: int) -> End:
        return self._planned_ports[self._plan.upward_channel(cable)]

    def _channel_from_far_end(self, cable: int) -> int:
        return reverse_of(self._plan.upward_channel(cable))

    def _trace(self, cable: int) -> None:
        near = self._near_port(cable)
        far = self._far_of.get(near)
        if far is None:
            return
        self._found_ends[cable] = (near.address, far.address)
        channel = self._channel_from_far_end(cable)
        if far != self._planned_ports[channel]:
            self._survey.moved[channel] = far.address

    def _compare_with_plan(self, cable: int, found_name: str) -> None:
        if self._channel_from_far_end(cable) not in self._survey.moved:
            return
        near = self._near_port(cable)
        planned = [self._planned_ports[channel] for channel in channels_of(cable)]
        found = [port if port == near else self._far_of[near] for port in planned]
        planned_name = self._plan.cable_name(cable)
        what = f"planned {planned_name} {_in_words(planned)}, found {found_name} {_in_words(found)}"
        self._note(BringUpKind.MISWIRED, what, planned_name)

    def _judge_training(self, cable: int, name: str) -> None:
        near = self._near_port(cable)
        far = self._far_of.get(near)
        if far is None:
            self._shut(BringUpKind.UNHEARD, cable, name, f"no frame was heard on {name}")
            return
        # The lower of the two ports leads the training, and only it reports the outcome.
        leader = self._reports[min(near, far)]
        planned_rate = self._planned_rates[cable]
        if leader.rate is None or not (self._reports[near].heard and self._reports[far].heard):
            self._shut(BringUpKind.UNHEARD, cable, name, f"an end of {name} did not answer")
        elif not leader.shared_rates:
            why = f"the ends of {name} share no rate up to {format_rate(planned_rate)}"
            self._shut(BringUpKind.UNTRAINED, cable, name, why)
        elif not leader.rate:
            self._shut(BringUpKind.UNTRAINED, cable, name, f"{name} failed to train")
        elif leader.rate < planned_rate:
            self._survey.rates[cable] = leader.rate
            is_best_shared = leader.rate == leader.shared_rates[0]
            why = "the best that both ends have" if is_best_shared else "after failures"
            rates = f"{format_rate(leader.rate)}, not {format_rate(planned_rate)}"
            self._note(BringUpKind.SLOWED, f"{name} trained to {rates}, {why}", name)

    def _shut(self, kind: BringUpKind, cable: int, name: str, why: str) -> None:
        self._survey.shut[cable] = why
        self._survey.untrained.add(cable)
        if kind is BringUpKind.UNHEARD:
            self._survey.unheard.add(cable)
        self._note(kind, f"{why}, so it is out of service", name)

    def _apply_matrix(self) -> None:
        """Judges each device beside each of its neighbours, and then shuts the cables of the quarantined."""
        survey = self._survey
        names = self._plan.names
        for cable, (near, far) in self._found_ends.items():
            both = (Side(near, cable, far), Side(far, cable, near))
            survey.sides += [side for side in both if side.address in self._identities]
        survey.sides.sort()
        ruling = apply_matrix(self._matrix, self._plan, survey.sides, survey.firmware)
        survey.ruling = ruling
        for address, why in ruling.quarantined.items():
            survey.quarantined[address] = f"{names[address]} is quarantined for {why}"
            self._note(BringUpKind.QUARANTINED, f"{names[address]}, for {why}", names[address])
        for (address, _), what in ruling.degraded.items():
            self._note(BringUpKind.DEGRADED, what, names[address])
        for nic, feature in sorted(ruling.nic_limits):
            abilities = survey.abilities.get(nic, EVERY_ABILITY)
            survey.abilities[nic] = replace(abilities, **{feature.value: False})
        for cable, ends in self._found_ends.items():
            for address in ends:
                if address in survey.quarantined:
                    survey.shut[cable] = survey.quarantined[address]


def _in_words(ports: list[End]) -> str:
    first, second = ports
    return f"(ports {first.port} and {second.port})"


def _limits_in_words(abilities: Abilities) -> str:
    words = []
    if abilities.mtu:
        words.append(f"an MTU of {format_size(abilities.mtu)}")
    if not abilities.selective:
        words.append("only go-back-N")
    if not abilities.spray:
        words.append("no spraying")
    if abilities.controllers:
        words.append(f"only {' and '.join(abilities.controllers)}")
    elif abilities.controllers is not None:
        words.append("no controller")
    return ", ".join(words)
