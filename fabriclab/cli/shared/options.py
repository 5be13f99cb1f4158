"""The flags that several commands declare alike, and their exit statuses."""

from __future__ import annotations

import functools
from collections.abc import Callable

import click

# The exit statuses beside 0.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


topology = click.argument("topology")
set_key = click.option(
    "--set", "changes", multiple=True, metavar="KEY=VALUE", help="Override a topology key."
)
fault = click.option(
    "--fault", "faults", multiple=True, metavar="FAULT", help="Such as flap=nic3-sw0,at=2us,duration=5us."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, alone on stdout.")
spares = click.option("--spares", metavar="N", help="Hold N more xPUs in reserve, for shrink(replace=True).")
out = click.option("--out", metavar="DIR", help="Keep the run's record in this new or empty folder.")
cores = click.option("--cores", metavar="N", help="Runs at a time.  [one for each core]")
capture = click.option(
    "--capture", multiple=True, metavar="LINK", help="Write what crosses it to capture.pcapng."
)
verbose = click.option(
    "-v", "--verbose", "verbosity", count=True, help="Log to stderr; -vv adds each lost frame."
)
algo = click.option(
    "--algo",
    metavar="NAME",
    help="switch, ring, tree, halving-doubling, direct, hierarchical or FILE.py.  [by size and fabric]",
)


job = _together(
    click.option("--collective", metavar="NAME", help="A built-in job, every element checked.  [allreduce]"),
    click.option("--workload", metavar="NAME", help="moe, training, inference, incast or permutation."),
    click.option("--size", metavar="SIZE", help="The whole buffer.  [1MiB]"),
    click.option("--dtype", metavar="TYPE", help="[u]int8/32/64 fp16 bf16 fp32 fp64 f8e4m3 f8e5m2.  [fp32]"),
    click.option("--op", metavar="OP", help="sum, prod, min, max or avg.  [sum]"),
    algo,
    click.option("--root", metavar="RANK", help="Of a reduce, broadcast, gather or scatter.  [0]"),
    click.option("--iters", metavar="N", help="Repeat the collective or workload; each time is a step."),
    click.option("--program", metavar="FILE.py", help="Run its 'async def main(xpu)' on every rank."),
    click.option(
        "--flows", metavar="FILE.csv", help="Puts between ranks: src,dst,size and optionally start."
    ),
    click.option("--job", metavar="FILE.yaml", help="Several jobs at once, each on its own xPUs."),
)
any_job = _together(
    click.option(
        "--param", "params", multiple=True, metavar="KEY=VALUE", help="For a workload, or xpu.params."
    ),
    set_key,
    fault,
    click.option("--seed", metavar="N", help="The same seed gives the same run.  [0]"),
    click.option("--ranks", metavar="N", help="Use the first N xPUs.  [all]"),
    click.option("--time-limit", metavar="TIME", help="Virtual time after which the job fails."),
)
cluster = click.option("--cluster", metavar="NAME|DIR", help="A cluster, or a compose project.  [default]")
client = _together(
    cluster,
    click.option("--key", metavar="FILE", help="Use this key.  [the strongest in the cluster's folder]"),
    click.option("--address", metavar="HOST:PORT", help="With --key, reach a cluster on another machine."),
)


def workers(default: str) -> Decorator:
    return click.option(
        "--workers", metavar="N", help=f"Pack devices into N processes, 0 for this one.  [{default}]"
    )


def stall_limit(default: str = "30s") -> Decorator:
    return click.option(
        "--stall-limit", metavar="TIME", help=f"Wall time a rank may run without awaiting.  [{default}]"
    )


def launching(default_workers: str, default_stall: str = "30s") -> Decorator:
    """The flags of every command that launches a job itself."""
    return _together(any_job, workers(default_workers), stall_limit(default_stall), verbose, as_json)
