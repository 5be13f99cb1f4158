"""The messages between processes. They are typed, and never pickled."""

from __future__ import annotations

import msgspec

from fabriclab.core.counters import Activity
from fabriclab.core.frames import Frame
from fabriclab.core.management import Command, DeviceSummary, RankState, Report
from fabriclab.core.settings import FabricPlan, NicPlan, SwitchPlan, XpuPlan
from fabriclab.nodes.hostlink import ToNic, ToXpu
from fabriclab.nodes.jobs.spec import Job

Plan = XpuPlan | NicPlan | SwitchPlan


class Setup(msgspec.Struct, tag=0, array_like=True):
    fabric: FabricPlan
    job: Job
    devices: list[Plan]
    # The worker at the far end of each outgoing channel that leaves this worker.
    remote: dict[int, int]
    verbosity: int


class Order(msgspec.Struct, array_like=True):
    time: int
    device: int
    command: Command


class Grant(msgspec.Struct, tag=1, array_like=True):
    """Run everything before `end`, once as many batches as `batches` says have come from each worker."""

    end: int
    batches: dict[int, int]
    orders: list[Order]


class Inspect(msgspec.Struct, tag=2, array_like=True):
    pass


class Finish(msgspec.Struct, tag=3, array_like=True):
    pass


Request = Setup | Grant | Inspect | Finish


class Status(msgspec.Struct, tag=0, array_like=True):
    """The answer to a setup or a grant."""

    next_due: int
    has_work: bool
    # For each worker that was sent a batch, the first arrival in it.
    sent: dict[int, int]
    reports: list[Report]
    activity: Activity


class RankStates(msgspec.Struct, tag=1, array_like=True):
    states: list[RankState]


class Summaries(msgspec.Struct, tag=2, array_like=True):
    devices: list[DeviceSummary]


class Listening(msgspec.Struct, tag=3, array_like=True):
    pass


class Crashed(msgspec.Struct, tag=4, array_like=True):
    traceback: str


Answer = Status | RankStates | Summaries | Listening | Crashed


class Signed(msgspec.Struct, array_like=True):
    worker: int
    answer: Answer


# Time, order, and what arrives.
Arrival = tuple[int, int, Frame | ToNic | ToXpu]


class Batch(msgspec.Struct, tag=4, array_like=True):
    """Everything that one worker sent another in one window."""

    worker: int
    arrivals: list[Arrival]


encode = msgspec.msgpack.Encoder().encode
decode_for_worker = msgspec.msgpack.Decoder(Request | Batch).decode
decode_answer = msgspec.msgpack.Decoder(Signed).decode
