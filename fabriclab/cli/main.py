"""The commands and their flags. Each imports its machinery only when it runs, so `--help` is instant."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import sys
from typing import Any, NoReturn

import click

from fabriclab.api.render.text import printable
from fabriclab.cli import cluster_commands, outside_commands
from fabriclab.cli.commands.availability import availability
from fabriclab.cli.commands.signing import keygen, sign
from fabriclab.cli.commands.torchrun import torchrun
from fabriclab.cli.shared import options
from fabriclab.cli.shared.streams import describe_os_error, drop_unwritable_output
from fabriclab.cli.shared.terminal import BAD_INPUT, FAILED, INTERRUPTED, CsvTerminal, Terminal, exit_unless
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.runtime.gc_tuning import collecting_rarely


@click.group(
    commands=[*cluster_commands.ALL, *outside_commands.ALL, availability, torchrun, keygen, sign],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="fabriclab")
def fabriclab() -> None:
    """A testbed for the networks that join AI accelerators. Start with: fabriclab run upn512"""


@fabriclab.command()
@options.topology
@options.job
@options.spares
@options.racing
@options.out
@options.capture
@options.fidelity
@options.launching("one each")
def run(topology: str, as_json: bool, **flags: Any) -> None:
    """Run one job on TOPOLOGY, a file or a bundled name, and verify it."""
    from fabriclab.api.running import plan_run
    from fabriclab.cli.commands.run import run_and_show

    terminal = Terminal(as_json)
    run_and_show(plan_run(topology, flags, terminal, usual_workers=None), terminal)


@fabriclab.command()
@options.topology
@options.set_key
@options.fault
@options.as_json
def check(as_json: bool, **flags: Any) -> None:
    """Validate TOPOLOGY and give its parts and weak points, launching nothing."""
    from fabriclab.api import checking

    terminal = Terminal(as_json)
    terminal.on_result(checking.check(**flags, listener=terminal))


@fabriclab.command()
@click.argument("topologies", nargs=-1, required=True, metavar="TOPOLOGY...")
@options.job
@options.script
@click.option(
    "--sweep",
    multiple=True,
    metavar="KEY=a,b,c",
    help="A row for each value of a topology key, size, algo or param.NAME.",
)
@click.option("--seeds", metavar="N", help="Run each row with N seeds, from --seed on.  [1]")
@click.option("--own-software", is_flag=True, help="Let each topology keep its own software costs.")
@options.cores
@options.spares
@options.out
@options.fidelity
@options.launching("0")
@click.option("--csv", "is_csv", is_flag=True, help="Print CSV, alone on stdout.")
def compare(as_json: bool, is_csv: bool, **flags: Any) -> None:
    """Run one job on each TOPOLOGY, and set speed beside power and cost.

    With --fault, each row also has its slowdown against the same job with no faults.
    Fabrics of unequal size need --ranks N, or --ranks all to fill each.
    """
    from fabriclab.api import comparing

    if as_json and is_csv:
        raise ConfigError("--json and --csv both go to stdout; leave one out")
    terminal = CsvTerminal() if is_csv else Terminal(as_json)
    exit_unless(comparing.compare(**flags, listener=terminal).ok)


@fabriclab.command()
@click.argument("drills", nargs=-1, required=True, metavar="DRILL...")
@click.option("--junit", metavar="FILE", help="Write the verdicts as JUnit XML.")
@options.spares
@options.racing
@options.out
@options.capture
@options.fidelity
@options.launching("one each")
def drill(drills: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Run faults with expectations. A DRILL is a file, a folder of them, or a bundled name."""
    from fabriclab.api import drilling

    exit_unless(drilling.drill(drills, **flags, listener=Terminal(as_json)).ok)


@fabriclab.command()
@options.topology
@click.option("--runs", metavar="N", help="How many random runs.  [100, or 10 of a script]")
@click.option("--shard", default="1/1", metavar="I/N", help="Do every Nth run, from the Ith on.")
@options.cores
@click.option("--program", metavar="FILE.py", help="Run this in place of the random jobs.")
@options.script
@click.option("--same-results", is_flag=True, help="Faults must not change what the program returns.")
@click.option("--collective", metavar="NAME", help="Run only this one.")
@options.algo
@options.spares
@options.racing
@click.option("--out", default="chaos-failures", metavar="DIR", help="For shrunk drills.  [chaos-failures]")
@options.launching("0")
def chaos(as_json: bool, **flags: Any) -> None:
    """Run random jobs under random faults, judge each, and shrink a failure to a drill."""
    from fabriclab.api import campaigns

    terminal = Terminal(as_json)
    result = campaigns.chaos(**flags, listener=terminal)
    terminal.on_result(result)
    exit_unless(result.ok)


