"""The xPU as a device: it serves its windows from start to end, and steps its rank's program."""

from __future__ import annotations

from fabriclab.core.device import Context, Runtime
from fabriclab.core.events import MANAGEMENT, first_order
from fabriclab.core.management import (
    Command,
    DeviceSummary,
    FailWaits,
    Notice,
    RankState,
    Regrouped,
    WatchStep,
)
from fabriclab.core.settings import FabricPlan, XpuPlan
from fabriclab.nodes.hostlink import LinkToNic, ToXpu
from fabriclab.nodes.jobs.spec import Job
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.nodes.program.rank import Rank
from fabriclab.nodes.xpu.services import Services


class XpuDevice:
    def __init__(self, runtime: Runtime, plan: XpuPlan, fabric: FabricPlan, job: Job) -> None:
        self._context = context = Context(runtime, plan, fabric)
        self.counters = context.counters
        link = LinkToNic(context, plan.host, runtime.connect(plan.host_channel, self._from_nic))
        self._loop = VirtualLoop(context.queue, context.timer(self._step))  # type: ignore[abstract]
        self._services = Services(context, link, self._loop)
        self._job = job
        self._rank: Rank | None = None
        # A restarted xPU comes up idle: its rank died with it.
        if plan.address < job.ranks and not context.incarnation:
            # After whatever the manager says at the start.
            context.queue.push(context.queue.now, first_order(MANAGEMENT, plan.number + 1) - 1, self._start)

    def _start(self, joining: Regrouped | None) -> None:
        self._rank = Rank(self._services, self._loop, self._job)
        self._rank.start(joining)

    def _from_nic(self, item: ToXpu) -> None:
        self._services.from_nic(item)
        self._step()

    def _step(self) -> None:
        if self._rank:
            self._rank.step()

    def obey(self, command: Command) -> None:
        services = self._services
        if isinstance(command, FailWaits):
            services.waits.fail(command.verdicts)
        elif isinstance(command, Notice):
            services.learn(command)
        elif isinstance(command, WatchStep):
            services.steps.watch(command.steps)
        else:
            assert isinstance(command, Regrouped), command
            services.regrouping.on_regrouped(command)
            if self._rank is None:
                services.steps.join_at(command.steps)
                self._start(command)
        self._step()

    def rank_state(self) -> RankState | None:
        return self._rank.state() if self._rank else None

    def exception(self) -> BaseException | None:
        """What its program raised, with the frames that a debugger needs."""
        return self._rank.error if self._rank else None

    def summary(self) -> DeviceSummary:
        context, services = self._context, self._services
        steps, algorithms = services.steps.spans[:], sorted(services.algorithms)
        return DeviceSummary(context.name, context.counters, [], steps, algorithms)

    def stop(self) -> None:
        if self._rank:
            self._rank.stop()

    def kill(self) -> None:
        if self._rank:
            self._rank.kill()
        # What remains of the program must not keep the tensors and the rest of the fabric alive.
        if self._job.runs_user_code:
            vars(self._services).clear()
