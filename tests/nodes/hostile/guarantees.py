"""Random programs of every kind of access, each with what the manual guarantees at every step.

`plan_for` is the model. It follows the manual's "Order and completion" and knows nothing of the emulation.
Every write has a row of its own in its peer's window, and a flag that shows it. So what is guaranteed can be
said as sets of rows that must have landed: whenever a flag is seen, a read is served, or a message received.
"""

import asyncio
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np

RANKS = 3
STEPS = 14
WIDTH = 6
ROWS = RANKS * STEPS
TAGS = 2
_COMPLETE_ON_RETURN = ("put", "push_all")
_IN_FLIGHT = ("push", "batch")
_POSTED = ("store", "implicit")
_READS = ("get", "load", "fetch_add", "compare_swap", "pull_reduced")
_KINDS = (*_COMPLETE_ON_RETURN, *_IN_FLIGHT, *_POSTED, *_POSTED, *_READS, "send", "send", "flush", "barrier")


class Step(NamedTuple):
    kind: str
    peer: int
    row: int
    # By rank, the rows that are certain to be there when this step acts on it.
    certain: dict[int, list[int]]


def plan_for(seed):
    dice = random.Random(seed)
    barrier_at = dice.randrange(STEPS)
    return [list(_steps_of(rank, dice, barrier_at)) for rank in range(RANKS)]


def _steps_of(rank, dice, barrier_at):
    landed, posted, started = defaultdict(set), defaultdict(set), defaultdict(set)
    for number in range(STEPS):
        kind = "barrier" if number == barrier_at else dice.choice(_KINDS[:-1])
        # Most go to one peer, since that is where order is promised.
        peer = dice.choice([(rank + 1) % RANKS] * 4 + list(range(RANKS)))
        row = rank * STEPS + number
        is_access = kind not in ("send", "barrier")
        certain = {
            each: sorted(landed[each] | posted[each] if is_access else landed[each]) for each in range(RANKS)
        }
        yield Step(kind, peer, row, certain)
        for target in range(RANKS) if kind in ("push_all", "pull_reduced") else [peer]:
            if kind in (*_COMPLETE_ON_RETURN, *_READS):
                landed[target] |= posted[target]
            if kind in _COMPLETE_ON_RETURN:
                landed[target].add(row)
            elif kind in _POSTED:
                posted[target].add(row)
            elif kind in _IN_FLIGHT:
                started[target].add(row)
        if kind == "flush":
            for target in range(RANKS):
                landed[target] |= posted[target] | started[target]


class Rank:
    def __init__(self, xpu, plan):
        self.xpu = xpu
        self.plan = plan
        self.steps = {step.row: step for steps in plan for step in steps}
        self.rows = np.zeros((ROWS, WIDTH), np.int32)
        self.flag_array = np.zeros(ROWS, np.int64)
        self.counter = np.zeros(1, np.int64)
        self.barrier_times = None

    def require(self, rows, flags, certain, when):
        for row in certain:
            is_there = flags[row] == 1 if self.steps[row].kind == "store" else (rows[row] == row + 1).all()
            assert is_there, f"{self.steps[row].kind} {row} had not landed {when}"

    async def run(self):
        xpu = self.xpu
        self.data = await xpu.group_window(self.rows)
        self.flags = await xpu.group_window(self.flag_array)
        self.tickets = await xpu.window(self.counter)
        mine = [step for step in self.steps.values() if step.peer == xpu.rank or step.kind == "push_all"]
        writes = [step for step in mine if step.kind in (*_COMPLETE_ON_RETURN, *_IN_FLIGHT, *_POSTED)]
        messages = [step for step in mine if step.kind == "send"]
        receivers = [self.receive(tag, messages) for tag in range(TAGS)]
        await asyncio.gather(self.act(), self.keep_time(), *map(self.watch, writes), *receivers)
        await self.data.flush()
        await xpu.barrier()
        assert self.flag_array.sum() == len(writes), "a signal did not act exactly once"
        additions = [step for step in mine if step.kind == "fetch_add"]
        assert self.counter[0] == len(additions), "an atomic did not act exactly once"
        return self.barrier_times

    async def watch(self, step):
        await self.flags.wait_until(step.row, "!=", 0)
        certain = [*step.certain[self.xpu.rank], step.row]
        self.require(self.rows, self.flag_array, certain, f"when the flag of {step.kind} {step.row} was seen")

    async def receive(self, tag, messages):
        due = [step for step in messages if step.row % TAGS == tag]
        while due:
            sender, (row,) = await self.xpu.recv_any(tag)
            oldest = next(step for step in due if step.row // STEPS == sender)
            assert row == oldest.row, "a message passed an earlier one"
            due.remove(oldest)
            self.require(self.rows, self.flag_array, oldest.certain[self.xpu.rank], "before a message")

    async def keep_time(self):
        """A rank's own sleeps keep their order, and a call that need not wait lets no other task run."""
        order = []

        async def sleeper(name, *naps):
            for nap in naps:
                await self.xpu.compute(nap)
                order.append(name)
                await self.tickets.wait_until(0, ">=", 0)
                order.append(name)

        await asyncio.gather(sleeper("a", "1us", "1us", "2us"), sleeper("b", "3us", "2us"))
        assert "".join(order) == "aaaabbaabb", "the tasks of one rank changed their order"

    async def act(self):
        for step in self.plan[self.xpu.rank]:
            await (self.read(step) if step.kind in _READS else self.write(step))

    async def write(self, step):
        kind, peer, row, _ = step
        index = row * WIDTH
        x = np.full(WIDTH, row + 1, np.int32)
        signal = (self.flags, row, 1)
        if kind == "put":
            await self.data.put(peer, index, x, signal=signal)
        elif kind == "push_all":
            await self.data.push_all(index, x, signal=signal)
        elif kind == "push":
            self.data.push_stream(peer, [(index, x)], signal=signal)
        elif kind == "batch":
            self.data.push(peer, [(index + 2, x[2:]), (index, x[:2])], signal=signal)
        elif kind == "implicit":
            self.data.push(peer, [(index, x)], signal=signal, ack="implicit")
        elif kind == "store":
            await self.flags.store(peer, row, 1)
        elif kind == "send":
            self.xpu.start_send(peer, np.array([row]), tag=row % TAGS)
        elif kind == "flush":
            await self.tickets.flush()
        else:
            came = self.xpu.now
            await self.xpu.barrier()
            self.barrier_times = [came, self.xpu.now]
        x[:] = -1

    async def read(self, step):
        kind, peer, row, certain = step
        when = f"before {kind} {row}"
        if kind == "get":
            rows, flags = await asyncio.gather(
                self.data.get(peer, 0, ROWS * WIDTH), self.flags.get(peer, 0, ROWS)
            )
            self.require(rows.reshape(ROWS, WIDTH), flags, certain[peer], when)
        elif kind == "pull_reduced":
            seen = await self.flags.pull_reduced(0, ROWS)
            least = np.bincount([each for rows in certain.values() for each in rows], minlength=ROWS)
            assert (seen >= least).all(), f"a write had not landed {when}"
        elif kind == "fetch_add":
            await self.tickets.fetch_add(peer, 0, 1)
        else:
            latest = certain[peer][-1] if certain[peer] else row
            read = (
                self.flags.load(peer, latest)
                if kind == "load"
                else self.flags.compare_swap(peer, latest, 7, 8)
            )
            assert await read == 1 or not certain[peer], f"write {latest} had not landed {when}"


def program_for(seed):
    plan = plan_for(seed)

    async def main(xpu):
        return await Rank(xpu, plan).run()

    return main
