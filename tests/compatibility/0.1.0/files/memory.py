"""Atomics, signalled puts, posted stores and messages, each checked against what it must give."""

import numpy as np

from fabriclab import WrongResult, Xpu

ROUNDS, LENGTH = 4, 1500


def require(holds: object, what: str) -> None:
    if not holds:
        raise WrongResult(what)


async def main(xpu: Xpu) -> None:
    counter, data, flags = np.zeros(1, np.int64), np.zeros((ROUNDS, LENGTH), np.int64), np.zeros(2, np.int64)
    tickets, inbox, signals = [await xpu.window(array) for array in (counter, data, flags)]
    after, before, drawn = (xpu.rank + 1) % xpu.size, (xpu.rank - 1) % xpu.size, []
    for turn in range(ROUNDS):
        drawn.append(await tickets.fetch_add(0, 0, 1))
        for value in (-1, turn):
            await signals.store(after, 1, value)
        for part in range(2):
            xpu.start_send(after, [turn, part])
        await inbox.put(after, turn * LENGTH, np.arange(LENGTH) + xpu.rank + turn, signal=(signals, 0, 1))
        await signals.wait_until(0, ">", turn)
        require(
            (data[turn] == np.arange(LENGTH) + before + turn).all(), "a put was signalled before it was whole"
        )
        for part in range(2):
            require((await xpu.recv(before)).tolist() == [turn, part], "messages came out of order")
        xpu.step()
    await signals.flush()
    everyones = np.sort(await xpu.allgather(drawn), axis=None)
    require((everyones == np.arange(ROUNDS * xpu.size)).all(), f"the tickets drawn were {everyones}")
    require(flags.tolist() == [ROUNDS, ROUNDS - 1], f"the signal and the last store are {flags}")
