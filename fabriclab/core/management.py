"""What passes between the orchestrator and a device: commands down, reports up."""

from __future__ import annotations

import msgspec

from fabriclab.core.counters import Counters
from fabriclab.core.failure import Failure
from fabriclab.core.settings import LinkSettings
from fabriclab.core.units import US

# How long a report takes to come back as a command.
MANAGEMENT_LATENCY = US


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class SetLink(_Message, frozen=True):
    """For the sending end of a channel."""

    channel: int
    settings: LinkSettings


class SetLinkUp(_Message, frozen=True):
    """For the receiving end of a channel."""

    channel: int
    up: bool


class DropFrame(_Message, frozen=True):
    """For the sending end of a channel."""

    channel: int
    nth: int
    fault: int


class FailWaits(_Message, frozen=True):
    """Raises errors in a program's waiting calls, by the numbers of their waits."""

    failures: dict[int, Failure]


LinkCommand = SetLink | SetLinkUp | DropFrame
Command = LinkCommand | FailWaits


class RankEnded(_Message, frozen=True):
    time: int
    rank: int
    value: bytes
    failure: Failure | None


class GaveUp(_Message, frozen=True):
    """The endpoint at `address` heard nothing from `peer` for `transport.give_up`."""

    address: int
    peer: int


class FrameDropped(_Message, frozen=True):
    time: int
    fault: int


Report = RankEnded | GaveUp | FrameDropped


class Call(msgspec.Struct, frozen=True, array_like=True):
    """A collective call: the `number`th on its group. Members must agree on the signature."""

    group: int
    number: int
    signature: str


class WaitState(msgspec.Struct, frozen=True):
    number: int
    what: str
    # The ranks that could end the wait; None for any.
    peers: tuple[int, ...] | None
    call: Call | None


class RankState(msgspec.Struct, frozen=True):
    """What a rank is doing, for when nothing else is due."""

    rank: int
    waits: list[WaitState]
    # The collectives that it has started since it was last asked.
    new_calls: list[Call]
    # The line that `main` is stopped at.
    where: str
    # What one of its tasks died of, if nobody looked.
    unnoticed: Failure | None


class DeviceSummary(msgspec.Struct, frozen=True):
    """A device's last word."""

    name: str
    counters: Counters
    digests: list[int] = []
    step_times: list[int] = []
    # The collectives that its rank called, each with the algorithm that ran it.
    algorithms: list[tuple[str, str]] = []
