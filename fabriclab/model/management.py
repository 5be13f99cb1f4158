"""What passes between the orchestrator and a device: commands down, reports up."""

from __future__ import annotations

import msgspec

from fabriclab.core.failure import Failure
from fabriclab.core.units import US
from fabriclab.model.addresses import NetworkId
from fabriclab.model.counters import Counters
from fabriclab.model.readings import Reading
from fabriclab.model.settings import (
    EngineMap,
    HostSettings,
    LinkSettings,
    ReceivingRates,
    Routes,
    SwitchSettings,
)
from fabriclab.model.ways import Connectivity

# How long a report takes to come back as a command.
MANAGEMENT_LATENCY = US
# Of a request to a script's key-value store. It is assumed, for TCP between two hosts of one cluster.
STORE_ROUND_TRIP = 50 * US


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class SetLink(_Message, frozen=True):
    """Changes a channel's settings. It goes to the sending end."""

    channel: int
    settings: LinkSettings


class SetLinkUp(_Message, frozen=True):
    """Takes a channel down or brings it up. It goes to the receiving end."""

    channel: int
    up: bool


class DropFrame(_Message, frozen=True):
    """Has a channel lose its `nth` frame from now, for this fault. It goes to the sending end."""

    channel: int
    nth: int
    fault: int


class SetFarEnd(_Message, frozen=True):
    """Tells the sending end of a channel whether a device is there to receive."""

    channel: int
    present: bool


class SetPipeline(_Message, frozen=True):
    """Tells the sending end of a channel the latency that the switch at its far end now has."""

    channel: int
    latency: int


class SetSwitch(_Message, frozen=True):
    settings: SwitchSettings
    # PFC's threshold under those settings, as in `LinkLayer`.
    pause_above: int


class SetSpeed(_Message, frozen=True):
    """Has an xPU compute at this share of its full speed. Another follows, by `until` at the latest."""

    speed: float
    until: int


class SetHostLink(_Message, frozen=True):
    """Changes one direction of a host link. It goes to the xPU, and to the NIC too if that sends on it."""

    channel: int
    settings: HostSettings
    is_stalled: bool
    # As in `HostLinkPlan`.
    receivers: ReceivingRates | None


class Pause(_Message, frozen=True):
    """Freezes a whole device for a while. It has nothing to do with PFC."""

    duration: int


class Miscompute(_Message, frozen=True):
    """Has a switch's engine or an xPU spoil its next result, for the fault of this number."""

    fault: int


class Verdict(msgspec.Struct, frozen=True):
    """The error with which a wait that cannot end is to fail."""

    failure: Failure
    # The xPUs that it names as unreachable.
    blames: tuple[int, ...] = ()


class FailWaits(_Message, frozen=True):
    """Raises errors in a program's waiting calls, by the numbers of their waits."""

    verdicts: dict[int, Verdict]


class Notice(_Message, frozen=True):
    """What a network's manager now knows. It lands on all xPUs and that network's devices in one instant."""

    network: NetworkId
    # None for an xPU.
    routes: Routes | None
    site_of: list[int]
    # None while the engines carry on as they were.
    generation: int | None
    engines: EngineMap
    # By xPU: how each dead one died.
    dead_nodes: dict[int, str]
    # The addresses of the network's dead NICs, with or without their xPUs.
    dead_nics: tuple[int, ...]
    # What is wrong with each link that loses frames though it is up, for error messages.
    bad_links: tuple[str, ...] = ()
    # It is above the planned `transport.give_up` if a detour needs that.
    least_give_up: int = 0
    # Over healthy cables. Only xPUs that relay are given it.
    connectivity: Connectivity | None = None
    # A run of flows gets these two, as `Routing` takes them, in place of forwarding tables.
    costs: dict[int, int] = {}
    rates: dict[int, int] = {}
    # Whether a drain or its end is the cause. Nothing has broken then, so what is under way is left to end.
    is_planned: bool = False
    # With `is_planned`: the collectives that some xPU has begun. They keep the trees that they had.
    begun: frozenset[int] = frozenset()
    # The switches that have restarted while they were empty. Only their own engines start afresh.
    fresh_engines: tuple[int, ...] = ()


class HoldConnections(_Message, frozen=True):
    """Has a NIC or an engine send nothing new until the next planned notice, except to these peers."""

    except_to: frozenset[int]


class EndHold(_Message, frozen=True):
    """Ends a `HoldConnections` with no new routes, since the manager has died in the middle of a move."""


class WatchStep(_Message, frozen=True):
    """Asks for a `Stepped` once the rank has ended this many steps."""

    steps: int


class Regrouped(_Message, frozen=True):
    """The answer to the `number`th shrink of a group. On a spare, it starts the program."""

    lineage: int
    number: int
    members: tuple[int, ...]
    # The rank of each spare that has been taken in.
    spares: dict[int, int]
    steps: int
    failure: Failure | None = None
    # Among scripts: whether they start again, or have all ended well.
    restarts: bool = False


class Recall(_Message, frozen=True):
    """Another rank's script has failed, so this one is to stop and ask for a shrink."""


class Met(_Message, frozen=True):
    """The answer to a `WantsMeeting`: the xPUs of the new world, by their ranks in it, or else an error."""

    members: tuple[int, ...] = ()
    # No two worlds of a run have the same.
    number: int = 0
    failure: Failure | None = None


class HostAnswer(_Message, frozen=True):
    """Answers the `HostRequest` of this number."""

    number: int
    words: list[bytes]
    error: str | None


