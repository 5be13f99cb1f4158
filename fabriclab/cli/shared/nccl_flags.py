"""The flags of nccl-tests that `bench` takes only at their defaults, so that a pasted command runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import click

_NO_GPU = "no GPU or CUDA is emulated"
_ONE_LAYOUT = "the table has one layout, and --json has more figures"
# The short and the long flag, the default, and why there is no other value.
_FLAGS = (
    ("-t", "--nthreads", "1", "-g is the number of all ranks"),
    ("-m", "--agg_iters", "1", "each iteration is one collective"),
    ("-N", "--run_cycles", "1", "each cycle would take the same virtual time"),
    ("-a", "--average", "1", "a time always runs from the last rank's start to the last rank's end"),
    ("-p", "--parallel_init", "0", "setting up is not timed"),
    ("-z", "--blocking", "0", "iterations run back to back"),
    ("-T", "--timeout", "0", "--time-limit bounds a row"),
    ("-G", "--cudagraph", "0", "what a launch costs is --set host.call_cost"),
    ("-y", "--stream_null", "0", _NO_GPU),
    ("-R", "--local_register", "0", _NO_GPU),
    ("-D", "--device_implementation", "0", _NO_GPU),
    ("-u", "--unalign", "0", _NO_GPU),
    ("-M", "--memory", "0", _NO_GPU),
    ("-C", "--report_cputime", "0", _ONE_LAYOUT),
    ("-S", "--report_timestamps", "0", _ONE_LAYOUT),
    ("-I", "--per_iter_timing", "0", _ONE_LAYOUT),
)


def _require(default: str, reason: str, _: click.Context, flag: click.Parameter, value: str | None) -> None:
    if value not in (None, default):
        raise click.UsageError(f"{flag.opts[0]}: only {default} is taken, since {reason}; leave it out")


def at_their_defaults(command: Callable[..., None]) -> Callable[..., None]:
    for short, long, default, reason in _FLAGS:
        check = partial(_require, default, reason)
        command = click.option(short, long, hidden=True, expose_value=False, callback=check)(command)
    return command
