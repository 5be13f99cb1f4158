"""The commands and their flags. Each imports its machinery only when it runs, so `--help` is instant."""

from __future__ import annotations

import functools
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

from fabriclab.cli.streams import printable
from fabriclab.core.errors import ConfigError, FabricError

_JOB_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130

_topology = click.argument("topology")
_set = click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Override a topology key.")
_fault = click.option(
    "--fault", "faults", multiple=True, metavar="FAULT", help="Such as flap=nic3-sw0,at=2us,duration=5us."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, alone on stdout.")
_spares = click.option("--spares", metavar="N", help="Hold N more xPUs in reserve, for shrink(replace=True).")
_out = click.option("--out", metavar="DIR", help="Keep the run's record in this new or empty folder.")
_stall_limit = click.option(
    "--stall-limit", metavar="TIME", help="Wall time a rank may run without awaiting.  [30s]"
)
_verbose = click.option(
    "-v", "--verbose", "verbosity", count=True, help="Log to stderr; -vv adds each lost frame."
)
_algo = click.option(
    "--algo",
    metavar="NAME",
    help="switch, ring, tree, halving-doubling, direct or FILE.py.  [by size and fabric]",
)


def _run_options(workers: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The flags of every command that launches something; `workers` is its default placement in words."""
    options = [
        click.option("--param", "params", multiple=True, metavar="KEY=VALUE", help="Put in xpu.params."),
        _set,
        _fault,
        click.option("--seed", metavar="N", help="The same seed gives the same run.  [0]"),
        click.option("--ranks", metavar="N", help="Use the first N xPUs.  [all]"),
        click.option(
            "--workers", metavar="N", help=f"Pack devices into N processes, 0 for this one.  [{workers}]"
        ),
        click.option("--time-limit", metavar="TIME", help="Virtual time after which the job fails."),
        _stall_limit,
        _verbose,
        _json,
    ]
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="fabriclab")
def fabriclab() -> None:
    """A testbed for the networks that join AI accelerators. Start with: fabriclab run upn512"""


@fabriclab.command()
@_topology
@click.option("--collective", metavar="NAME", help="A built-in job, every element checked.  [allreduce]")
@click.option("--size", metavar="SIZE", help="The whole buffer.  [1MiB]")
@click.option("--dtype", metavar="TYPE", help="int8 uint8 int32 int64 uint64 fp16 bf16 fp32 fp64.  [fp32]")
@click.option("--op", metavar="OP", help="sum, prod, min, max or avg.  [sum]")
@_algo
@click.option("--root", metavar="RANK", help="Of a reduce, broadcast, gather or scatter.  [0]")
@click.option("--iters", metavar="N", help="Repeat the collective; each time is a step.  [1]")
@click.option("--program", metavar="FILE.py", help="Run its 'async def main(xpu)' on every rank.")
@click.option("--flows", metavar="FILE.csv", help="Puts between ranks: src,dst,size and optionally start.")
@_spares
@_out
@_run_options(workers="one each")
def run(**flags: Any) -> None:
    """Run one job on TOPOLOGY, a file or a bundled name, and verify it."""
    from fabriclab.cli.run import run_job

    if not run_job(**flags):
        sys.exit(_JOB_FAILED)


@fabriclab.command()
@click.argument("name")
@_topology
@click.option("-b", "--minbytes", "first", metavar="SIZE", help="The first size.  [8]")
@click.option("-e", "--maxbytes", "last", metavar="SIZE", help="The last size.  [1M; 64K between two ranks]")
@click.option(
    "-f", "--stepfactor", "factor", metavar="N", help="Multiply the size by this.  [2, without -b and -e]"
)
@click.option("-i", "--stepbytes", "increment", metavar="SIZE", help="Or add this to it.  [1M]")
@click.option("-g", "--ngpus", "xpus", metavar="N", help="Sets shape.xpus.")
@click.option("-n", "--iters", metavar="N", help="Timed iterations.  [20; 100 between two ranks]")
@click.option(
    "-w", "--warmup_iters", "warmup", default="1", metavar="N", help="Iterations before those.  [1]"
)
@click.option("-d", "--datatype", "--dtype", "dtype", metavar="TYPE", help="As for run, or all.  [float]")
@click.option("-o", "--op", metavar="OP", help="sum, prod, min, max, avg or all.  [sum]")
@click.option("-r", "--root", metavar="RANK", help="A rank, or all.  [0]")
@click.option(
    "-c", "--check", "checked", default="1", metavar="N", help="0 skips the check of the results.  [1]"
)
@_algo
@_run_options(workers="0")
def bench(**flags: Any) -> None:
    """Time NAME over a range of sizes.

    A collective gets the columns of nccl-tests. put, get, load, atomic, send and push get those of perftest.
    """
    from fabriclab.cli.bench import run_bench

    if not run_bench(**flags):
        sys.exit(_JOB_FAILED)


@fabriclab.command()
@_topology
@_set
@_fault
@_json
def check(**flags: Any) -> None:
    """Validate and describe TOPOLOGY, launching nothing."""
    from fabriclab.cli.check import check_topology

    check_topology(**flags)


@fabriclab.command()
@click.argument("names", nargs=-1, required=True, metavar="DRILL...")
@click.option("--junit", metavar="FILE", help="Write the verdicts as JUnit XML.")
@_spares
@_out
@_run_options(workers="one each")
def drill(**flags: Any) -> None:
    """Run faults with expectations. A DRILL is a file, a folder of them, or a bundled name."""
    from fabriclab.cli.drill import run_drills

    if not run_drills(**flags):
        sys.exit(_JOB_FAILED)


@fabriclab.command()
@_topology
@click.option("--runs", default="100", metavar="N", help="How many random runs.  [100]")
@click.option("--shard", default="1/1", metavar="I/N", help="Do every Nth run, from the Ith on.")
@click.option("--cores", metavar="N", help="Runs at a time.  [one for each core]")
@click.option("--program", metavar="FILE.py", help="Run this in place of the random jobs.")
@click.option("--same-results", is_flag=True, help="Faults must not change what the program returns.")
@click.option("--collective", metavar="NAME", help="Run only this one.")
@_algo
@_spares
@click.option("--out", default="chaos-failures", metavar="DIR", help="For shrunk drills.  [chaos-failures]")
@_run_options(workers="0")
def chaos(**flags: Any) -> None:
    """Run random jobs under random faults, judge each, and shrink a failure to a drill."""
    from fabriclab.cli.chaos import run_chaos

    if not run_chaos(**flags):
        sys.exit(_JOB_FAILED)


@fabriclab.command()
@click.argument("folder", metavar="RUN_FOLDER")
@click.option("--workers", metavar="N", help="Pack devices into N processes, 0 for this one.  [0]")
@_stall_limit
@_verbose
@_json
def replay(**flags: Any) -> None:
    """Run again what --out recorded, and say whether the digest matches."""
    from fabriclab.cli.replay import replay_run

    if not replay_run(**flags):
        sys.exit(_JOB_FAILED)


@fabriclab.command("list")
@_json
def list_bundled(as_json: bool) -> None:
    """List the bundled topologies and drills."""
    from fabriclab.cli.bundled import list_all

    list_all(as_json)


@fabriclab.command()
@click.argument("name")
@click.option("--profile", is_flag=True, help="Show the profile of that name, with every figure.")
def show(name: str, profile: bool) -> None:
    """Print a bundled topology or drill, as a file to copy."""
    from fabriclab.cli.bundled import show_one

    show_one(name, profile)


@fabriclab.command()
def schema() -> None:
    """Print the JSON Schema of topology files, for editors."""
    from fabriclab.orchestrator.topology.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))


def main() -> None:
    # As in the workers, so that a program's matrix products have the same bits in every placement.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        fabriclab(prog_name="fabriclab", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(_BAD_INPUT)
    except click.ClickException as error:
        _exit(_BAD_INPUT, f"error: {error.format_message()}")
    except ConfigError as error:
        _exit(_BAD_INPUT, f"error: {printable(str(error))}")
    except FabricError as error:
        _exit(_JOB_FAILED, f"error: {error}")
    except (click.Abort, KeyboardInterrupt):
        _exit(_INTERRUPTED, "interrupted")


def _exit(status: int, message: str) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)
