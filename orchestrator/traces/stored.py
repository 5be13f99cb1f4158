"""The form in which a run folder keeps a trace: its graphs as JSON, as they were run."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.model.trace import Trace
from fabriclab.orchestrator.files.text import read_bytes
from fabriclab.orchestrator.traces.soundness import require_well_formed

MARK = b'"fabriclab_trace"'
_MAX_BYTES = 2**30


class _Stored(msgspec.Struct):
    # The version of this form.
    fabriclab_trace: Literal[1]
    trace: Trace


def as_stored(trace: Trace) -> bytes:
    return msgspec.json.encode(_Stored(1, trace))


def read_stored(path: Path) -> Trace:
    try:
        trace = msgspec.json.decode(read_bytes(path, _MAX_BYTES), type=_Stored).trace
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: is damaged: {error!s:.200}; make it again from its own files") from None
    require_well_formed(trace, str(path))
    return trace
