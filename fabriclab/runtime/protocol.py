"""The messages between processes. They are typed, and never pickled."""

from __future__ import annotations

from typing import Any

import msgspec

from fabriclab.model.addresses import NetworkId
from fabriclab.model.counters import Activity, Counters
from fabriclab.model.frames import Frame, LinkSignal
from fabriclab.model.load import Load
from fabriclab.model.management import Command, DeviceSummary, RankState, Report
from fabriclab.model.settings import FabricPlan, NicPlan, SwitchPlan, XpuPlan
from fabriclab.model.tenancy import Hold
from fabriclab.nodes.hostlink import ToNic, ToXpu
from fabriclab.nodes.job import JobSet

Plan = XpuPlan | NicPlan | SwitchPlan


class Neighbour(msgspec.Struct, tag=9, array_like=True):
    """A worker's current process, by its life (see `ipc.sockets`). As a message, it gets no answer."""

    worker: int
    life: int
    address: str


class Setup(msgspec.Struct, tag=0, array_like=True):
    """Starts a run on a worker, with the devices that it is to build."""

    fabric: FabricPlan
    job_set: JobSet
    devices: list[Plan]
    # The worker at the far end of each outgoing channel that leaves this worker.
    remote: dict[int, int]
    verbosity: int
    # Whether log lines go to the orchestrator too.
    keep_logs: bool
    # On a standing cluster, counters and what programs print go to the orchestrator as well.
    standing: bool = False
    neighbours: list[Neighbour] = []
    # The channels whose frames go to the orchestrator too.
    tapped: list[int] = []


class Order(msgspec.Struct, array_like=True):
    """A command for a device, and when it is to act."""

    time: int
    device: int
    command: Command | Hold


class Grant(msgspec.Struct, tag=1, array_like=True):
    """Run everything before `end`, having taken as many more batches from each worker as `batches` says."""

    end: int
    batches: dict[int, int]
    orders: list[Order]


class Inspect(msgspec.Struct, tag=2, array_like=True):
    """Asks what each rank is waiting for."""


class Finish(msgspec.Struct, tag=3, array_like=True):
    """Ends the run, and asks for the devices' summaries."""

    now: int = 0


class Remove(msgspec.Struct, tag=5, array_like=True):
    """Takes these devices' final summaries, and drops them with all that is due for them."""

    devices: list[int]


class Revive(msgspec.Struct, tag=6, array_like=True):
    """Builds a device again after a restart."""

    plan: Plan
    incarnation: int
    now: int


class Silence(msgspec.Struct, tag=7, array_like=True):
    """Replays a death that nobody scheduled, until the `Remove` that follows it."""

    devices: list[int]
    since: int
    # By channel: the order of the last item that got through.
    cuts: dict[int, int]


class TakePulse(msgspec.Struct, tag=20, array_like=True):
    """Asks whether these xPUs and NICs are doing anything."""

    devices: list[int]


class Read(msgspec.Struct, tag=21, array_like=True):
    """Asks for the devices' summaries as they stand at this time, and changes nothing."""

    now: int


class Poll(msgspec.Struct, tag=22, array_like=True):
    """Asks for the `Load` in one network, and changes nothing."""

    now: int
    network: NetworkId
    channels: frozenset[int]


Request = Poll | Read | TakePulse | Setup | Grant | Inspect | Finish | Remove | Revive | Silence


class Forsake(msgspec.Struct, tag=8, array_like=True):
    """This worker has died, so a batch that it announced may never come. It gets no answer."""

    worker: int


# Time, device, event and fields.
LogLine = tuple[int, str, str, dict[str, Any]]


# When it started on the wire, the channel, and what.
Tapped = tuple[int, int, Frame | LinkSignal]


class Status(msgspec.Struct, tag=0, array_like=True):
    """The answer to a setup or a grant."""

    next_due: int
    has_work: bool
    # For each worker that was sent a batch, the first arrival in it.
    sent: dict[int, int]
    reports: list[Report]
    activity: Activity
    logs: list[LogLine]
    # For each worker that was forsaken since the last answer, as in `Silence`.
    cuts: dict[int, dict[int, int]]
    # On a standing cluster, a few times a second: the sum over its devices.
    counters: Counters | None
    tapped: list[Tapped]
    # In a run of flows, data moves between events too.
    has_moving_flows: bool = False


class RankStates(msgspec.Struct, tag=1, array_like=True):
    states: list[RankState]


class Summaries(msgspec.Struct, tag=2, array_like=True):
    devices: list[DeviceSummary]


class Listening(msgspec.Struct, tag=3, array_like=True):
    """A worker's first message."""

    address: str
    pid: int


class Complaint(msgspec.Struct, tag=5, array_like=True):
    """A line for the cluster's log. It is no answer to anything."""

    text: str


class Crashed(msgspec.Struct, tag=4, array_like=True):
    traceback: str
    # Whether a congestion controller of the user's is to blame.
    is_users: bool


class Pulse(msgspec.Struct, tag=20, array_like=True):
    is_busy: bool
    wire_bytes: int


Answer = Load | Pulse | Status | RankStates | Summaries | Listening | Crashed


# Time, order, and what arrives.
Arrival = tuple[int, int, Frame | LinkSignal | ToNic | ToXpu]


class Batch(msgspec.Struct, tag=4, array_like=True):
    """Everything that one worker sent another in one window."""

    arrivals: list[Arrival]


encode = msgspec.msgpack.Encoder().encode
decode_for_worker = msgspec.msgpack.Decoder(Request | Batch | Forsake | Neighbour).decode
decode_answer = msgspec.msgpack.Decoder(Answer | Complaint).decode
