"""The lives of the devices: who is alive, and the killing and restarting of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from fabriclab.model.addresses import NetworkId
from fabriclab.model.load import Load
from fabriclab.model.management import Command, DeviceSummary
from fabriclab.model.tenancy import Hold
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.clock import Clock
from fabriclab.orchestrator.control.scheduler import ControlQueue
from fabriclab.orchestrator.workers.placement import Layout
from fabriclab.runtime.protocol import Order, Poll, Remove, Revive, Summaries


class Devices:
    """Devices are known by their numbers. The wiring says which of them die together."""

    # Called with the index of an xPU and how it died, before anything is said of its NICs.
    on_xpu_death: Callable[[int, str], None]
    # These are called with the address of a NIC or switch, and the first also with how it died.
    on_death: Callable[[int, str], None]
    on_restart: Callable[[int], None]

    def __init__(self, clock: Clock, layout: Layout, wiring: Wiring, control_queue: ControlQueue) -> None:
        self.dead: set[int] = set()
        # The dead that a rollout is rebooting. Any further kill or restart takes a device out of its hands.
        self.rebooting: set[int] = set()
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

    def poll(self, channels: Iterable[int], network: NetworkId) -> Load:
        """What that network's devices have under way now, and which of these channels are in use."""
        load = Load()
        for each in self._clock.ask_all(Poll(self._control_queue.now, network, frozenset(channels)), Load):
            load.add(each)
        return load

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
        self.rebooting.difference_update(self._wiring.with_partners(named))
        # For each victim, the named device whose death it shares.
        victims = {
            victim: number
            for number in self._in_order(number for number in named if number not in self.dead)
            for victim in self._wiring.dying_with(number)
            if victim not in self.dead
        }
        # A batch that a victim has announced may still be inside its process, and SIGKILL must not lose it.
        clock.settle(self._control_queue.now)
        for answer in clock.ask_all(Remove(list(victims)), Summaries):
            self.final_summaries += answer.devices
        self.dead.update(victims)
        for worker in sorted({self._layout.worker_of[number] for number in named}):
            if not self.hosted_by(worker):
                clock.kill(worker)
        clock.settle(self._control_queue.now)
        for victim, number in victims.items():
            if self._wiring.is_xpu(victim):
                self.on_xpu_death(victim, how(number))
            else:
                self.on_death(self._wiring.address_of(victim), how(number))

    def restart(self, named: Collection[int]) -> None:
        for first in self._in_order(named):
            returning = [number for number in self._returning_with(first) if number in self.dead]
            for number in returning:
                worker = self._layout.worker_of[number]
                self._incarnations[number] += 1
                self._clock.revive(worker)
                plan = self._layout.plans[number]
                self._clock.tell(worker, Revive(plan, self._incarnations[number], self._control_queue.now))
                self.dead.remove(number)
                self.rebooting.discard(number)
            for number in returning:
                if not self._wiring.is_xpu(number):
                    self.on_restart(self._wiring.address_of(number))

    def _returning_with(self, number: int) -> list[int]:
        """A dead xPU and its NICs come back together. A NIC whose xPU is alive comes back alone."""
        address = self._wiring.address_of(number)
        is_of_a_dead_node = self._wiring.is_nic(address) and self._wiring.xpu_of(address) in self.dead
        return self._wiring.node_of(self._wiring.xpu_of(address)) if is_of_a_dead_node else [number]

    def _in_order(self, numbers: Iterable[int]) -> list[int]:
        """By address, and an xPU before its NIC."""
        return sorted(numbers, key=lambda number: (self._wiring.address_of(number), number))