class EndTurn(_Message, frozen=True):
    """Has an xPU wait until its script's process stands still."""


class StandAside(_Message, frozen=True):
    """Has the hostile schedule release all that it holds, and delay nothing before this time."""

    until: int


LinkCommand = SetLink | SetLinkUp | DropFrame | SetFarEnd | SetPipeline
# These act on a device from outside, even while it is paused.
FaultCommand = LinkCommand | SetHostLink | SetSwitch | SetSpeed | Pause | Miscompute
Command = (
    FaultCommand
    | FailWaits
    | Notice
    | HoldConnections
    | EndHold
    | WatchStep
    | Regrouped
    | Recall
    | Met
    | StandAside
    | HostAnswer
    | EndTurn
)


class _Report(_Message, frozen=True):
    """Reports of one instant are sorted by their classes' names, so renaming one changes runs."""

    time: int
    address: int


class RankEnded(_Report, frozen=True):
    value: bytes
    failure: Failure | None


class Silent(_Report, frozen=True):
    """Several probes in a row have gone unanswered, or one frame has been lost several times."""

    peer: int


class GaveUp(_Report, frozen=True):
    """No data has reached `peer` for `transport.give_up`."""

    peer: int


class NoWay(_Report, frozen=True):
    """An xPU has given another up, since no network and no relay is left that leads there."""

    peer: int


class HeldBack(_Report, frozen=True):
    """Flow control has kept frames from this channel for long."""

    channel: int
    # Whether the watchdog has tripped.
    gave_queue_up: bool


class FaultFired(_Report, frozen=True):
    """A fault that waited for a frame or a result has struck."""

    fault: int


class Stepped(_Report, frozen=True):
    steps: int


class TimeoutDue(_Report, frozen=True):
    """Under the hostile schedule, a program's timeout has been put off until this time."""

    until: int


class Elasticity(msgspec.Struct, frozen=True):
    """A script's job may restart without some of its nodes, which are equal runs of its ranks."""

    ranks_per_node: int
    least_nodes: int


class HostRequest(_Report, frozen=True):
    """A script asks something of a store, or for the floor. See `orchestrator.run.script_hosts`."""

    number: int
    store: str
    op: str
    words: list[bytes]


class WantsShrink(_Report, frozen=True):
    """A rank has called `shrink`, for the `number`th time in this lineage of groups."""

    lineage: int
    number: int
    members: tuple[int, ...]
    replace: bool
    steps: int
    # The xPUs that its errors have named.
    blames: tuple[int, ...]
    # From a rank whose script has ended: how it failed, or '' if it did not.
    trouble: str | None = None
    elasticity: Elasticity | None = None


class WantsMeeting(_Report, frozen=True):
    """A script has called `init_process_group`, as `rank` of `size`."""

    # The key and the xPUs of the script's present attempt.
    attempt: int
    members: tuple[int, ...]
    place: str
    rank: int
    size: int
    deadline: int
    # The call as errors show it.
    what: str

    @property
    def meeting(self) -> tuple[int, str, int]:
        """It is equal for those who are to meet."""
        return self.attempt, self.place, self.size


class GoesOnWithout(_Report, frozen=True):
    """A script has made a group of `size` ranks that leaves these xPUs behind."""

    left_out: tuple[int, ...]
    size: int
    # Whether the script is known to mean that, rather than a subgroup among others.
    is_certain: bool


Report = (
    RankEnded
    | Silent
    | GaveUp
    | NoWay
    | HeldBack
    | FaultFired
    | Stepped
    | TimeoutDue
    | WantsShrink
    | HostRequest
    | WantsMeeting
    | GoesOnWithout
)


class CollectiveCall(msgspec.Struct, frozen=True, array_like=True):
    """A collective call: the `number`th on its group. Members must agree on the signature."""

    group: int
    number: int
    signature: str


class WaitState(msgspec.Struct, frozen=True):
    number: int
    what: str
    # The xPUs that could end the wait; None for any.
    peers: tuple[int, ...] | None
    call: CollectiveCall | None


class RankState(msgspec.Struct, frozen=True):
    """What a rank is doing, for when nothing else is due."""

    address: int
    waits: list[WaitState]
    blames: tuple[int, ...]
    # The collectives that it has started since it was last asked.
    new_calls: list[CollectiveCall]
    # The line that `main` is stopped at.
    where: str
    # What one of its tasks died of, if nobody looked.
    unnoticed: Failure | None
    # When its sleep or computing ends, and when the first timeout passes that its script has asked for.
    wakes_at: int | None = None
    times_out_at: int | None = None


class FlowsSoFar(msgspec.Struct, frozen=True):
    """What one xPU knows of the rows of a flow file, by their numbers, whether or not its rank has ended."""

    # When each that it sent ended.
    ends: dict[int, int] = {}
    # The bytes that have landed of each that it receives.
    delivered: dict[int, int] = {}


class DeviceSummary(msgspec.Struct, frozen=True):
    """A device's counts and readings, at the end of a run or just before it dies."""

    name: str
    counters: Counters
    digests: list[int] = []
    # When each step started and ended. A spare has None for those before its time.
    steps: list[tuple[int, int] | None] = []
    # The collectives that its rank called, each with the algorithm that ran it.
    algorithms: list[tuple[str, str]] = []
    # What it still holds, by kind. Once a fabric is quiet, that is a leak.
    held: dict[str, int] = {}
    reading: Reading = msgspec.field(default_factory=Reading)
    flows: FlowsSoFar | None = None
