"""The commands that read other tools' files. Each imports its machinery only when it runs."""

from __future__ import annotations

import sys
from typing import Any

import click

from fabriclab.cli import options


@click.command("import")
@click.argument("file")
@click.option("--out", required=True, metavar="FILE", help="A new topology (YAML) or flow file (CSV).")
@click.option(
    "--format",
    "named",
    metavar="NAME",
    help="hpcc-topology, simai-topology, astra-network, htsim-topo, hpcc-flows, htsim-cm or flow-size-cdf.",
)
@click.option("--topology", metavar="FILE", help="hpcc-flows: the ns-3 topology whose node ids they use.")
@click.option("--start-unit", metavar="UNIT", help="htsim-cm: ps or us.")
@click.option("--ranks", metavar="N", help="flow-size-cdf: draw flows between this many ranks.  [8]")
@click.option("--count", metavar="N", help="flow-size-cdf: how many flows.  [100]")
@click.option(
    "--load", metavar="SHARE", help="flow-size-cdf: the share of --rate that each rank sends.  [30%]"
)
@click.option("--rate", metavar="RATE", help="flow-size-cdf: a rank's rate.  [400Gbps]")
@click.option("--seed", metavar="N", help="flow-size-cdf: for the draws.  [0]")
@options.as_json
def import_(**flags: Any) -> None:
    """Turn a topology or traffic FILE of SimAI, HPCC, ASTRA-sim or htsim into one of ours."""
    from fabriclab.cli.importing import import_file

    import_file(**flags)


@click.command()
@click.argument("log")
@options.topology
@options.set_key
@click.option("--collective", metavar="NAME", help="What the log timed.  [from the log]")
@click.option("--ranks", metavar="N", help="If the log does not list them.  [all]")
@click.option("-b", "--minbytes", "first", metavar="SIZE", help="Skip smaller rows.")
@click.option("-e", "--maxbytes", "last", metavar="SIZE", help="Skip larger rows.  [256M]")
@click.option("--out", metavar="FILE", help="A new file for the profile.  [TOPOLOGY-calibrated.yaml]")
@options.as_json
def calibrate(**flags: Any) -> None:
    """Fit software costs and efficiency to an nccl-tests LOG, and write TOPOLOGY with them as a profile."""
    from fabriclab.cli.calibrate import calibrate

    if not calibrate(**flags):
        sys.exit(options.FAILED)


ALL = [import_, calibrate]
