"""Streams and events, with CUDA's methods, in virtual time. `pytorch/timeline.py` has the model."""

from fabriclab.pytorch.streams.api import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    record_stream,
    set_stream,
    stream,
    synchronize,
)
from fabriclab.pytorch.streams.installing import install, running

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "install",
    "record_stream",
    "running",
    "set_stream",
    "stream",
    "synchronize",
]
