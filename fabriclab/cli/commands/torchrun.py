"""`fabriclab torchrun` and its flags. It imports its machinery only when it runs."""

from __future__ import annotations

from typing import Any

import click

from fabriclab.cli.shared import options
from fabriclab.cli.shared.terminal import Terminal
from fabriclab.model.job_options import ScriptOptions


class _UpToTheScript(click.Command):
    """Our flags may stand on both sides of TOPOLOGY, and whatever follows SCRIPT is the script's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        valued = (
            each
            for each in self.params
            if isinstance(each, click.Option) and not (each.is_flag or each.count)
        )
        takes_value = {flag for each in valued for flag in each.opts}
        place = 0
        positionals = 0
        while place < len(args) and args[place] != "--":
            if not args[place].startswith("-"):
                positionals += 1
            if positionals == 2:
                return super().parse_args(ctx, [*args[:place], "--", *args[place:]])
            place += 2 if args[place] in takes_value else 1
        return super().parse_args(ctx, args)


@click.command(cls=_UpToTheScript)
@options.topology
@click.argument("script")
@click.argument("args", nargs=-1, metavar="[ARG...]")
@click.option(
    "--nproc-per-node",
    "--nproc_per_node",
    "nproc_per_node",
    metavar="N",
    help="Ranks on each node.  [one for each xPU]",
)
@options.job_flag("nnodes")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@options.job_flags(ScriptOptions, besides=["nnodes"])
@click.option("--algo", metavar="NAME", help="For each collective that has it.  [by size and fabric]")
@click.option("--standalone", is_flag=True, expose_value=False, hidden=True)
@options.spares
@options.out
@options.capture
@options.launching("0", default_stall="10min")
def torchrun(topology: str, script: str, as_json: bool, **flags: Any) -> None:
    """Run a PyTorch SCRIPT unedited, a process for each rank, with its collectives on TOPOLOGY."""
    from fabriclab.api.running import plan_torchrun
    from fabriclab.cli.commands.run import run_and_show

    terminal = Terminal(as_json)
    run_and_show(plan_torchrun(topology, script, flags, terminal), terminal)
