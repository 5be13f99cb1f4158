"""The managers of a fabric's networks, and the answers that take all of them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

from fabriclab.model.settings import ManagerSettings
from fabriclab.orchestrator.control.devices import Devices
from fabriclab.orchestrator.control.manager_life import ManagerLife
from fabriclab.orchestrator.faults.link_state import LinkStates
from fabriclab.orchestrator.manager.manager import Manager
from fabriclab.orchestrator.topology.loading.load import Topology


class Managers:
    def __init__(
        self,
        topology: Topology,
        settings: Sequence[ManagerSettings],
        *,
        control_queue: ManagerLife,
        links: LinkStates,
        devices: Devices,
    ) -> None:
        for finding in topology.survey.findings:
            control_queue.note(finding.kind, finding.what, where=finding.where)
        self._wiring = topology.wiring
        self._managers = [
            Manager(topology, each, control_queue=control_queue, links=links, devices=devices)
            for each in settings
        ]

    def __iter__(self) -> Iterator[Manager]:
        return iter(self._managers)

    def of(self, address: int) -> Manager:
        """The manager of this NIC's or switch's network."""
        return self._managers[self._wiring.network_of(address)]

    def on_link_change(self, cable: int, went_dark: bool) -> None:
        self._managers[self._wiring.network_of_cable(cable)].link_view.on_link_change(cable, went_dark)

    def on_engines_barred(self, switches: Collection[int]) -> None:
        for network, manager in zip(self._wiring.network_ids, self._managers, strict=True):
            manager.on_engines_barred([each for each in switches if self._wiring.network_of(each) is network])

    def on_programs_ran(self) -> None:
        for manager in self._managers:
            manager.programs_ran = True

    @contextlib.contextmanager
    def already_known(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for manager in self._managers:
                stack.enter_context(manager.already_known())
            yield

    @property
    def has_work(self) -> bool:
        return any(manager.has_work for manager in self._managers)

    @property
    def least_give_up(self) -> int:
        return max(manager.least_give_up for manager in self._managers)

    @property
    def converge(self) -> int:
        """After this long, what all managers know now has reached every device."""
        return max(manager.settings.converge for manager in self._managers)

    def know_death_of(self, xpu: int) -> bool:
        return all(xpu in manager.dead_nodes for manager in self._managers)

    def has_bad_cable(self, xpu: int) -> bool:
        return any(self.of(nic).link_view.has_bad_cable(nic) for nic in self._wiring.nics_of(xpu))

    def bad_links(self) -> list[str]:
        return [link for manager in self._managers for link in manager.link_view.bad_links()]
