"""What makes torchrun's command lines work here: its abbreviations, its variables, and its other flags.

torchrun is started once on each node, and many of its flags say how those copies find and watch each other.
Here one command starts every node, so such flags are taken and then noted as having no effect.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import Any

import click
from click.core import ParameterSource

from fabriclab.cli.shared.terminal import Terminal
from fabriclab.core.errors import ConfigError
from fabriclab.core.wording import one_of
from fabriclab.model.job_options import LauncherOptions, options_in

# By the reason why they have no effect.
_IDLE = {
    "this one command runs every node, and opens no connection": (
        "rdzv_backend",
        "rdzv_endpoint",
        "rdzv_conf",
        "node_rank",
        "local_addr",
    ),
    "fabriclab starts, watches and stops the ranks itself": (
        "monitor_interval",
        "start_method",
        "signals_to_handle",
        "shutdown_timeout",
        "numa_binding",
    ),
    "torchrun's plug-ins for logs are not loaded": ("event_log_handler", "logs_specs"),
}
_IDLE_NAMES = [name for names in _IDLE.values() for name in names]
_TYPES: dict[str, Any] = {
    "node_rank": int,
    "monitor_interval": float,
    "shutdown_timeout": int,
    "start_method": click.Choice(["spawn", "fork", "forkserver"]),
}
_SWITCHES = "standalone", "no_python", "run_path"
OF_TORCHRUN = {
    "nproc_per_node",
    "nnodes",
    "max_restarts",
    "module",
    *options_in(LauncherOptions),
    *_IDLE_NAMES,
    *_SWITCHES,
}
# torchrun reads no variable for these.
_WITHOUT_VARIABLE = "logs_specs", "numa_binding"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return f"PET_{name.upper()}"


def other_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Declares the flags that are no option of a job."""
    for name in _IDLE_NAMES:
        command = click.option(_flag(name), type=_TYPES.get(name), hidden=True)(command)
    for name in _SWITCHES:
        command = click.option(_flag(name), is_flag=True, hidden=True)(command)
    return command


class LikeTorchrun(click.Command):
    """Our flags may stand on both sides of TOPOLOGY, and whatever follows SCRIPT is the script's."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for each in self.params:
            if each.name and each.name in OF_TORCHRUN and each.name not in _WITHOUT_VARIABLE:
                each.envvar = _variable(each.name)
                # Click's own errors then name the variable too. The help leaves these flags out.
                if isinstance(each, click.Option) and each.hidden:
                    each.show_envvar = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {
            flag: each
            for each in self.get_params(ctx)
            if isinstance(each, click.Option)
            for flag in each.opts
        }
        words = list(args)
        place = 0
        positionals = 0
        while place < len(words) and words[place] != "--":
            if not words[place].startswith("-"):
                positionals += 1
                if positionals == 1 and words[place].endswith(".py"):
                    script = words[place]
                    raise click.UsageError(f"TOPOLOGY goes before the script, as in: upn512 {script}", ctx)
            if positionals == 2:
                words.insert(place, "--")
                break
            flag, equals, value = words[place].partition("=")
            if flag.startswith("--") and flag not in flags:
                words[place] = _in_full(flag, flags, ctx) + equals + value
            known = flags.get(words[place])
            takes_next_word = known is not None and not (known.is_flag or known.count)
            place += 2 if takes_next_word else 1
        return super().parse_args(ctx, words)


def _in_full(written: str, known: Container[str], ctx: click.Context) -> str:
    """Only torchrun's own flags can be abbreviated, so none of ours makes an abbreviation ambiguous."""
    start = _flag(written.removeprefix("--"))
    matches = sorted(_flag(name) for name in OF_TORCHRUN if _flag(name).startswith(start))
    if start in known:
        return start
    if len(matches) > 1:
        raise click.UsageError(f"{written} could be {one_of(matches)}; write more of it", ctx)
    return matches[0] if matches else written


class TorchrunTerminal(Terminal):
    def spell(self, keyword: str) -> str:
        """An error about a value from the environment names the variable, which the user may not know of."""
        return _variable(keyword) if _is_from_a_variable(keyword) else super().spell(keyword)


def _is_from_a_variable(name: str) -> bool:
    context = click.get_current_context(silent=True)
    return context is not None and context.get_parameter_source(name) is ParameterSource.ENVIRONMENT


def take_other_flags(flags: dict[str, Any], terminal: Terminal) -> list[str]:
    """Takes those that `other_flags` declares out of `flags`, and gives the notes about them."""
    # One node needs no rendezvous, which is all that this flag says.
    del flags["standalone"]
    has_no_python = flags.pop("no_python")
    # As in torchrun, SCRIPT is then a file of Python, whatever the other two flags say.
    if flags.pop("run_path"):
        flags["module"] = False
    elif has_no_python:
        raise ConfigError(
            f"{terminal.spell('no_python')}: a rank reaches the fabric only from a Python that fabriclab "
            "starts; name the Python script itself, or its module with -m"
        )
    if flags["ranks"] is not None and _is_from_a_variable("nproc_per_node"):
        flags["nproc_per_node"] = None
    return list(_notes(flags, terminal))


def _notes(flags: dict[str, Any], terminal: Terminal) -> Iterator[str]:
    for reason, names in _IDLE.items():
        given = [terminal.spell(name) for name in names if flags.pop(name) is not None]
        if given:
            yield f"note: ignoring {', '.join(given)}, since {reason}"
