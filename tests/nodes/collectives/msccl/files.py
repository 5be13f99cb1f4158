"""Writes MSCCL files for the tests."""

import itertools
from collections import defaultdict

from tests.support import ROOT

RING = ROOT / "examples" / "ring_allreduce.xml"
DOUBLING = ROOT / "examples" / "doubling_allgather.xml"


class File:
    """A place is written as "i3" or "s0". `add` gives what a later step passes in `after`."""

    def __init__(self, coll, ranks, chunks, **heading):
        self.heading = {"coll": coll, "ngpus": ranks, "nchunksperloop": chunks, "proto": "Simple"} | heading
        self.declared = {"i_chunks": chunks, "o_chunks": chunks, "s_chunks": 64}
        self.blocks = [defaultdict(list) for _ in range(ranks)]

    def add(self, rank, kind, src="i-1", dst="o-1", *, to=-1, of=-1, chan=0, cnt=1, after=()):
        blocks = self.blocks[rank]
        steps = blocks[to, of, chan]
        *others, last = after or [(-1, -1)]
        for depid, deps in others:
            steps.append({"type": "nop", "cnt": 0, "depid": depid, "deps": deps})
        places = {"srcbuf": src[0], "srcoff": src[1:], "dstbuf": dst[0], "dstoff": dst[1:]}
        steps.append({"type": kind, **places, "cnt": cnt, "depid": last[0], "deps": last[1]})
        return list(blocks).index((to, of, chan)), len(steps) - 1

    def text(self):
        lines = [f"<algo {_attributes(self.heading)}>"]
        for rank, blocks in enumerate(self.blocks):
            awaited = {(step["depid"], step["deps"]) for steps in blocks.values() for step in steps}
            lines.append(f'<gpu id="{rank}" {_attributes(self.declared)}>')
            for block, ((to, of, chan), steps) in enumerate(blocks.items()):
                lines.append(f'<tb id="{block}" send="{to}" recv="{of}" chan="{chan}">')
                for number, step in enumerate(steps):
                    hasdep = int((block, number) in awaited)
                    lines.append(f'<step s="{number}" {_attributes(step)} hasdep="{hasdep}"/>')
                lines.append("</tb>")
            lines.append("</gpu>")
        return "\n".join([*lines, "</algo>"])

    def save(self, folder):
        path = folder / f"{self.heading['coll']}.xml"
        path.write_text(self.text())
        return path


def _attributes(keys):
    return " ".join(f'{key}="{value}"' for key, value in keys.items())


def fused_ring(ranks, instances=1, **heading):
    """An allreduce for calls of both kinds, with one thread block for each instance."""
    file = File("allreduce", ranks, ranks * instances, inplace=1, outofplace=1, **heading)
    kinds = ["s", *["rrs"] * (ranks - 2), "rrcs", *["rcs"] * (ranks - 2), "r"]
    for rank, chan in itertools.product(range(ranks), range(instances)):
        peers = {"to": (rank + 1) % ranks, "of": (rank - 1) % ranks, "chan": chan}
        for turn, kind in enumerate(kinds):
            chunk = chan * ranks + (rank - turn) % ranks
            file.add(rank, kind, f"i{chunk}", f"o{chunk}", **peers)
    return file


def through_scratch(coll, ranks, each=2, *, inplace=1, root=None):
    """Every part goes straight to the rank that reduces it. With a `root`, there is only one."""
    file = File(coll, ranks, each if root is not None else ranks * each, inplace=inplace)
    owners = range(ranks) if root is None else [root]
    for owner in owners:
        own = f"i{owner * each if root is None else 0}"
        result = own if coll == "allreduce" else "o0"
        others = [rank for rank in range(ranks) if rank != owner]
        arrivals = []
        for rank in others:
            file.add(rank, "s", own, to=owner, cnt=each)
            arrivals.append(file.add(owner, "r", dst=f"s{rank * each}", of=rank, cnt=each))
        file.add(owner, "cpy", own, result, cnt=each)
        for rank in others:
            last = file.add(owner, "re", f"s{rank * each}", result, cnt=each, after=arrivals)
            arrivals = []
        # What overwrites a part comes after the send of that part only by way of the owner.
        for rank in others if coll == "allreduce" else ():
            file.add(owner, "s", own, to=rank, chan=1, cnt=each, after=[last])
            file.add(rank, "r", dst=own, of=owner, chan=1, cnt=each)
    return file


def direct(coll, ranks, each=2, *, root=0, **heading):
    """For the collectives that only move data."""
    file = File(coll, ranks, each if coll == "broadcast" else ranks * each, **heading)
    senders = [root] if coll in ("broadcast", "scatter") else range(ranks)
    receivers = [root] if coll == "gather" else range(ranks)
    for sender, receiver in itertools.product(senders, receivers):
        src = f"i{receiver * each if coll in ('alltoall', 'scatter') else 0}"
        dst = f"o{0 if coll in ('broadcast', 'scatter') else sender * each}"
        if sender == receiver:
            file.add(sender, "cpy", src, dst, cnt=each)
        else:
            file.add(sender, "s", src, to=receiver, cnt=each)
            file.add(receiver, "r", dst=dst, of=sender, cnt=each)
    return file


def edited(folder, path, line, old, new):
    """A copy with one change on one line, which counts from 1."""
    lines = path.read_text().split("\n")
    assert old in lines[line - 1]
    lines[line - 1] = lines[line - 1].replace(old, new)
    copy = folder / path.name
    copy.write_text("\n".join(lines))
    return copy
