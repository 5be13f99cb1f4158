"""The job of someone who has named none: Llama 3 8B, with a replica on each server that is not spare."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, option, whole_number
from fabriclab.model.addresses import NetworkId
from fabriclab.model.job_options import JobOptions, as_job_options
from fabriclab.model.nccl import Library
from fabriclab.model.settings import PathChoice
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.jobs.spare_servers import count_spare_servers
from fabriclab.orchestrator.topology.loading.load import Topology

_MODEL = "llama3-8b"
# A tensor group must share out the model's eight heads of keys and values.
_LARGEST_TENSOR_GROUP = 8
# Any of these asks for another job. The other options change the default one.
_OTHER_JOBS = ("workload", "collective", "size", "op", "root", "program", "flows", "trace", "job")
# Left to itself, NCCL adds up this job's gradients in rings on up to about 120 servers, where its estimate is
# far too hopeful. The step is then up to 60% longer than on a few servers more, which would swamp the effect
# of holding spares. With trees it hardly changes with the size.
DEFAULT_ALGORITHM = ("nccl.algorithm", "tree")
# Under ECMP the automatic choice takes halving-doubling for this job on about a thousand xPUs, since its
# estimate knows nothing of collisions. The calls then take two to four times as long as in a ring, and each
# state takes ten seconds to time. On fabrics of up to this many xPUs the job keeps the automatic choice.
_MOST_XPUS_WITHOUT_RINGS = 256


def wants_rings(topology: Topology) -> bool:
    """Whether it is a large fabric under ECMP, with no servers, library or engines to do better."""
    wiring = topology.wiring
    if wiring.xpus <= _MOST_XPUS_WITHOUT_RINGS or wiring.server_of or wiring.has_scale_up:
        return False
    if nccl_algorithm_of(topology) or any(each.reduce_slots for each in topology.switches.values()):
        return False
    return topology.keys_of(NetworkId.SCALE_OUT).transport.paths is PathChoice.ECMP


def nccl_algorithm_of(topology: Topology) -> str | None:
    """None if the topology does not use the library."""
    return topology.keys.nccl.algorithm if topology.keys.library is Library.NCCL else None


def names_a_job(options: Mapping[str, Any]) -> bool:
    return any(options.get(key) is not None for key in _OTHER_JOBS)


def default_job(options: Mapping[str, Any], topology: Topology, spell: Spelling) -> JobOptions:
    """On a fabric that has no servers, each xPU is a replica, and the replicas share the optimiser."""
    wiring = topology.wiring
    server_size = len(wiring.xpus_by_server[0]) if wiring.xpus_by_server else 1
    tensor_group = math.gcd(server_size, _LARGEST_TENSOR_GROUP)
    params: dict[str, Any] = {"model": _MODEL, "tp": tensor_group}
    if tensor_group == 1:
        params["zero"] = 1
    ranks = options.get("ranks")
    if ranks is None:
        ranks = _xpus_not_spare(options, wiring, spell) // tensor_group * tensor_group
    if ranks == 0:
        raise ConfigError(
            f"{spell('spares')}: leaves too few of the {wiring.xpus:,} xPUs for the job, which needs "
            f"{tensor_group}; hold fewer, or raise shape.xpus"
        )
    params |= options.get("params") or {}
    if options.get("algo") is None and wants_rings(topology):
        options = {**options, "algo": "ring"}
    return as_job_options({**options, "workload": "llm", "ranks": ranks, "params": params})


def _xpus_not_spare(options: Mapping[str, Any], wiring: Wiring, spell: Spelling) -> int:
    with option(spell("spare_servers")):
        servers = count_spare_servers(options.get("spare_servers"), wiring)
    usable = wiring.xpus_by_server[-servers][0] if servers else wiring.xpus
    with option(spell("spares")):
        singles = whole_number(options.get("spares", 0 if servers else wiring.spares), 0, wiring.xpus)
    return max(0, usable - singles)
