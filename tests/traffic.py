"""Traffic for the tests of queues and links. Every byte is checked where it lands."""

import asyncio
import tempfile
from pathlib import Path

import numpy as np

import fabriclab

MIB = 2**20
FRAME = 4160
# One switch with figures that are easy to reckon with, and every mechanism off.
PLAIN = {
    "shape": {"kind": "single-tier", "xpus": 16},
    "host": {"latency": "1ns", "rate": "100Tbps"},
    "links": {
        "rate": "100Gbps",
        "delay": "1us",
        "fec": "none",
        "ber": 0,
        "retry": False,
        "flow_control": "none",
    },
    "switch": {"latency": 0, "buffer": "1MiB"},
    "transport": {"mtu": 4096, "header": 64},
}
FRAME_US = FRAME * 8 / 100e3
_PUT = 65_536


def send(flows, settings=(), topology=PLAIN, **options):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "flows.csv")
        file.write_text("src,dst,size\n" + "".join(f"{src},{dst},{size}\n" for src, dst, size in flows))
        return fabriclab.run(topology, flows=file, set=dict(settings), **options)


def incast(senders, size):
    return [(sender, 0, size) for sender in range(1, senders + 1)]


def custom(xpus, cables, **sections):
    """A cable is written as its ends, and then perhaps its rate in Gb/s."""
    parts = [cable.split("-") for cable in cables]
    entries = [{"endpoints": each[:2], **({"rate": f"{each[2]}Gbps"} if each[2:] else {})} for each in parts]
    switches = sorted({end for each in parts for end in each[:2] if not end.startswith("nic")})
    return {
        **PLAIN,
        "shape": {"kind": "custom", "xpus": xpus, "switches": switches, "cables": entries},
        **sections,
    }


async def _keep_putting(xpu):
    memory = np.zeros((xpu.size, _PUT), np.uint8)
    window, landed = await xpu.window(memory), []

    async def pump():
        await asyncio.sleep(xpu.rank * xpu.params["seconds"] / 50)
        while xpu.rank and xpu.now < xpu.params["seconds"]:
            await window.put(0, xpu.rank * _PUT, np.full(_PUT, xpu.rank, np.uint8))
            landed.append(xpu.now)

    await asyncio.gather(*(pump() for _ in range(12)))
    await xpu.barrier()
    assert xpu.rank or (memory == np.arange(xpu.size)[:, None]).all()
    return landed


def shares_once_settled(senders, frames, settings):
    """Senders start one by one towards rank 0. Gives each one's share of its link in the second half."""
    seconds = frames * FRAME_US / 1e6
    settings = {"shape.xpus": senders + 1, **settings}
    result = fabriclab.run(PLAIN, _keep_putting, set=settings, params={"seconds": seconds})
    puts = [sum(seconds / 2 < time <= seconds for time in rank.result) for rank in result.ranks[1:]]
    return np.array(puts) * (_PUT / 4096) / (frames / 2), result


def mean_queue(result):
    return result.counters.queue_bytes_met / result.counters.frame_hops
