"""Where a script's `nnodes` puts its ranks. With two networks, a torchrun node is a server."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.model.wiring import Wiring


def xpus_of_nodes(wiring: Wiring, nnodes: object, ranks: int | None) -> list[int]:
    """The first xPUs of each of the first servers, by rank. With no `ranks`, as many as all of them have."""
    servers: dict[int, list[int]] = {}
    for xpu, server in enumerate(wiring.server_of or ()):
        servers.setdefault(server, []).append(xpu)
    count = whole_number(nnodes, 1, 10**6)
    if count > len(servers):
        raise ConfigError(f"a node is a server, and the fabric has {len(servers)}; raise shape.xpus")
    used = list(servers.values())[:count]
    smallest = min(map(len, used))
    if ranks is None:
        ranks = count * smallest
    if ranks % count:
        raise ConfigError(f"{ranks} ranks do not make {count} equal nodes; change one of the two")
    per_node = ranks // count
    if per_node > smallest:
        raise ConfigError(f"{per_node} ranks do not fit a server of {smallest} xPUs; use more nodes")
    return [xpu for xpus in used for xpu in xpus[:per_node]]


def require_equal_nodes(wiring: Wiring, nnodes: int, members: Sequence[int]) -> None:
    """A job file names its own xPUs, which must agree with its `nnodes`."""
    server_of = wiring.server_of or []
    sizes = list(Counter(server_of[member] for member in members).values())
    if len(sizes) != nnodes or len(set(sizes)) > 1:
        found = " + ".join(map(str, sizes))
        raise ConfigError(f"a node is a server, and the job's servers have {found} ranks; leave it out")
