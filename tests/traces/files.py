"""Writes small traces. Chakra's are encoded by hand, so that they do not depend on the reader's schema."""

import gzip
import struct
import warnings

from tests.support import run

METADATA, LOAD, COMPUTE, SEND, RECV, COLLECTIVE = 1, 2, 4, 5, 6, 7
ALLREDUCE, ALLGATHER, BROADCAST, ALLTOALL, REDUCE_SCATTER, BARRIER = 0, 2, 5, 6, 7, 9
FIDELITIES = ("full", "timing", "flow")


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, value):
    if isinstance(value, float):
        return varint(number * 8 + 1) + struct.pack("<d", value)
    if isinstance(value, int):
        return varint(number * 8) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number * 8 + 2) + varint(len(data)) + data


def attribute(name, value):
    if isinstance(value, list):
        return field(1, name) + field(28, field(1, bytes(value)))
    return field(1, name) + field({bool: 27, int: 9, str: 29, float: 3}[type(value)], value)


def node(id, type, after=(), *, us=0, name="op", control=(), inputs="", **attributes):
    """As protobuf does, it leaves an id of 0 off the wire."""
    parts = [field(1, id) if id else b"", field(2, name), field(3, type), field(7, us)]
    parts += [field(4, b"".join(map(varint, control))), field(5, b"".join(map(varint, after)))]
    parts += [field(8, field(1, inputs)), *(field(10, attribute(*each)) for each in attributes.items())]
    return b"".join(parts)


def call(id, comm_type, size, after=(), **attributes):
    return node(id, COLLECTIVE, after, comm_type=comm_type, comm_size=size, **attributes)


def send(id, peer, size, after=(), tag=0):
    return node(id, SEND, after, comm_dst=peer, comm_size=size, comm_tag=tag)


def recv(id, peer, size, after=(), tag=0):
    return node(id, RECV, after, comm_src=peer, comm_size=size, comm_tag=tag)


def encoded(nodes):
    return b"".join(varint(len(message)) + message for message in (field(1, "0.0.4"), *nodes))


def chakra(folder, *ranks, is_gzipped=False):
    """Gives the prefix."""
    for rank, nodes in enumerate(ranks):
        data = gzip.compress(encoded(nodes)) if is_gzipped else encoded(nodes)
        (folder / f"job.{rank}.et{'.gz' if is_gzipped else ''}").write_bytes(data)
    return folder / "job"


def layer(forward="0 NONE 0", inputs="0 NONE 0", weights="0 NONE 0", update=0, name="layer"):
    return f"{name} -1 {forward} {inputs} {weights} {update}"


def text(folder, header, *layers):
    path = folder / "workload.txt"
    path.write_text("\n".join([header, str(len(layers)), *layers]))
    return path


def replayed(trace, xpus=4, fidelity="flow", **options):
    """The warnings are left to the result."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return run(xpus=xpus, trace=trace, fidelity=fidelity, workers=0, **options)


def counts(result):
    return {row.collective: (row.calls, row.bytes) for row in result.jobs[0].trace.collectives}


def alone(collective, size, xpus=4, fidelity="flow", **options):
    """The time of the built-in job that makes one such call."""
    return run(xpus=xpus, collective=collective, size=size, fidelity=fidelity, workers=0, **options).time_us