@fabriclab.command()
@options.topology
@options.job
@options.script
@click.option("--seeds", metavar="N", help="Run each job with N seeds, from --seed on.  [20; a script 3]")
@click.option("--schedule", metavar="NAME", help="hostile or natural.  [hostile]")
@click.option("--junit", metavar="FILE", help="Write the verdicts as JUnit XML.")
@options.cores
@options.spares
@options.launching("0")
def races(as_json: bool, **flags: Any) -> None:
    """Look for races in a --program, --script or --algo, with the checker and the hostile schedule.

    Without --collective, an algorithm is tried on every collective that it defines.
    Unless they are given, --size is 512 bytes for each rank and --iters is 10.
    """
    from fabriclab.api import racing

    terminal = Terminal(as_json)
    result = racing.races(**flags, listener=terminal)
    terminal.on_result(result)
    exit_unless(result.ok)


@fabriclab.command()
@click.argument("folder", metavar="RUN_FOLDER")
@options.workers("auto")
@options.capture
@options.stall_limit()
@options.verbose
@options.as_json
def replay(as_json: bool, **flags: Any) -> None:
    """Run again what --out recorded, and say whether the digest matches."""
    from fabriclab.api import replaying

    terminal = Terminal(as_json)
    result = replaying.replay(**flags, listener=terminal)
    terminal.on_result(result)
    exit_unless(result.matches)


@fabriclab.command()
@click.argument("folder", metavar="[RUN_FOLDER]", required=False)
@options.client
@options.as_json
def diagnose(as_json: bool, **flags: Any) -> None:
    """Say what went wrong in RUN_FOLDER, or else in a cluster's running or latest job."""
    from fabriclab.api import diagnosing

    terminal = Terminal(as_json)
    terminal.on_result(diagnosing.diagnose(**flags, listener=terminal))


@fabriclab.command()
@click.argument("folder", metavar="[RUN_FOLDER]", required=False)
@click.option("--flow", metavar="FROM->TO", help="Show only these, such as 'xpu0->xpu5'.  [the slowest]")
@options.client
@options.as_json
def paths(as_json: bool, **flags: Any) -> None:
    """Show flows' paths, with each hop's queue and delay, from in-band telemetry.

    It reads RUN_FOLDER, or else a cluster's running or latest job. Choose the flows beforehand,
    as in --set 'telemetry.flows=xpu0->xpu5'.
    """
    from fabriclab.api import path_reading

    terminal = Terminal(as_json)
    terminal.on_result(path_reading.paths(**flags, listener=terminal))


@fabriclab.command()
@click.argument("folder", metavar="[RUN_FOLDER]", required=False)
@click.option("--out", metavar="FILE.html", help="The trace goes beside it.  [report.html, in RUN_FOLDER]")
@options.client
def report(**flags: Any) -> None:
    """Draw RUN_FOLDER, or else a cluster's running or latest job, as a page and a trace."""
    from fabriclab.api import pages

    terminal = Terminal()
    terminal.on_result(pages.report(**flags, listener=terminal))


@fabriclab.command("list")
@options.as_json
def list_bundled(as_json: bool) -> None:
    """List the bundled topologies and drills."""
    from fabriclab.api import listing

    Terminal(as_json).on_result(listing.bundled())


@fabriclab.command()
@click.argument("name")
@click.option("--profile", is_flag=True, help="Show the profile of that name, with every figure.")
@click.option(
    "--controller", is_flag=True, help="NAME is a file of 0.1.0; print the controller whose text it holds."
)
def show(name: str, profile: bool, controller: bool) -> None:
    """Print a bundled topology or drill, as a file to copy."""
    from fabriclab.cli.commands.bundled import show_one

    show_one(name, profile, controller)


@fabriclab.command()
def schema() -> None:
    """Print the JSON Schema of topology files, for editors."""
    from fabriclab.orchestrator.topology.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))


def main() -> None:
    # As in the workers, so that a program's matrix products have the same bits in every placement.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.stdout is None:
        _exit(FAILED, "error: stdout is closed; send it to /dev/null instead")
    try:
        with collecting_rarely():
            fabriclab(prog_name="fabriclab", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.ClickException as error:
        _exit(BAD_INPUT, f"error: {error.format_message()}{_hint_at_args(error)}")
    except ConfigError as error:
        _exit(BAD_INPUT, f"error: {printable(str(error))}")
    except FabricError as error:
        _exit(FAILED, f"error: {error}")
    except MemoryError:
        _exit(FAILED, "error: out of memory; use a smaller fabric, job or file, or give it more")
    except OSError as error:
        _exit(FAILED, f"error: {printable(describe_os_error(error))}")
    except (click.Abort, KeyboardInterrupt):
        _exit(INTERRUPTED, "interrupted")
    finally:
        # Spares the exit a last collection of everything.
        gc.freeze()


def _hint_at_args(error: click.ClickException) -> str:
    """Those who know torchrun put a script's own arguments after its name."""
    is_unknown = isinstance(error, click.NoSuchOption) or "unexpected extra argument" in error.message
    command = error.ctx.command if isinstance(error, click.UsageError) and error.ctx else None
    takes_args = command is not None and any("--args" in each.opts for each in command.params)
    names_a_script = any(word.startswith(("--script", "--module")) for word in sys.argv)
    if is_unknown and takes_args and names_a_script:
        return "\nGive the script's own arguments as one word, such as --args '--steps 3'"
    return ""


def _exit(status: int, message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        click.echo(message, err=True)
    drop_unwritable_output()
    sys.exit(status)
