"""The star beside its peers: 8 hosts on one switch, and each sends 32 MiB to the next in 4 KiB frames.

The runs are interleaved, and each ratio is the median over the rounds, because a shared machine's speed
drifts. ns-3 needs Debian's g++ and libns3-dev, and ns.py the `bench` extra. An absent peer is left out.
"""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

import fabriclab

ROUNDS = 3
HOSTS = 8
SIZE = 32 * 2**20
HOPS = 2 * HOSTS * SIZE // 4096
PEERS = Path(__file__).parent / "peers"
LIBRARIES = [f"-lns3-{name}" for name in ("applications", "internet", "point-to-point", "network", "core")]


def data_of(rank):
    return np.arange(rank, rank + SIZE // 8, dtype=np.int64)


async def send_to_the_next(xpu):
    sent = data_of(xpu.rank)
    expected = data_of((xpu.rank - 1) % HOSTS)
    memory = np.full(SIZE // 8, -1)
    if xpu.params["immutable"]:
        sent = np.frombuffer(sent.tobytes(), sent.dtype)
    window = await xpu.window(memory)
    start = time.process_time()
    await window.put((xpu.rank + 1) % HOSTS, 0, sent)
    await xpu.barrier()
    assert np.array_equal(memory, expected)
    return start, time.process_time()


def ours(burst=1, immutable=True):
    """A put copies its array first, unless that is backed by `bytes`."""
    changes = {"links.rate": "100Gbps", "links.delay": "1us", "transport.burst": burst}
    result = fabriclab.run("plain", send_to_the_next, set=changes, params={"immutable": immutable}, workers=0)
    starts, ends = zip(*(rank.result for rank in result.ranks), strict=True)
    return max(ends) - min(starts)


def bytes_alone():
    """A CRC at each end, a copy into the receiver's memory, and the comparison."""
    pairs = [(data_of(rank), np.full(SIZE // 8, -1)) for rank in range(HOSTS)]
    start = time.process_time()
    for sent, memory in pairs:
        for part, place in zip(sent.reshape(128, -1), memory.reshape(128, -1), strict=True):
            assert crc32(part) == crc32(part)
            place[:] = part
        assert np.array_equal(memory, sent)
    return time.process_time() - start


def peer(*command):
    hops, seconds = subprocess.run(command, capture_output=True, check=True).stdout.split()
    assert int(hops) == HOPS, f"{command} delivered {hops} frame-hops"
    return float(seconds)


def contenders(folder):
    found = {
        "fabriclab": ours,
        "fabriclab, with a copy of the array": partial(ours, immutable=False),
        "fabriclab in bursts": partial(ours, "auto"),
        "fabriclab in bursts, with that copy": partial(ours, "auto", immutable=False),
        "The bytes alone": bytes_alone,
    }
    if Path("/usr/include/ns3").is_dir():
        program = Path(folder, "star")
        subprocess.run(["g++", "-O2", "-std=c++17", PEERS / "star.cc", "-o", program, *LIBRARIES], check=True)
        found = {f"ns-3, {name.upper()}": partial(peer, program, name) for name in ("udp", "tcp")} | found
    if importlib.util.find_spec("ns"):
        found["ns.py, TCP"] = partial(peer, sys.executable, PEERS / "star_nspy.py")
    return found


def main():
    with tempfile.TemporaryDirectory() as folder:
        runs = contenders(folder)
        rounds = [[run() for run in runs.values()] for _ in range(ROUNDS)]
    print(f"| The star | Frame-hops per CPU second | Against {next(iter(runs))} |\n| --- | --- | --- |")
    for column, name in enumerate(runs):
        rate = statistics.median(HOPS / each[column] for each in rounds)
        print(
            f"| {name} | {rate:,.0f} | {statistics.median(each[0] / each[column] for each in rounds):.2f} |"
        )


if __name__ == "__main__":
    main()
