"""What a script sees of streams and events."""

from __future__ import annotations

import itertools
from typing import Any, Self

import torch

from fabriclab.core.units import MS
from fabriclab.pytorch.xpu_connection import XpuConnection

_xpu: XpuConnection
_numbers = itertools.count()


class Stream:
    device = torch.device("cpu")
    device_index = 0

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.priority = priority
        self.stream_id = self.cuda_stream = next(_numbers)
        self._contexts: list[StreamContext] = []

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def __enter__(self) -> Self:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.pop().__exit__()


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._time_ps = 0

    def record(self, stream: Stream | None = None) -> None:
        self._time_ps = _xpu.now_ps

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._time_ps - self._time_ps) / MS


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._before = current_stream()
        set_stream(self.stream or self._before)

    def __exit__(self, *_: object) -> None:
        set_stream(self._before)


_default = _current = Stream()


def current_stream(device: Any = None) -> Stream:
    return _current


def default_stream(device: Any = None) -> Stream:
    return _default


def set_stream(stream: Stream) -> None:
    global _current
    _current = stream


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def synchronize(device: Any = None) -> None:
    pass


def record_stream(tensor: Any, stream: Stream) -> None:
    """`Tensor.record_stream`."""


def install(xpu: XpuConnection) -> None:
    global _xpu
    _xpu = xpu
