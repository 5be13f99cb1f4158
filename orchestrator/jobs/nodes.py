"""Where a script's `nnodes` and `nproc_per_node` put its ranks. If the fabric has servers, a node is one.

With one network nothing but their place sets a server's xPUs apart. So there, nodes that the servers cannot
hold are equal runs of xPUs, as they are on a fabric without servers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.model.job_options import JobOptions
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.job_kinds.reader import OptionReader
from fabriclab.nodes.script.launcher import Nodes, parse_nodes
from fabriclab.orchestrator.jobs.spare_servers import count_spare_servers
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS

# These values of `nproc_per_node` ask PyTorch for a rank on each device.
_ON_EVERY_XPU = ("auto", "cpu", "gpu", "xpu")


def _parse_ranks_each(given: object) -> int | None:
    """None stands for a rank on each xPU."""
    return None if given is None or given in _ON_EVERY_XPU else whole_number(given, 1, MAX_XPUS)


def place_nodes(options: JobOptions, wiring: Wiring, spell: Spelling) -> tuple[JobOptions, list[int]]:
    """The options with as many `ranks` as the nodes have, and their xPUs if the nodes are servers.

    Of MIN:MAX nodes, the job starts with as many as there is room for beside the spares.
    """
    with option(spell("nproc_per_node")):
        each = _parse_ranks_each(options.get("nproc_per_node"))
    ranks = options.get("ranks")
    if each and ranks is not None:
        raise ConfigError(f"{spell('nproc_per_node')} and {spell('ranks')} set the same thing; leave one out")
    if options.get("nnodes") is None:
        if not each:
            return options, []
        with option(spell("nproc_per_node")):
            # With servers this counts all ranks, and not those of one node.
            return {**options, "ranks": whole_number(each, 1, wiring.xpus), "nproc_per_node": None}, []
    with option(spell("nnodes")):
        least, most = parse_nodes(options["nnodes"])
    with option(spell("ranks")):
        ranks = None if ranks is None else whole_number(ranks, 1, wiring.xpus)
    with option(spell("spares")):
        room = wiring.xpus - whole_number(options.get("spares") or 0, 0, MAX_XPUS)
    with option(spell("spare_servers")):
        spare_servers = count_spare_servers(options.get("spare_servers"), wiring)
    if wiring.server_of:
        servers = _xpus_by_server(wiring)
        count = max(least, min(most, len(servers) - spare_servers))
        if ranks:
            with option(spell("nnodes")):
                count = _equal_nodes(ranks, least, count if wiring.has_two_networks else most)
        size = each or (ranks // count if ranks else min(map(len, servers[:count])))
        if not ranks:
            count = max(least, min(count, room // size))
        misfit = _misfit(servers, count, size)
        if not misfit:
            members = [xpu for xpus in servers[:count] for xpu in xpus[:size]]
            return {**options, "ranks": len(members)}, members
        if wiring.has_two_networks:
            raise ConfigError(f"{spell('nnodes')}: {misfit}")
    if not each:
        return options, []
    count = max(least, min(most, room // each))
    with option(spell("nproc_per_node")):
        if count * each > wiring.xpus:
            raise ConfigError(f"{count} x {each} ranks do not fit {wiring.xpus} xPUs; raise shape.xpus")
    return {**options, "ranks": count * each}, []


def _xpus_by_server(wiring: Wiring) -> list[list[int]]:
    servers: dict[int, list[int]] = {}
    for xpu, server in enumerate(wiring.server_of or ()):
        servers.setdefault(server, []).append(xpu)
    return list(servers.values())


def _misfit(servers: list[list[int]], count: int, size: int) -> str | None:
    if count > len(servers):
        return f"a node is a server, and the fabric has {len(servers)}; raise shape.xpus"
    smallest = min(map(len, servers[:count]))
    if size > smallest:
        return f"{size} ranks do not fit a server of {smallest} xPUs; use more nodes"
    return None


def _equal_nodes(ranks: int, least: int, most: int) -> int:
    """The most nodes in this range among which the ranks can be shared equally."""
    for count in range(min(most, ranks), least - 1, -1):
        if ranks % count == 0:
            return count
    wanted = least if least == most else f"{least} to {most}"
    raise ConfigError(f"{ranks} ranks do not make {wanted} equal nodes; change one of the two")


def read_nodes(given: OptionReader, wiring: Wiring, members: Sequence[int]) -> Nodes:
    """The nodes of a job that has its xPUs. A job file names those itself, so they may not agree."""
    server_of = wiring.server_of
    each = given.option("nproc_per_node", _parse_ranks_each, None)
    on_servers = list(Counter(server_of[member] for member in members).values()) if server_of else []
    if server_of and not given.has_option("nnodes"):
        if each and {each} not in ({len(members)}, set(on_servers)):
            raise given.error("nproc_per_node", f"{_on_each(on_servers)}; leave it out")
        return Nodes(count=0, least=0, are_servers=True)
    least, most = given.option("nnodes", parse_nodes, max(1, len(members) // each) if each else 1)
    are_servers = len(set(on_servers)) == 1 and least <= len(on_servers) <= most
    if each and are_servers:
        are_servers = on_servers[0] == each
    if wiring.has_two_networks and not are_servers:
        raise given.error("nnodes", f"{_on_each(on_servers)}; leave it out")
    if are_servers:
        count = len(on_servers)
    elif each:
        count = len(members) // each
        if len(members) % each or not least <= count <= most:
            problem = f"the job's {len(members)} ranks do not make its nodes of {each}; leave it out"
            raise given.error("nproc_per_node", problem)
    else:
        count = given.option("nnodes", lambda _: _equal_nodes(len(members), least, most), None)
    return Nodes(count=count, least=least, ranks_each=len(members) // count, are_servers=are_servers)


def _on_each(on_servers: list[int]) -> str:
    return f"a node is a server, and the job's servers have {' + '.join(map(str, on_servers))} ranks"
