"""Runs a function under the checker. It marks the lines that must be reported with `# races`."""

import inspect

import numpy as np

import fabriclab


def checked(main, ranks=3, topology="plain", **options):
    return fabriclab.run(topology, main, ranks=ranks, races=True, check=False, **options)


def marked_lines(main):
    lines, first = inspect.getsourcelines(main)
    return {number for number, line in enumerate(lines, first) if line.rstrip().endswith("# races")}


def racing_lines(result):
    return {race[which].line for race in result.races for which in ("first", "second")}


def other_errors(result):
    return [rank.error for rank in result.ranks if rank.error and rank.error.type != "DataRace"]


async def windows(xpu, size=8):
    """A window of data and one of flags, each with its array."""
    data = np.zeros(size, np.int64)
    flag = np.zeros(4, np.int64)
    return data, await xpu.window(data), flag, await xpu.window(flag)
