"""`fabriclab availability`."""

from __future__ import annotations

from typing import Any

import click

from fabriclab.cli.shared import options
from fabriclab.cli.shared.terminal import Terminal


@click.command()
@click.argument("topologies", nargs=-1, required=True, metavar="TOPOLOGY...")
@click.option("--days", metavar="N", help="How long the job runs.  [30, or all of a trace]")
@click.option("--failures", metavar="FILE", help="Rates in YAML, or a trace in CSV.  [sourced rates]")
@options.spares
@click.option("--checkpoint-every", metavar="TIME", help="The training between two checkpoints.  [30min]")
@click.option("--checkpoint-cost", metavar="TIME", help="The pause for one checkpoint.  [30s]")
@click.option("--restart", metavar="TIME", help="From a stop to training again, given the xPUs.  [10min]")
@click.option("--timeout", metavar="TIME", help="A shorter cut only stalls the job.  [30s]")
@click.option("--cordon", metavar="true|false", help="Swap a server that slows the job for a spare.  [true]")
@click.option("--seeds", metavar="N", help="Draw the period with N seeds, from --seed on.  [8]")
@click.option("--seed", metavar="N", help="The same seed gives the same failures.  [0]")
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=a,b,c",
    help="A row for each value of a topology key, param.NAME, or a flag such as spare-servers.",
)
@click.option("--plot", metavar="FILE.html", help="Draw the goodput and the hours lost.")
@click.option("--incidents", is_flag=True, help="List the failures of the first seed.")
@click.option("--export", metavar="N", help="Write the incident of that number as a drill.")
@click.option("--drill", metavar="FILE.yaml", help="Where --export writes it.  [incident-N.yaml]")
@options.job
@options.job_flag("params")
@options.job_flag("ranks")
@options.set_key
@options.as_json
def availability(as_json: bool, **flags: Any) -> None:
    """Take one job through days of failures and repairs on each TOPOLOGY, and give its goodput.

    With no job flags it trains Llama 3 8B, data-parallel over the servers that are not spare.
    """
    from fabriclab.api import surviving

    terminal = Terminal(as_json)
    terminal.on_result(surviving.availability(**flags, listener=terminal))
