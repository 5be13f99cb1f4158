"""Every rank streams accesses to several peers at once, so that a lost, repeated or late one shows."""

import asyncio

import numpy as np

from fabriclab import WrongResult, Xpu

ROUNDS, LENGTH = 3, 600


def require(holds: object, what: str) -> None:
    if not holds:
        raise WrongResult(what)


async def main(xpu: Xpu) -> None:
    # Each rank has its own element or row at every peer.
    counts = np.zeros(xpu.size, np.int64)
    latest = np.zeros(xpu.size, np.int64)
    rows = np.zeros((xpu.size, LENGTH), np.int64)
    counters, cells, blocks = [await xpu.window(array) for array in (counts, latest, rows)]
    # The next rank is mostly in the same server, and the one half way round in another.
    strides = sorted({1, max(1, xpu.size // 2)})

    async def work_on(peer: int, turn: int) -> None:
        xpu.start_send(peer, np.full(LENGTH, turn))
        xpu.start_send(peer, [-turn])
        blocks.push(peer, [(xpu.rank * LENGTH, np.full(LENGTH, -turn))], ack="implicit")
        await blocks.store(peer, xpu.rank * LENGTH, turn)
        for value in (-turn, turn):
            await cells.store(peer, xpu.rank, value)
        require(await cells.load(peer, xpu.rank) == turn, "a load passed a store, or stores changed places")
        require(await counters.fetch_add(peer, xpu.rank, 1) == turn - 1, "an addition was lost or repeated")
        start = await blocks.get(peer, xpu.rank * LENGTH, 2)
        require(start.tolist() == [turn, -turn], "a store passed a push")

    async def hear_from(peer: int, turn: int) -> None:
        messages = [int((await xpu.recv(peer))[0]) for _ in range(2)]
        require(messages == [turn, -turn], "messages were repeated or came out of order")

    for turn in range(1, ROUNDS + 1):
        await asyncio.gather(
            *(work_on((xpu.rank + stride) % xpu.size, turn) for stride in strides),
            *(hear_from((xpu.rank - stride) % xpu.size, turn) for stride in strides),
        )
        xpu.step()
    await blocks.flush()
    await xpu.barrier()
    for stride in strides:
        peer = (xpu.rank - stride) % xpu.size
        require(counts[peer] == latest[peer] == rows[peer, 0] == ROUNDS, f"rank {peer} left the wrong values")
