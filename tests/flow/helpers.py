"""Runs flow files at two fidelities."""

import tempfile
from pathlib import Path

from fabriclab.api.running import _plan_from_python
from tests.traffic import PLAIN

MIB = 2**20
# On `PLAIN`'s 100 Gb/s, with its headers.
US_PER_MIB = MIB * 4160 / 4096 * 8 / 100e3
LEAF_SPINE = {**PLAIN, "shape": {"kind": "leaf-spine", "xpus": 8, "xpus_per_leaf": 4, "spines": 2}}


def outcome(flows, topology=PLAIN, settings=(), fidelity="flow", **options):
    """A flow is its source, target and size, and then perhaps its start."""
    rows = "".join(f"{flow[0]},{flow[1]},{flow[2]},{flow[3] if flow[3:] else '0us'}\n" for flow in flows)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "flows.csv")
        file.write_text("src,dst,size,start\n" + rows)
        options = {"flows": file, "set": dict(settings), "fidelity": fidelity, "workers": 0, **options}
        return _plan_from_python(topology, None, options).run.execute()


def send(*arguments, **options):
    return outcome(*arguments, **options).result


def ends(result):
    return [flow.end_us for flow in result.flows]


def sent_bytes(finished):
    """By channel."""
    return {port.channel: port.sent_bytes for device in finished.devices for port in device.reading.ports}
