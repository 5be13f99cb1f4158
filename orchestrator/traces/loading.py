"""The job that replays a trace, from the options that name it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.model.trace import Trace
from fabriclab.model.wiring import Wiring
from fabriclab.nodes.job_kinds.reader import OptionReader
from fabriclab.orchestrator.traces import stored
from fabriclab.orchestrator.traces.chakra_file import GZIP_MAGIC
from fabriclab.orchestrator.traces.chakra_ranks import read_chakra
from fabriclab.orchestrator.traces.finding import chakra_files
from fabriclab.orchestrator.traces.reading import Reading
from fabriclab.orchestrator.traces.soundness import require_sound, require_well_formed
from fabriclab.orchestrator.traces.text_passes import read_text_trace

_BYTES_LOOKED_AT = 64


def load_trace(given: OptionReader, spell: Spelling, wiring: Wiring, members: Sequence[int]) -> Trace:
    """The trace has no more ranks than `members`, and may have fewer."""
    servers = [xpus for xpus in wiring.xpus_by_server if members[0] in xpus]
    reading = Reading(given, spell, server_size=len(servers[0]) if servers else None)
    source = given.option("trace", _trace_or_path, None)
    if isinstance(source, Trace):
        require_well_formed(source, "trace")
        trace = _as_it_is(source, "trace", reading)
    elif files := chakra_files(source):
        group_map = given.option("trace_groups", _path, None) if given.has_option("trace_groups") else None
        trace = read_chakra(files, group_map, reading)
        paths = list(files.by_rank.values())
        require_sound(trace, lambda rank: str(paths[rank]))
    elif given.has_option("trace_groups"):
        raise given.error("trace_groups", "only a Chakra trace names its groups; leave it out")
    elif _is_stored(source):
        trace = _as_it_is(stored.read_stored(source), str(source), reading)
    else:
        trace = read_text_trace(source, reading)
        require_sound(trace, lambda _: str(source))
    given.refuse_unread_params("this trace")
    return trace


def _as_it_is(trace: Trace, source: str, reading: Reading) -> Trace:
    reading.ranks_for(trace.ranks, source, can_scale=False)
    require_sound(trace, lambda rank: f"{source}: rank {rank}")
    return trace


def _trace_or_path(value: object) -> Trace | Path:
    """A cluster makes a job anew from its options, which then hold the trace itself."""
    return value if isinstance(value, Trace) else _path(value)


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ConfigError(f"expected a path, not {value!r:.60}")
    return Path(value)


def _is_stored(path: Path) -> bool:
    """It also names the kinds of file that are mistaken for traces."""
    if not path.is_file():
        # A pipe can be read only once, so it has to be text.
        return False
    try:
        with path.open("rb") as file:
            start = file.read(_BYTES_LOOKED_AT)
    except OSError:
        return False
    if stored.MARK in start:
        return True
    if start.startswith(GZIP_MAGIC):
        raise ConfigError(f"{path}: is compressed; unpack it, or if it is Chakra's call it PREFIX.0.et.gz")
    if start.lstrip().startswith((b"{", b"[")):
        raise ConfigError(f"{path}: is JSON; convert PyTorch's traces with chakra_converter, and name those")
    return False
