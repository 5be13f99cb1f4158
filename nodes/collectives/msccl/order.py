"""What each step waits for: the step before it, its dependency, and the send that it receives.

A connection leads from one rank to another on one channel. One thread block sends on it and one receives, in
FIFO order, so the nth send meets the nth receive.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import pairwise, zip_longest

from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import count
from fabriclab.nodes.collectives.msccl.schedule import NOP, Schedule, Step, ThreadBlock

# The sender, the receiver and the channel.
_Connection = tuple[int, int, int]
_Waits = Mapping[Step, list[Step]]

# No protocol lets a real sender be further ahead of its receiver than this.
_SLOTS = 8
_LINES_SHOWN = 8


class Order:
    """Making one refuses a file whose steps do not fit together."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        # By connection: each send with its receive.
        self._messages = _match_messages(schedule)
        self.send_of = {receive: send for pairs in self._messages for send, receive in pairs}
        self.waits: dict[Step, list[Step]] = {step: [] for step in schedule.all_steps()}
        for block in schedule.all_blocks():
            for earlier, later in pairwise(block.steps):
                self.waits[later].append(earlier)
        for step, awaited in self.waits.items():
            if step.dependency:
                awaited.append(_dependency_of(schedule, step, *step.dependency))
            if step in self.send_of:
                awaited.append(self.send_of[step])
        # One order in which the steps can run.
        self.steps = _in_order(self.waits)
        if circle := _circle_in(self.waits, self.steps):
            problem = f"is in a deadlock: {_describe(circle)}; reorder these steps, or remove a dependency"
            raise schedule.error(circle[0], problem)

    def delaying(self, is_late: Callable[[Step], bool]) -> list[Step]:
        """Another order, in which these steps run only when no other can."""
        return _in_order(self.waits, is_late)

    def warnings(self) -> list[str]:
        """What runs here, and would not in MSCCL."""
        return [*self._full_connection(), *self._loose_nop()]

    def _full_connection(self) -> list[str]:
        waits = {step: list(awaited) for step, awaited in self.waits.items()}
        for pairs in self._messages:
            for (_, receive), (later_send, _) in zip(pairs, pairs[_SLOTS:], strict=False):
                waits[later_send].append(receive)
        if circle := _circle_in(waits, _in_order(waits)):
            problem = f"would hang on a GPU, where a connection holds {_SLOTS} messages: {_describe(circle)}"
            return [self._schedule.about(circle[0], f"{problem}; receive sooner")]
        return []

    def _loose_nop(self) -> list[str]:
        """MSCCL hands the dependencies of nops to the step after them, and counts steps by dependencies."""
        for block in self._schedule.all_blocks():
            for step, following in pairwise(block.steps):
                if step.type is NOP and not (step.dependency and following.dependency):
                    problem = "runs here, but MSCCL needs a dependency on each nop and on the step after it"
                    return [self._schedule.about(step, f"{problem}; move one there, or remove the nop")]
        return []


def _dependency_of(schedule: Schedule, step: Step, block: int, number: int) -> Step:
    blocks = schedule.blocks[step.rank]
    if block >= len(blocks):
        raise schedule.error(step, f"waits for thread block {block}, which that rank lacks; correct depid")
    steps = blocks[block].steps
    problem = f"waits for step {number} of thread block {block}"
    if number >= len(steps):
        raise schedule.error(step, f"{problem}, which has {count(len(steps), 'step')}; correct deps")
    awaited = steps[number]
    if awaited.type is NOP:
        raise schedule.error(step, f"{problem}, a nop, whose end MSCCL never announces; wait for another")
    if not awaited.is_announced:
        remedy = f'write hasdep="1" on line {awaited.line}'
        raise schedule.error(step, f"{problem}, whose end is not announced, so MSCCL could hang; {remedy}")
    return awaited


def _match_messages(schedule: Schedule) -> list[list[tuple[Step, Step]]]:
    senders: dict[_Connection, ThreadBlock] = {}
    receivers: dict[_Connection, ThreadBlock] = {}
    for block in schedule.all_blocks():
        if block.sends_to is not None:
            connection = (block.rank, block.sends_to, block.channel)
            _claim(schedule, senders, connection, block, f"sends to rank {block.sends_to}")
        if block.receives_from is not None:
            connection = (block.receives_from, block.rank, block.channel)
            _claim(schedule, receivers, connection, block, f"receives from rank {block.receives_from}")
    messages = []
    for connection in senders | receivers:
        sending = senders[connection].steps if connection in senders else []
        receiving = receivers[connection].steps if connection in receivers else []
        sends = [step for step in sending if step.type.sends]
        receives = [step for step in receiving if step.type.receives]
        _require_pairs(schedule, connection, sends, receives)
        messages.append(list(zip(sends, receives, strict=True)))
    return messages


def _claim(
    schedule: Schedule,
    holders: dict[_Connection, ThreadBlock],
    connection: _Connection,
    block: ThreadBlock,
    action: str,
) -> None:
    holder = holders.setdefault(connection, block)
    if holder is not block:
        raise ConfigError(
            f"{schedule.path}:{block.line}: rank {block.rank}, thread block {block.number} {action} on "
            f"channel {block.channel}, as thread block {holder.number} on line {holder.line} does; "
            "give each its own chan"
        )


def _require_pairs(
    schedule: Schedule, connection: _Connection, sends: list[Step], receives: list[Step]
) -> None:
    sender, receiver, channel = connection
    for send, receive in zip_longest(sends, receives):
        if send is None or receive is None:
            raise schedule.error(
                send or receive,
                f"has no matching {'receive' if send else 'send'}: from rank {sender} to rank {receiver}, "
                f"channel {channel} has {count(len(sends), 'send')} and {count(len(receives), 'receive')}; "
                "make them as many",
            )
        if send.count != receive.count:
            problem = f"sends {count(send.count, 'chunk')}, but its receive on line {receive.line} takes"
            raise schedule.error(send, f"{problem} {receive.count}; give both the same cnt")


def _in_order(waits: _Waits, is_late: Callable[[Step], bool] = lambda _: False) -> list[Step]:
    """Leaves out the steps that can never run."""
    followers = defaultdict(list)
    for step, awaited in waits.items():
        for each in awaited:
            followers[each].append(step)
    missing = {step: len(awaited) for step, awaited in waits.items()}
    prompt: deque[Step] = deque()
    late: deque[Step] = deque()
    for step in waits:
        if not missing[step]:
            (late if is_late(step) else prompt).append(step)
    order = []
    while prompt or late:
        order.append((prompt or late).popleft())
        for step in followers[order[-1]]:
            missing[step] -= 1
            if not missing[step]:
                (late if is_late(step) else prompt).append(step)
    return order


def _circle_in(waits: _Waits, runnable: list[Step]) -> list[Step]:
    """Steps of which each waits for the next, and the last for the first. It is empty if all can run."""
    if len(runnable) == len(waits):
        return []
    done = set(runnable)
    step = next(each for each in waits if each not in done)
    places: dict[Step, int] = {}
    while step not in places:
        places[step] = len(places)
        step = next(each for each in waits[step] if each not in done)
    return list(places)[places[step] :]


def _describe(circle: list[Step]) -> str:
    lines = [f"line {step.line} (rank {step.rank})" for step in circle[1:]]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"{len(lines) - _LINES_SHOWN:,} more in turn"]
    return "it waits for " + ", then for ".join([*lines, "itself"])
