"""The lives of the devices: who is alive, and the killing and restarting of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from fabriclab.model.management import Command, DeviceSummary
from fabriclab.model.tenancy import Hold
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.workers.placement import Layout
from fabriclab.runtime.protocol import Order, Remove, Revive, Summaries


class Devices:
    """By device number. An xPU and its NIC are one node, and live and die together."""

    # Told the address of a switch or node, and how it died.
    on_death: Callable[[int, str], None]
    on_restart: Callable[[int], None]

    def __init__(self, clock: Clock, layout: Layout, wiring: Wiring, control_queue: ControlQueue) -> None:
        self.dead: set[int] = set()
        self.final_summaries: list[DeviceSummary] = []
        self._clock = clock
        self._layout = layout
        self._wiring = wiring
        self._control_queue = control_queue
        self._incarnations: Counter[int] = Counter()

    def order(self, device: int, command: Command | Hold, delay: int = 0) -> None:
        if device not in self.dead:
            self._clock.order(Order(self._control_queue.now + delay, device, command))

    def hosted_by(self, worker: int) -> list[int]:
        plans = self._layout.setups[worker].devices
        return [plan.number for plan in plans if plan.number not in self.dead]

    def kill(self, named: Collection[int], how: Callable[[int], str]) -> None:
        """A process that hosts only named devices gets a SIGKILL. Any other drops the victims."""
        clock = self._clock
        causes = self._addresses(number for number in named if number not in self.dead)
        victims = [number for address in causes for number in self._wiring.devices_at(address)]
        # A batch that a victim has announced may still be inside its process.
        clock.settle(self._control_queue.now)
        self.final_summaries += [
            each for answer in clock.ask_all(Remove(victims), Summaries) for each in answer.devices
        ]
        self.dead.update(victims)
        for worker in sorted({self._layout.worker_of[number] for number in named}):
            if not self.hosted_by(worker):
                clock.kill(worker)
        clock.settle(self._control_queue.now)
        for address, number in causes.items():
            self.on_death(address, how(number))

    def restart(self, named: Collection[int]) -> None:
        for address in self._addresses(number for number in named if number in self.dead):
            for number in self._wiring.devices_at(address):
                worker = self._layout.worker_of[number]
                self._incarnations[number] += 1
                self._clock.revive(worker)
                self._clock.tell(worker, Revive(self._layout.plans[number], self._incarnations[number]))
                self.dead.remove(number)
            self.on_restart(address)

    def _addresses(self, numbers: Iterable[int]) -> dict[int, int]:
        """Each with one of the devices that stood for it."""
        return dict(sorted((self._layout.plans[number].address, number) for number in numbers))
