"""`fabriclab torchrun` and its flags. It imports its machinery only when it runs."""

from __future__ import annotations

from typing import Any

import click

from fabriclab.cli.commands.torchrun_flags import (
    LikeTorchrun,
    TorchrunTerminal,
    other_flags,
    take_other_flags,
)
from fabriclab.cli.shared import options
from fabriclab.model.job_options import LauncherOptions, ScriptOptions, options_in


@click.command(cls=LikeTorchrun)
@options.topology
@click.argument("script")
@click.argument("args", nargs=-1, metavar="[ARG...]")
@options.job_flag("nproc_per_node")
@options.job_flag("nnodes")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@options.job_flags(ScriptOptions, besides=["nproc_per_node", "nnodes", *options_in(LauncherOptions)])
@click.option("--algo", metavar="NAME", help="For each collective that has it.  [by size and fabric]")
@options.job_flags(LauncherOptions)
@other_flags
@options.spares
@options.racing
@options.out
@options.capture
@options.fidelity
@options.launching("0", default_stall="10min")
def torchrun(topology: str, script: str, as_json: bool, **flags: Any) -> None:
    """Run a PyTorch SCRIPT unedited, a process for each rank, with its collectives on TOPOLOGY."""
    from fabriclab.api.running import plan_torchrun
    from fabriclab.cli.commands.run import run_and_show

    terminal = TorchrunTerminal(as_json)
    notes = take_other_flags(flags, terminal)
    planned = plan_torchrun(topology, script, flags, terminal)
    for note in notes:
        terminal.on_remark(note)
    run_and_show(planned, terminal)
