"""Measures what others have published about these fabrics, and prints the table of docs/validation.md."""

import tempfile
from pathlib import Path

import numpy as np

import fabriclab
from fabriclab.orchestrator.topology.keys.optics import optics_named
from fabriclab.orchestrator.topology.loading.load import load_topology

MIB = 2**20
SUE_BUDGET = {
    "3 m of twinax": ({"links.optics": "copper", "links.length": "3m"}, 477.6),
    "10 m of hollow-core fibre": ({"links.delay": "35ns"}, 520.0),
    "10 m of single-mode fibre": ({"links.length": "10m"}, 549.2),
    "30 m of single-mode fibre": ({"links.length": "30m"}, 747.6),
}


def flow_ends_us(name, flows, changes):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "flows.csv")
        file.write_text("src,dst,size\n" + "".join(f"{src},{dst},{size}\n" for src, dst, size in flows))
        return [flow.end_us for flow in fabriclab.run(name, flows=file, set=changes).flows]


def one_way_ns(name, changes=None, peer=1):
    """Half of a load's RTT."""

    async def main(xpu):
        window = await xpu.window(np.zeros(1))
        await xpu.compute("50us")
        start = xpu.now
        if xpu.rank == 0:
            await window.load(peer, 0)
        return xpu.now - start

    return fabriclab.run(name, main, ranks=peer + 1, set=changes or {}).ranks[0].result / 2 * 1e9


def efficiency(name, changes=None):
    """The share of an xPU's cables that is payload, from what one more MiB costs."""
    topology = load_topology(name)
    rate = sum(topology.links[channel].rate for channel in topology.wiring.channels_from(0))
    short, long = (flow_ends_us(name, [(0, 1, size)], changes or {})[0] for size in (MIB // 2, 3 * MIB // 2))
    return MIB * 8 / rate / ((long - short) / 1e6)


def against_fro(optics):
    """The nanoseconds that it adds to a link, and its share of the power and of the cost."""
    theirs, ours = (one_way_ns("upn512", {"links.optics": each}) for each in ("fro", optics))
    fro = optics_named("fro")
    other = optics_named(optics)
    return (ours - theirs) / 2, other.watts / fro.watts, other.cost / fro.cost


def torus_slowdown():
    """Of an alltoall on 16 xPUs, each with 400 Gb/s."""
    job = {"collective": "alltoall", "size": "1MiB", "set": {"shape.xpus": 16}}
    return fabriclab.run("torus", **job).time_us / fabriclab.run("copper-rack", **job).time_us


def between_segments_us(planes):
    """Many flows on one rail under ECMP, where all switches hash alike. Each ToR has four uplinks."""
    shape = {"xpus": 24, "xpus_per_host": 1, "hosts_per_segment": 12, "planes": planes, "spines": 4}
    changes = {
        "shape": shape,
        "shape.uplinks.rate": "50Gbps",
        "transport.paths": "ecmp",
        "switch.hash_seed": 1,
    }
    return max(flow_ends_us("hpn", [(a, b, MIB // 32) for a in range(12) for b in range(12, 24)], changes))


def dead_tor_slowdown(tors):
    job = {"size": "2MiB", "set": {"shape.xpus": 16, "shape.tors": tors, "shape.planes": tors}}
    hurt = fabriclab.run("hpn", faults=["kill=tor0,standing=true"], **job)
    return hurt.time_us / fabriclab.run("hpn", **job).time_us


def rows():
    for cable, (changes, published) in SUE_BUDGET.items():
        yield f"`sue`, one way over {cable}", f"{published} ns", f"{one_way_ns('sue', changes):.1f} ns"
    for name, published in (("ualink", "93%"), ("rocev2", "98.0%, from its headers")):
        yield f"`{name}`, payload efficiency", published, f"{efficiency(name):.1%}"
    yield "`ualink`, a load's round trip", "Under 1 us", f"{2 * one_way_ns('ualink'):.0f} ns"
    near, far = (one_way_ns("ub-mesh", {"shape.xpus": 4}, peer) for peer in (1, 3))
    yield "`ub-mesh`, one more hop", "150 ns", f"{far - near:.0f} ns"
    for optics, cost in (("lpo", 0.7), ("npo", 0.63)):
        ours = "{:.0f} ns, {:.2f}, {:.2f}".format(*against_fro(optics))
        yield f"{optics.upper()} against FRO: latency, power, cost", f"-110 ns, about half, {cost}", ours
    yield (
        "Alltoall, a 4 x 4 torus against a switch",
        "2.13, its mean hops",
        f"{torus_slowdown():.2f} times the time",
    )
    gain = between_segments_us(1) / between_segments_us(2) - 1
    yield "`hpn`, two planes against one, between segments", "Up to 72% faster", f"{gain:.0%} faster"
    slower = f"{dead_tor_slowdown(2) - 1:.0%} slower; `PeerUnreachable` with one"
    yield "`hpn`, an allreduce with one of two ToRs dead", "It goes on; it halts with one", slower


if __name__ == "__main__":
    print("| What | Published, or closed form | Ours |\n| --- | --- | --- |")
    for row in rows():
        print("|", " | ".join(row), "|")
