"""An allreduce and a barrier that pass tensors round a ring of mailboxes. `--param bug` plants a bug."""

import numpy as np

import fabriclab

FILLED, EMPTIED = 0, 1


class Mailbox:
    def __init__(self, group, box, window, flags):
        self.bug = group.params.get("bug")
        self.box = box
        self.window = window
        self.flags = flags
        self.next = (group.rank + 1) % group.size
        self.previous = (group.rank - 1) % group.size
        self.letters = 0

    async def swap(self, x):
        """Sends `x` to the next rank, and returns what the previous one sent."""
        if self.bug != "overwrite":
            await self.flags.wait_until(EMPTIED, ">=", self.letters)
        self.letters += 1
        letter = x.reshape(-1).view(np.uint8).copy()
        sent = self.window.push(self.next, [(0, letter)])  # the write
        if self.bug == "source":
            letter[:] = 0
        if self.bug != "unfinished":
            await sent
        await self.flags.store(self.next, FILLED, self.letters)
        await self.flags.wait_until(FILLED, ">=", self.letters)
        if self.bug == "hasty":
            await self.flags.store(self.previous, EMPTIED, self.letters)
        got = self.box[: x.nbytes].copy()  # the read
        if self.bug != "hasty":
            await self.flags.store(self.previous, EMPTIED, self.letters)
        return got.view(x.dtype).reshape(x.shape)


async def setup(group, max_bytes):
    box = np.zeros(max(max_bytes, 8), np.uint8)
    return Mailbox(group, box, await group.window(box), await group.window(np.zeros(2, np.int64)))


async def allreduce(group, x, op, state):
    parts = {group.rank: x}
    for step in range(1, group.size):
        parts[(group.rank - step) % group.size] = await state.swap(
            parts[(group.rank - step + 1) % group.size]
        )
    return fabriclab.fold(op, [parts[rank] for rank in range(group.size)])


async def barrier(group, state):
    for _ in range(1, group.size):
        await state.swap(np.zeros(1))
