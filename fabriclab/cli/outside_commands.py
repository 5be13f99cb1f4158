"""The commands that read other tools' files or take their flags. Each imports its machinery when it runs."""

from __future__ import annotations

import sys
from typing import Any

import click

from fabriclab.cli.shared import options
from fabriclab.cli.shared.nccl_flags import at_their_defaults
from fabriclab.cli.shared.terminal import FAILED, NcclTerminal, Terminal, exit_unless
from fabriclab.core.errors import FabricError


@click.command("import")
@click.argument("file")
@click.option("--out", required=True, metavar="FILE", help="A new topology (YAML) or flow file (CSV).")
@click.option(
    "--format",
    metavar="NAME",
    help="hpcc-topology, simai-topology, astra-network, htsim-topo, hpcc-flows, dcqcn-flows, htsim-cm or "
    "flow-size-cdf.",
)
@click.option("--topology", metavar="FILE", help="For ns-3's flows: the topology whose node ids they use.")
@click.option("--packet-size", metavar="SIZE", help="For sizes that count packets.  [dcqcn-flows: 1000]")
@click.option("--start-unit", metavar="UNIT", help="htsim-cm: ps or us.")
@click.option("--ranks", metavar="N", help="flow-size-cdf: draw flows between this many ranks.  [8]")
@click.option("--count", metavar="N", help="flow-size-cdf: how many flows.  [100]")
@click.option(
    "--load", metavar="SHARE", help="flow-size-cdf: the share of --rate that each rank sends.  [30%]"
)
@click.option("--rate", metavar="RATE", help="flow-size-cdf: a rank's rate.  [400Gbps]")
@click.option("--seed", metavar="N", help="flow-size-cdf: for the draws.  [0]")
@options.as_json
def import_(as_json: bool, **flags: Any) -> None:
    """Turn a topology or traffic FILE of SimAI, HPCC, ASTRA-sim or htsim into one of ours."""
    from fabriclab.api import importing

    terminal = Terminal(as_json)
    terminal.on_result(importing.import_file(**flags, listener=terminal))


@click.command()
@click.argument("log", nargs=-1, required=True)
@options.topology
@options.set_key
@click.option("--collective", metavar="NAME", help="What the log timed.  [from the log]")
@click.option("--ranks", metavar="N", help="If the log does not list them.  [all]")
@click.option("-b", "--minbytes", metavar="SIZE", help="Skip smaller rows.")
@click.option("-e", "--maxbytes", metavar="SIZE", help="Skip larger rows.  [256M; none for a library]")
@click.option("--out", metavar="FILE", help="A new file for the profile.  [TOPOLOGY-calibrated.yaml]")
@options.fidelity
@options.as_json
def calibrate(as_json: bool, **flags: Any) -> None:
    """Fit TOPOLOGY to an nccl-tests LOG, or its library to several, and write it with those figures."""
    from fabriclab.api import calibrating

    terminal = NcclTerminal(as_json)
    try:
        terminal.on_result(calibrating.calibrate(**flags, listener=terminal))
    except FabricError:
        if terminal.has_shown_failures:
            sys.exit(FAILED)
        raise


@click.command()
@click.argument("name")
@options.topology
@click.option("-b", "--minbytes", metavar="SIZE", help="The first size.  [8]")
@click.option("-e", "--maxbytes", metavar="SIZE", help="The last size.  [1M; 64K between two ranks]")
@click.option("-f", "--stepfactor", metavar="N", help="Multiply the size by this.  [2, without -b and -e]")
@click.option("-i", "--stepbytes", metavar="SIZE", help="Or add this to it.  [1M]")
@click.option("-g", "--ngpus", metavar="N", help="The number of all ranks; sets shape.xpus.")
@click.option("-n", "--iters", metavar="N", help="Timed iterations.  [20; 100 between two ranks]")
@click.option("-w", "--warmup_iters", metavar="N", help="Iterations before those.  [1]")
@click.option("-d", "--datatype", "--dtype", "dtype", metavar="TYPE", help="As for run, or all.  [float]")
@click.option("-o", "--op", metavar="OP", help="sum, prod, min, max, avg or all.  [sum]")
@click.option("-r", "--root", metavar="RANK", help="A rank, or all.  [0]")
@click.option("-c", "--check", default="1", metavar="N", help="0 skips the check of the results.  [1]")
@click.option(
    "--against", metavar="LOG", help="Run the rows of this nccl-tests log, up to 256M, and compare."
)
@at_their_defaults
@options.algo
@options.out
@options.fidelity
@options.launching("auto")
def bench(as_json: bool, **flags: Any) -> None:
    """Time NAME over a range of sizes.

    A collective gets the columns of nccl-tests. put, get, load, atomic, send and push get those of perftest.
    """
    from fabriclab.api import benchmarking

    terminal = NcclTerminal(as_json)
    result = benchmarking.bench(**flags, listener=terminal)
    terminal.on_result(result)
    exit_unless(result.ok)


ALL = [import_, calibrate, bench]
