"""The job that replays a trace, from its options."""

from __future__ import annotations

from collections.abc import Sequence

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.job_options import is_algorithm_file
from fabriclab.model.trace import OpKind, Trace
from fabriclab.nodes.collectives.kinds import COLLECTIVES
from fabriclab.nodes.job_kinds.reader import OptionReader
from fabriclab.nodes.job_kinds.trace import TraceProgram
from fabriclab.orchestrator.jobs.algorithms import Algorithms
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.traces.loading import load_trace

# A pass that takes no time does not let the clock move, so nothing could stop a long series of them.
_MOST_IDLE_PASSES = 100


def read_trace(
    given: OptionReader, spell: Spelling, topology: Topology, members: Sequence[int]
) -> TraceProgram:
    """The job takes only as many of `members` as the trace has ranks."""
    iters = given.iters(default=1)
    trace = load_trace(given, spell, topology.wiring, members)
    if not 0 < iters <= _MOST_IDLE_PASSES:
        _require_no_idle_rank(trace, given)
    algo = None
    if given.has_option("algo"):
        algo = given.option("algo", lambda wanted: _algorithm(wanted, trace, topology, members), None)
    return TraceProgram(trace=trace, algo=algo, iters=iters)


def _require_no_idle_rank(trace: Trace, given: OptionReader) -> None:
    for rank, graph in enumerate(trace.graphs):
        if not any(op.duration or trace.crosses_the_fabric(op) for op in graph):
            problem = f"a pass of {trace.name} takes rank {rank} no time"
            raise given.error("iters", f"{problem}; give from 1 to {_MOST_IDLE_PASSES}")


def _algorithm(wanted: object, trace: Trace, topology: Topology, members: Sequence[int]) -> str:
    """It must have each of the trace's collectives, on each of the groups that make it."""
    if is_algorithm_file(wanted):
        raise ConfigError("a trace runs only the built-in algorithms; name one of those, or leave it out")
    calls = {
        (op.communicator, op.collective)
        for graph in trace.graphs
        for op in graph
        if op.kind is OpKind.COLLECTIVE and trace.crosses_the_fabric(op)
    }
    if not calls:
        raise ConfigError("no collective of this trace crosses the fabric; leave it out")
    names = [
        Algorithms(topology, [members[rank] for rank in group]).built_in(COLLECTIVES[name], wanted, 0)
        for communicator, name in sorted(calls)
        for group in trace.communicators[communicator].groups
    ]
    return names[0]
