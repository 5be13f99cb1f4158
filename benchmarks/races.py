"""What `--races` costs: CPU time beside the same run without it, and memory as the steps grow tenfold.

python benchmarks/races.py
"""

import asyncio
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import fabriclab

REPEATS = 3


async def windows(xpu, size):
    data = np.zeros(size, np.int64)
    return data, await xpu.window(data), await xpu.window(np.zeros(2, np.int64))


async def ring_with_credits(xpu):
    """It never synchronises globally."""
    data, win, flags = await windows(xpu, 128)
    for step in range(xpu.params["steps"]):
        slot = step % 2 * 64
        await flags.wait_until(1, ">=", step - 1)
        await win.put((xpu.rank + 1) % xpu.size, slot, np.full(64, step), signal=(flags, 0, 1))
        await flags.wait_until(0, ">", step)
        assert (data[slot : slot + 64] == step).all()
        await flags.store((xpu.rank - 1) % xpu.size, 1, step + 1)


async def exchange_on_counters(xpu):
    data, win, flags = await windows(xpu, 2 * xpu.size * 16)
    for step in range(xpu.params["steps"]):
        lap, half = divmod(step, 2)
        for peer in range(xpu.size):
            batch = [((half * xpu.size + xpu.rank) * 16, np.full(16, step))]
            win.push(peer, batch, signal=(flags, half, 1), ack="implicit")
        await flags.wait_until(half, ">=", (lap + 1) * xpu.size)
        assert (data.reshape(2, -1)[half] == step).all()


async def ticket_lock(xpu):
    _, win, lock = await windows(xpu, 1)
    for _ in range(xpu.params["steps"]):
        ticket = await lock.fetch_add(0, 0, 1)
        while await lock.load(0, 1) != ticket:
            pass
        await win.store(0, 0, await win.load(0, 0) + 1)
        await lock.fetch_add(0, 1, 1)


async def stores(xpu):
    """The cheapest access that there is, so the checker's share is the largest."""
    _, win, _ = await windows(xpu, 64)
    for step in range(xpu.params["steps"]):
        for index in range(64):
            await win.store((xpu.rank + 1) % xpu.size, index, step)
        await win.flush()


async def counter_with_an_idle_rank(xpu):
    """The last rank learns nothing, so no access is ever known to all."""
    _, _, flags = await windows(xpu, 1)
    senders = xpu.size - 2
    for step in range(xpu.params["steps"] if xpu.rank <= senders else 0):
        await (flags.fetch_add(0, 0, 1) if xpu.rank else flags.wait_until(0, ">=", senders * step))
    await xpu.barrier()


async def collectives(xpu):
    data, _, _ = await windows(xpu, 256)
    for _ in range(xpu.params["steps"]):
        data[:] = await xpu.allreduce(data)


async def loop_over_elements(xpu):
    """This one mostly computes, in the slowest way."""
    data, _, _ = await windows(xpu, 1000)
    for _ in range(xpu.params["steps"]):
        for index in range(1000):
            data[index] += 1
        await asyncio.sleep(1e-6)


# Each program, with its ranks and steps.
CASES = [
    (ring_with_credits, 8, 200),
    (exchange_on_counters, 8, 50),
    (exchange_on_counters, 32, 8),
    (ticket_lock, 8, 15),
    (stores, 8, 20),
    (counter_with_an_idle_rank, 8, 300),
    (collectives, 8, 200),
    (loop_over_elements, 2, 20),
]


def run(main, ranks, steps, races):
    fabriclab.run("plain", main, set={"shape.xpus": ranks}, params={"steps": steps}, races=races, workers=0)


def cpu_seconds(*arguments):
    started = time.process_time()
    run(*arguments)
    return time.process_time() - started


def peak_megabytes(*arguments):
    run(*arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def extra_megabytes(main, ranks, steps):
    """The peak of a fresh process with the checker, less that of one without it."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        plain, checked = (pool.submit(peak_megabytes, main, ranks, steps, races) for races in (False, True))
        return checked.result() - plain.result()


def report_time():
    for main, ranks, steps in CASES:
        pairs = [[cpu_seconds(main, ranks, steps, races) for races in (False, True)] for _ in range(REPEATS)]
        plain, checked = map(min, zip(*pairs, strict=True))
        print(
            f"{main.__name__:<26} {ranks:>2} ranks {plain:5.2f} s, {checked / plain:.1f} times with --races"
        )


def report_memory():
    for main, ranks, steps in CASES:
        if ranks == 8:
            short, long = (extra_megabytes(main, ranks, each) for each in (steps, 10 * steps))
            print(f"{main.__name__:<26} {short:.1f} MB more, and {long:.1f} MB at ten times the steps")


if __name__ == "__main__":
    # A child's peak starts at its parent's, so this comes before the parent has run anything.
    report_memory()
    report_time()
