"""The xPU as a device: it serves its windows from start to end, and steps its rank's program."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from fabriclab.core.events import MANAGEMENT, first_order
from fabriclab.core.units import NEVER
from fabriclab.model.channels import reverse_of
from fabriclab.model.counters import Activity
from fabriclab.model.device import Context, Runtime
from fabriclab.model.load import Load
from fabriclab.model.management import (
    Command,
    DeviceSummary,
    EndTurn,
    FailWaits,
    HostAnswer,
    Met,
    Miscompute,
    Notice,
    RankState,
    Recall,
    Regrouped,
    SetFarEnd,
    SetHostLink,
    SetSpeed,
    StandAside,
    WatchStep,
)
from fabriclab.model.readings import Reading
from fabriclab.model.schedule import Schedule
from fabriclab.model.settings import FabricPlan, XpuPlan
from fabriclab.model.tenancy import Hold
from fabriclab.nodes.hostlink import FromNic, payload_bytes
from fabriclab.nodes.hostlink_ends import LinkFromNic, LinkToNic
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.nodes.races.checker import JobChecker
from fabriclab.nodes.services.base.attachment import Attachment
from fabriclab.nodes.services.base.networks import Networks
from fabriclab.nodes.services.base.waits import resolve
from fabriclab.nodes.services.services import Services
from fabriclab.nodes.xpu.hostile.delays import Delays, Lane
from fabriclab.nodes.xpu.hostile.deliveries import Deliveries
from fabriclab.nodes.xpu.hostile.loop import HostileLoop
from fabriclab.nodes.xpu.rank import Rank


class XpuDevice:
    def __init__(
        self,
        runtime: Runtime,
        plan: XpuPlan,
        fabric: FabricPlan,
        job_set: JobSet,
        race_checkers: Mapping[str, JobChecker],
    ) -> None:
        context = Context(runtime, plan, fabric)
        self._context = context
        self.counters = context.counters
        attachments = []
        # By the channel on which it receives.
        self._incoming: dict[int, LinkFromNic] = {}
        for network, host_link in zip(fabric.networks, plan.host_links, strict=True):
            incoming = LinkFromNic(context, partial(self._from_nic, network.id))
            self._incoming[reverse_of(host_link.channel)] = incoming
            channel = runtime.connect(host_link.channel, incoming.receive)
            link = LinkToNic(context, host_link, channel, network.transport.mtu)
            attachments.append(Attachment(context, network, link))
        self._networks = Networks(context, attachments, barred=job_set.xpus_of_others(plan.address))
        # By the channel on which it sends.
        self._host_links = {
            each.channel: at.link for each, at in zip(plan.host_links, attachments, strict=True)
        }
        self._alarm = context.timer(self._step)
        job = job_set.job_on(plan.address)
        self._delays = Delays(context) if job and job.schedule is Schedule.HOSTILE else None
        self._loop: VirtualLoop
        if job and self._delays:
            # Built-in jobs open their windows with no handshake, since their ranks all start in one instant.
            self._loop = HostileLoop(  # type: ignore[abstract]
                context, self._alarm, self._delays, may_start_late=job.program.runs_user_code
            )
        else:
            self._loop = VirtualLoop(context.queue, self._alarm)  # type: ignore[abstract]
        self._job = job
        self._race_checker = race_checkers.get(job.name) if job else None
        self._in_background = job is not None and job.background
        # What a background job does is no sign that the others are getting anywhere.
        activity = Activity() if self._in_background else runtime.activity
        self._services = Services(context, self._networks, self._loop, activity)
        self._services.host.step_rank = self._step
        self._deliveries: Deliveries | None = None
        if self._delays and isinstance(self._loop, HostileLoop):
            self._deliveries = Deliveries(self._services, self._delays, step_rank=self._step)
            self._services.waits.linger = self._loop.linger
            self._services.waits.delay_of_block = partial(self._delays.draw, Lane.THREAD_BLOCK)
        if self._networks.failover:
            self._networks.failover.on_unreachable = self._on_no_way
        # A job that has the fabric to itself needs no table, since its ranks are its xPUs' addresses.
        if job and fabric.tenancy.key_of:
            self._services.waits.ranks = {xpu: rank for rank, xpu in enumerate(job.members)}
        self._rank: Rank | None = None
        self._is_held = False
        # A restarted xPU comes up idle: its rank died with it.
        if job and plan.address in job.members and not context.incarnation:
            # The rank starts after whatever the manager tells this xPU in the same instant.
            last_in_management = first_order(MANAGEMENT, plan.number + 1) - 1
            context.queue.push(context.queue.now, last_in_management, self._start)

    def _start(self, joining: Regrouped | None) -> None:
        assert self._job
        self._services.waits.stopwatch.start_program()
        if self._race_checker:
            address = self._context.address
            races = self._race_checker.start_rank(address, self._services.waits.rank_of(address))
            self._services.report_to(races)
            if joining:
                races.join((joining.lineage, joining.number))
        self._rank = Rank(self._services, self._loop, self._job)
        self._rank.start(joining)

    def _from_nic(self, network: int, item: FromNic) -> None:
        self._services.activity.payload += payload_bytes(item)
        receiver = self._deliveries or self._services
        receiver.from_nic(self._networks.attachments[network], item)
        self._step()

    def _on_no_way(self, peer: int) -> None:
        self._release_deliveries()
        self._services.on_unreachable(peer)
        self._step()

    def _release_deliveries(self) -> None:
        if self._deliveries:
            self._deliveries.release_all()

    def _step(self) -> None:
        if self._rank and not self._is_held:
            self._rank.step()

    def hold(self, command: Hold) -> None:
        self._is_held = command.held
        self._alarm.clear()
        self._step()

    @property
    def is_busy(self) -> bool:
        """Whether it will do something even if nothing reaches it."""
        return (
            self._networks.is_busy
            or any(link.is_busy for link in self._incoming.values())
            or self._services.outbox.is_preparing
            or (self._deliveries is not None and self._deliveries.holds_any)
            or (self._alarm.deadline != NEVER and not self._loop.is_closed())
        )

    def obey(self, command: Command) -> None:
        services = self._services
        match command:
            case FailWaits():
                self._release_deliveries()
                services.waits.fail(command.verdicts)
            case StandAside():
                assert self._delays
                self._delays.stands_aside_until = command.until
                self._release_deliveries()
            case Notice():
                self._release_deliveries()
                services.learn(command)
            case SetFarEnd():
                self._host_links[command.channel].lose_nic()
                return
            case SetHostLink():
                end = self._host_links.get(command.channel) or self._incoming[command.channel]
                end.change(command)
                return
            case SetSpeed():
                # The alarm waits while the xPU is paused, which this command does not.
                if services.processor.set_speed(command):
                    self._alarm.set(self._context.queue.now)
                return
            case Miscompute():
                services.processor.armed.append(command.fault)
                return
            case Recall():
                resolve(services.shrinks.recall, None)
            case Met():
                resolve(services.shrinks.met, command)
            case HostAnswer():
                services.host.on_answer(command)
            case EndTurn():
                if services.before_death:
                    services.before_death()
                return
            case WatchStep():
                # Faults wait only for the steps of the foreground.
                if not self._in_background:
                    services.steps.watch(command.steps)
            case Regrouped():
                services.shrinks.on_regrouped(command)
                # An xPU with no rank is a spare, which this shrink takes in.
                if self._rank is None:
                    services.steps.join_at(command.steps)
                    self._start(command)
            case _:
                raise AssertionError(f"an xPU cannot obey {command}")
        self._step()

    def add_load(self, load: Load, network: int) -> None:
        self._services.add_load(load, self._networks.attachments[network])

    def rank_state(self) -> RankState | None:
        return self._rank.state() if self._rank else None

    def exception(self) -> BaseException | None:
        """What its program raised, with the frames that a debugger needs."""
        return self._rank.error if self._rank else None

    def summary(self) -> DeviceSummary:
        context = self._context
        services = self._services
        failover = self._networks.failover
        reading = Reading(
            host_links=[link.read() for link in self._host_links.values()],
            throttled=services.processor.pace.time_lost_by(context.queue.now),
            rank=services.waits.stopwatch.read() if self._rank else None,
        )
        return DeviceSummary(
            name=context.name,
            counters=context.counters,
            steps=list(services.steps.spans),
            algorithms=sorted(services.algorithms),
            held={"parcels": len(failover.parcels)} if failover else {},
            reading=reading,
            flows=services.flows_so_far() if services.flows_so_far else None,
        )

    def stop(self) -> None:
        if self._rank:
            self._rank.stop()

    def kill(self) -> None:
        if self._rank:
            self._rank.kill()
        # What remains of the program must not keep the tensors and the rest of the fabric alive.
        if self._job and self._job.program.runs_user_code:
            vars(self._services).clear()
            vars(self._networks).clear()
            if self._deliveries:
                vars(self._deliveries).clear()
