"""Streams and events, with CUDA's methods, in virtual time."""

from fabriclab.pytorch.streams.api import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    install,
    record_stream,
    set_stream,
    stream,
    synchronize,
)

__all__ = [
    "Event",
    "Stream",
    "StreamContext",
    "current_stream",
    "default_stream",
    "install",
    "record_stream",
    "set_stream",
    "stream",
    "synchronize",
]
