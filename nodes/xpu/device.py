"""The xPU as a device: it serves its windows from start to end, and steps its rank's program."""

from __future__ import annotations

from fabriclab.core.device import Context, Runtime
from fabriclab.core.events import MANAGEMENT, first_order
from fabriclab.core.management import Command, DeviceSummary, FailWaits, RankState
from fabriclab.core.settings import FabricPlan, XpuPlan
from fabriclab.nodes.hostlink import LinkToNic, ToXpu
from fabriclab.nodes.jobs.spec import Job
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.nodes.program.rank import Rank
from fabriclab.nodes.xpu.services import Services


class XpuDevice:
    def __init__(self, runtime: Runtime, plan: XpuPlan, fabric: FabricPlan, job: Job) -> None:
        self._context = context = Context(runtime, plan, fabric)
        link = LinkToNic(context, plan.host, runtime.connect(plan.host_channel, self._from_nic))
        self._loop = VirtualLoop(context.queue, context.timer(self._step))  # type: ignore[abstract]
        self._services = Services(context, link, self._loop)
        self._rank = Rank(self._services, self._loop, job) if plan.address < job.ranks else None
        if self._rank:
            context.queue.push(context.queue.now, first_order(MANAGEMENT, plan.number), self._start)

    def _start(self, _: None) -> None:
        assert self._rank
        self._rank.start()

    def _from_nic(self, item: ToXpu) -> None:
        self._services.from_nic(item)
        self._step()

    def _step(self) -> None:
        if self._rank:
            self._rank.step()

    def obey(self, command: Command) -> None:
        assert isinstance(command, FailWaits), command
        self._services.waits.fail(command.failures)
        self._step()

    def rank_state(self) -> RankState | None:
        return self._rank.state() if self._rank else None

    def exception(self) -> BaseException | None:
        """What its program raised, with the frames that a debugger needs."""
        return self._rank.error if self._rank else None

    def finish(self) -> DeviceSummary:
        context, services = self._context, self._services
        summary = DeviceSummary(
            context.name, context.counters, [], services.step_times[:], sorted(services.algorithms)
        )
        if self._rank:
            self._rank.stop()
        return summary
