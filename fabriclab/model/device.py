"""The boundary between a device and the runtime. A device is a state machine and does no I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from fabriclab.core.events import TIMER, Channel, EventQueue, Handler, Timer, first_order
from fabriclab.model.counters import Activity, Counters
from fabriclab.model.frames import DATA_CLASS
from fabriclab.model.management import Command, DeviceSummary, Notice, Report
from fabriclab.model.settings import DevicePlan, FabricPlan

# A restarted device has this generation until the manager starts a new one.
NO_GENERATION = -1


class Runtime(Protocol):
    """What the process around a device does for it."""

    queue: EventQueue
    activity: Activity

    def connect(self, channel: int, receive: Handler) -> Channel:
        """Opens `channel` for sending, and has `receive` called with what comes the other way."""

    def incarnation(self, device: int) -> int:
        """How often the device has been restarted."""

    def report(self, report: Report) -> None: ...

    def log(self, device: str, level: str, event: str, **fields: object) -> None: ...

    def running(self, rank: int | None) -> None:
        """Notes whose program has the processor, so that one that never gives it back can be named."""


class Device(Protocol):
    counters: Counters

    def obey(self, command: Command) -> None: ...

    def summary(self) -> DeviceSummary: ...


class Context:
    """What the parts of one device share."""

    def __init__(self, runtime: Runtime, plan: DevicePlan, fabric: FabricPlan) -> None:
        self.runtime = runtime
        self.queue = runtime.queue
        self.fabric = fabric
        self.name = plan.name
        self.address = plan.address
        self.incarnation = runtime.incarnation(plan.number)
        self.counters = Counters()
        self._timer_order = first_order(TIMER, plan.number)

    @property
    def first_generation(self) -> int:
        return NO_GENERATION if self.incarnation else 0

    def timer_order(self) -> int:
        """A place among this device's timers: those that are due together fire in order of creation."""
        self._timer_order += 1
        return self._timer_order

    def timer(self, action: Callable[[], None]) -> Timer:
        return Timer(self.queue, self.timer_order(), action)

    def info(self, event: str, **fields: object) -> None:
        self.runtime.log(self.name, "info", event, **fields)

    def debug(self, event: str, **fields: object) -> None:
        self.runtime.log(self.name, "debug", event, **fields)


class NetworkContext(Context):
    """That of a NIC or a switch, which is on one network. An xPU may be on two."""

    def __init__(self, runtime: Runtime, plan: DevicePlan, fabric: FabricPlan) -> None:
        super().__init__(runtime, plan, fabric)
        self.network = fabric.networks[fabric.network_of(plan.address)]
        # These three are as the network's manager last told them.
        self.give_up = self.network.transport.give_up
        self.site_of = fabric.site_of
        # Numbers the engines' set-ups. What belongs to one generation means nothing in another.
        self.generation = self.first_generation

    def learn(self, notice: Notice) -> None:
        self.site_of = notice.site_of
        self.give_up = max(self.give_up, notice.least_give_up)
        if notice.generation is not None:
            self.generation = notice.generation

    def class_towards(self, peer: int) -> int:
        """A connection's class. If its ends are in different classes, it is the later in the list."""
        class_of = self.fabric.class_of
        return max(class_of.get(self.address, DATA_CLASS), class_of.get(peer, DATA_CLASS))
