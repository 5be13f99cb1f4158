"""The commands of a standing cluster, and their flags. Each imports its machinery only when it runs."""

from __future__ import annotations

import sys
from typing import Any

import click

from fabriclab.cli.shared import options

_join_timeout = click.option(
    "--join-timeout", default="5min", metavar="TIME", help="Wall time to wait for the other side.  [5min]"
)
_ready_file = click.option(
    "--ready-file", metavar="FILE", help="Keep this file while all is well, for a health check."
)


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
def up(**flags: Any) -> None:
    """Bring up a cluster on TOPOLOGY that stays up, for submit, fault and status."""
    from fabriclab.cli.commands.up import bring_up

    bring_up(**flags)


@click.command()
@click.option("--purge", is_flag=True, help="Also remove its log and the record of its jobs.")
@options.client
def down(**flags: Any) -> None:
    """Stop a cluster, and remove its keys, or a compose project's containers. Its log and jobs are kept."""
    from fabriclab.cli.commands.down import take_down

    take_down(**flags)


@click.command()
@options.client
@click.option("--watch", is_flag=True, help="Show it again every second.")
@options.as_json
def status(**flags: Any) -> None:
    """Show a cluster's devices, links, jobs and counters."""
    from fabriclab.cli.commands.status import show_status

    if not show_status(**flags):
        sys.exit(options.FAILED)


@click.command()
@click.argument("drill", required=False)
@options.job
@options.spares
@options.any_job
@options.out
@click.option("-d", "--detach", is_flag=True, help="Print the job's number, and do not wait for it.")
@options.client
@options.as_json
def submit(**flags: Any) -> None:
    """Run a job or a DRILL on a cluster, after those that are waiting. --iters 0 runs until cancel."""
    from fabriclab.cli.commands.submit import submit_job

    if not submit_job(**flags):
        sys.exit(options.FAILED)


@click.command()
@click.argument("job", type=click.IntRange(1, 2**62), required=False)
@options.client
def cancel(**flags: Any) -> None:
    """Cancel JOB, by default the one that is running."""
    from fabriclab.cli.commands.submit import cancel_job

    cancel_job(**flags)


@click.command()
@click.argument("text", metavar="FAULT", required=False)
@click.option("--wall", metavar="TIME", help="End it after this much wall time.")
@click.option("--clear", is_flag=True, help="End every live fault.")
@options.client
def fault(**flags: Any) -> None:
    """Inject FAULT into a cluster: now, unless it has 'at' or 'step'. Such as kill=sw0."""
    from fabriclab.cli.commands.operating import inject_fault

    inject_fault(**flags)


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing new lines.")
@options.client
@options.as_json
def logs(**flags: Any) -> None:
    """Print a cluster's jobs, faults and warnings, with their virtual times."""
    from fabriclab.cli.commands.operating import show_logs

    show_logs(**flags)


@click.command()
@click.argument("job", type=click.IntRange(1, 2**62), required=False)
@click.option("--out", metavar="FILE", help="Write it to this new file.  [stdout]")
@options.client
def export(**flags: Any) -> None:
    """Turn JOB, by default the latest, and its faults into a drill that repeats it."""
    from fabriclab.cli.commands.operating import export_job

    export_job(**flags)


@click.command()
@options.topology
@options.set_key
@options.fault
@click.option("--workers", metavar="N", help="Group the devices into N containers.  [one each]")
@click.option("--out", required=True, metavar="DIR", help="A new or empty folder.")
def compose(**flags: Any) -> None:
    """Write a docker compose project for TOPOLOGY."""
    from fabriclab.cli.commands.up import write_compose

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
