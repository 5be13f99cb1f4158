"""A custom allreduce in one step: every rank writes its tensor to every rank, and each adds them up.

fabriclab bench allreduce upn512 --algo examples/one_shot.py -b 8 -e 32K -f 8
"""

from dataclasses import dataclass

import numpy as np

import fabriclab


@dataclass
class State:
    inbox: np.ndarray
    window: fabriclab.Window
    arrivals: fabriclab.Window
    calls: int = 0


async def setup(group, max_bytes):
    # Calls take two halves in turn, since a fast rank may write the next tensor while a slow one still adds.
    inbox = np.zeros((2, group.size, max_bytes), np.uint8)
    return State(inbox, await group.window(inbox), await group.window(np.zeros(2, np.int64)))


async def allreduce(group, x, op, state):
    lap, half = divmod(state.calls, 2)
    state.calls += 1
    index = (half * group.size + group.rank) * state.inbox.shape[2]
    data = x.reshape(-1).view(np.uint8)

    for step in range(group.size):
        peer = (group.rank + step) % group.size
        state.window.push(peer, [(index, data)], signal=(state.arrivals, half, 1), ack="implicit")
    await state.arrivals.wait_until(half, ">=", (lap + 1) * group.size)

    parts = [row[: x.nbytes].view(x.dtype) for row in state.inbox[half]]
    return fabriclab.fold(op, parts).reshape(x.shape)
