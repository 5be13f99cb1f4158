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
    """Devices are known by their numbers. An xPU and its NIC are one *node*, and live and die together."""

    # These are called with the address of a switch or node, and the first also with how it died.
    on_death: Callable[[int, str], None]
    on_restart: Callable[[int], None]

    def __init__(self, clock: Clock, layout: Layout, wiring: Wiring, control_queue: ControlQueue) -> None:
        self.dead: set[int] = set()
        # What each device that has died had counted and measured by then.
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
        """The living devices of this worker."""
        plans = self._layout.setups[worker].devices
        return [plan.number for plan in plans if plan.number not in self.dead]

    def kill(self, named: Collection[int], how: Callable[[int], str]) -> None:
        """Kills these devices and their partners. `how` words the cause of death of a named device.

        A named device's process gets a SIGKILL if no living device is left in it. Any other process only
        drops the victims, with the same effect on the run.
        """
        clock = self._clock
        named_at = self._by_address(number for number in named if number not in self.dead)
        victims = [number for address in named_at for number in self._wiring.devices_at(address)]
        # A batch that a victim has announced may still be inside its process, and SIGKILL must not lose it.
        clock.settle(self._control_queue.now)
        for answer in clock.ask_all(Remove(victims), Summaries):
            self.final_summaries += answer.devices
        self.dead.update(victims)
        for worker in sorted({self._layout.worker_of[number] for number in named}):
            if not self.hosted_by(worker):
                clock.kill(worker)
        clock.settle(self._control_queue.now)
        for address, number in named_at.items():
            self.on_death(address, how(number))

    def restart(self, named: Collection[int]) -> None:
        for address in self._by_address(number for number in named if number in self.dead):
            for number in self._wiring.devices_at(address):
                worker = self._layout.worker_of[number]
                self._incarnations[number] += 1
                self._clock.revive(worker)
                self._clock.tell(worker, Revive(self._layout.plans[number], self._incarnations[number]))
                self.dead.remove(number)
            self.on_restart(address)

    def _by_address(self, numbers: Iterable[int]) -> dict[int, int]:
        """The addresses of these devices in order, each with one of the devices that is there."""
        return dict(sorted((self._layout.plans[number].address, number) for number in numbers))
