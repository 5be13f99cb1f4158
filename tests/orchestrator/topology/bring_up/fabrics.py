"""Small fabrics on the plain profile: 400 Gb/s, 4096 bytes of payload and 64 of header."""

from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.topology.loading.load import load_topology
from tests.support import run, write

LEAVES = {"shape.kind": "leaf-spine", "shape.xpus_per_leaf": 4, "shape.spines": 2}
SWAP = {"miswire": ["nic0-leaf0", "nic4-leaf1"]}
MTU, HEADER, FRAMES = 4096, 64, 32


def load(settings=(), *faults):
    changes = [(key, Document.of(value, "set")) for key, value in dict(settings).items()]
    return load_topology("plain", changes, [Document.of(fault, "fault") for fault in faults])


def found(topology, kind):
    return [finding.what for finding in topology.survey.findings if finding.kind == kind]


def muted(links):
    """Loses every frame of bring-up, and none of the job's."""
    return {"blackhole": links, "standing": True, "until": "1ps"}


def put(folder, settings, *faults, src=0, dst=1, frames=FRAMES):
    flows = write(folder, "flows.csv", f"src,dst,size\n{src},{dst},{frames * MTU}\n")
    return run(flows=flows, set=settings, faults=list(faults))


def per_frame(folder, settings, *faults, **ends):
    """The hops and nanoseconds that each further 4096 bytes of a put take."""
    short, long = (put(folder, settings, *faults, frames=n * FRAMES, **ends) for n in (1, 2))
    hops = long.counters.frame_hops - short.counters.frame_hops
    return hops / FRAMES, round((long.time_us - short.time_us) * 1000 / FRAMES, 3)


def wire_ns(size, gbps):
    return round(size * 8 / gbps, 3)
