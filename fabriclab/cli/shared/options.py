"""The flags that several commands declare alike. Each is named as its keyword in Python is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

import click

from fabriclab.core.wording import one_of
from fabriclab.model.job_options import (
    JOB_OPTIONS,
    JobOptions,
    RaceOptions,
    ScriptOptions,
    flags_of,
    options_in,
)
from fabriclab.nodes.workloads import workload_names

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _together(*decorators: Decorator) -> Decorator:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def job_flag(name: str) -> Decorator:
    declared = JOB_OPTIONS[name]
    text = (declared.help or "").replace("{workloads}", one_of(workload_names()))
    if declared.is_switch:
        return click.option(*flags_of(name), name, is_flag=True, default=None, help=text)
    return click.option(
        *flags_of(name), name, metavar=declared.metavar, help=text, multiple=declared.is_mapping
    )


def job_flags(section: type, besides: Collection[str] = ()) -> Decorator:
    """The flags of the options that one class of `job_options` declares."""
    names = [name for name, declared in options_in(section).items() if declared.help and name not in besides]
    return _together(*map(job_flag, names))


topology = click.argument("topology")
set_key = click.option("--set", multiple=True, metavar="KEY=VALUE", help="Override a topology key.")
fault = click.option(
    "--fault", "faults", multiple=True, metavar="FAULT", help="Such as flap=nic3-sw0,at=2us,duration=5us."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document, alone on stdout.")
out = click.option("--out", metavar="DIR", help="Keep the run's record in this new or empty folder.")
cores = click.option("--cores", metavar="N", help="Runs at a time.  [one for each core]")
capture = click.option(
    "--capture", multiple=True, metavar="LINK", help="Write what crosses it to capture.pcapng."
)
fidelity = click.option(
    "--fidelity", metavar="LEVEL", help="full, timing (no bytes) or flow (no frames).  [full]"
)
verbose = click.option("-v", "--verbose", count=True, help="Log to stderr; -vv adds each lost frame.")
spares = _together(job_flag("spares"), job_flag("spare_servers"))
algo = job_flag("algo")
racing = job_flags(RaceOptions)
# The parameters and the ranks are in `any_job`, since commands that choose their own jobs take them too.
job = job_flags(
    JobOptions,
    besides=[
        *options_in(ScriptOptions),
        *options_in(RaceOptions),
        "params",
        "ranks",
        "spares",
        "spare_servers",
    ],
)
# `torchrun` takes the first three of these by position.
script = _together(
    click.option("--script", metavar="FILE.py", help="Run this PyTorch script, as torchrun does."),
    click.option("--module", metavar="NAME", help="Or this module, as for python -m."),
    click.option("--args", metavar="'WORD...'", help="The script's arguments, as one word."),
    job_flags(ScriptOptions),
)
any_job = _together(
    job_flag("params"),
    set_key,
    fault,
    click.option("--seed", metavar="N", help="The same seed gives the same run.  [0]"),
    job_flag("ranks"),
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
