"""The commands of a standing cluster, and their flags. Each imports its machinery only when it runs."""

from __future__ import annotations

import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from fabriclab.cli.shared import options
from fabriclab.cli.shared.hangup import stopping_on_hangup
from fabriclab.cli.shared.terminal import Terminal, exit_unless

if TYPE_CHECKING:
    from fabriclab.api.operating import Cluster

_join_timeout = click.option(
    "--join-timeout", default="5min", metavar="TIME", help="Wall time to wait for the other side.  [5min]"
)
_ready_file = click.option(
    "--ready-file", metavar="FILE", help="Keep this file while all is well, for a health check."
)


def _connect(where: dict[str, Any]) -> Cluster:
    from fabriclab.api.operating import connect

    return connect(**where, listener=Terminal())


@click.command()
@options.topology
@options.set_key
@options.fault
@options.workers("one each")
@options.cluster
@click.option("-d", "--detach", is_flag=True, help="Return once it is up, and leave it running.")
@click.option(
    "--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="For clients.  [any port of loopback]"
)
@click.option("--remote", metavar="HOST:PORT", help="Start no workers, but let them join here.")
@click.option("--metrics", metavar="HOST:PORT", help="Serve /metrics for Prometheus there, with no key.")
@click.option("--worker-key", metavar="FILE", help="Also write the workers' key to this file.")
@click.option(
    "--stall-limit",
    default="30s",
    metavar="TIME",
    help="Wall time after which a silent worker is dead.  [30s]",
)
@_join_timeout
@_ready_file
@options.as_json
def up(detach: bool, as_json: bool, **flags: Any) -> None:
    """Bring up a cluster on TOPOLOGY that stays up, for submit, fault and status."""
    from fabriclab.api.cluster import starting

    hangup = contextlib.nullcontext() if detach else stopping_on_hangup()
    # A cluster that is taken down while it starts has done as it was told, so that is no failure.
    with hangup, contextlib.suppress(starting.StoppedWhileStarting):
        starting.up(**flags, detach=detach, listener=Terminal(as_json))


@click.command()
@click.option("--purge", is_flag=True, help="Also remove its log and the record of its jobs.")
@options.client
def down(purge: bool, **where: Any) -> None:
    """Stop a cluster, and remove its keys, or a compose project's containers. Its log and jobs are kept."""
    Terminal().say(_connect(where).down(purge=purge))


@click.command()
@options.client
@click.option("--watch", is_flag=True, help="Show it again every second.")
@options.as_json
def status(watch: bool, as_json: bool, **where: Any) -> None:
    """Show a cluster's devices, links, jobs and counters."""
    cluster = _connect(where)
    for latest in cluster.watch() if watch else [cluster.status()]:
        is_up = latest.error is None
        if watch and is_up and not as_json and sys.stdout.isatty():
            click.clear()
        Terminal(as_json).on_result(latest)
        exit_unless(is_up)


@click.command()
@click.argument("drill", required=False)
@options.job
@options.spares
@options.racing
@options.any_job
@options.out
@click.option("-d", "--detach", is_flag=True, help="Print the job's number, and do not wait for it.")
@options.client
@options.as_json
def submit(drill: str | None, detach: bool, as_json: bool, **flags: Any) -> None:
    """Run a job or a DRILL on a cluster, after those that are waiting. --iters 0 runs until cancel."""
    from fabriclab.api.cluster.connecting import ClusterAccess
    from fabriclab.api.cluster.submitting import DetachedJob, FinishedJob, submit_job
    from fabriclab.cli.commands.run import show_outcome

    terminal = Terminal(as_json)
    access = ClusterAccess(flags["cluster"], flags["key"], flags["address"], terminal.spell)
    ended = submit_job(access, drill, flags, terminal, detach=detach)
    if isinstance(ended, FinishedJob):
        show_outcome(ended.outcome, ended.run, terminal)
    else:
        terminal.on_result(ended)
        exit_unless(isinstance(ended, DetachedJob) or ended.ok)


@click.command()
@click.argument("job", type=click.IntRange(1, 2**62), required=False)
@options.client
def cancel(job: int | None, **where: Any) -> None:
    """Cancel JOB, by default the one that is running."""
    Terminal().say(_connect(where).cancel(job))


@click.command()
@click.argument("text", metavar="FAULT", required=False)
@click.option("--wall", metavar="TIME", help="End it after this much wall time.")
@click.option("--clear", is_flag=True, help="End every live fault.")
@options.client
def fault(text: str | None, wall: str | None, clear: bool, **where: Any) -> None:
    """Inject FAULT into a cluster: now, unless it has 'at' or 'step'. Such as kill=sw0."""
    Terminal().say(_connect(where).fault(text, wall=wall, clear=clear))


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
@options.client
@options.as_json
def logs(follow: bool, as_json: bool, **where: Any) -> None:
    """Print a cluster's jobs, faults and warnings, with their virtual times."""
    import msgspec

    from fabriclab.orchestrator.cluster.event_log import line_of

    terminal = Terminal(as_json)
    if not follow:
        terminal.on_result(_connect(where).logs())
        return
    for entry in _connect(where).follow():
        if as_json:
            terminal.say_json(msgspec.to_builtins(entry))
        else:
            terminal.say(line_of(entry))


@click.command()
@click.argument("job", type=click.IntRange(1, 2**62), required=False)
@click.option("--out", metavar="FILE", help="Write it to this new file.  [stdout]")
@options.client
def export(job: int | None, out: str | None, **where: Any) -> None:
    """Turn JOB, by default the latest, and its faults into a drill that repeats it."""
    exported = _connect(where).export(job, out=out)
    if out is None:
        click.echo(exported.text, nl=False)
    else:
        Terminal().say(f"repeat job {exported.job} with: fabriclab drill {shlex.quote(out)}")


@click.command()
@options.topology
@options.set_key
@options.fault
@click.option("--workers", metavar="N", help="Group the devices into N containers.  [one each]")
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder.")
def compose(**flags: Any) -> None:
    """Write a docker compose project for TOPOLOGY."""
    from fabriclab.cli.commands.compose import write_compose

    write_compose(**flags)


@click.command()
@options.cluster
@click.option("--join", metavar="HOST:PORT", help="The orchestrator's --remote.  [from the cluster's folder]")
@click.option("--key", metavar="FILE", help="The workers' key.  [from the cluster's folder]")
@click.option("--name", metavar="WORKER", help="Which to be, such as sw0.  [any that is missing]")
@click.option(
    "--host", metavar="ADDRESS", help="Where other workers reach it.  [what faces the orchestrator]"
)
@_join_timeout
@_ready_file
def worker(**flags: Any) -> None:
    """Join a cluster that was brought up with --remote, and host the devices that it is given."""
    from fabriclab.cli.commands.worker import join_cluster

    join_cluster(**flags)


ALL = [up, down, status, submit, cancel, fault, logs, export, compose, worker]
