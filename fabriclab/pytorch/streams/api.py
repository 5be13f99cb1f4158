"""What a script sees of streams and events."""

from __future__ import annotations

import itertools
import threading
from typing import Any, Self

import torch

from fabriclab.core.units import MS, US
from fabriclab.pytorch.streams.deferring import start_deferring
from fabriclab.pytorch.streams.scheduler import scheduler
from fabriclab.pytorch.timeline import Lane, Task

_ids = itertools.count(1)


class _Polled:
    _poll_ps = US

    def _has_ended(self, task: Task) -> bool:
        """Each look that fails takes longer than the last, so that a loop which polls gets somewhere."""
        xpu = scheduler().xpu
        if task.end_ps is None:
            xpu.wait([task.call_to_wait_for()], self._poll_ps)
        elif task.end_ps > xpu.now_ps:
            xpu.timeline.reach(min(task.end_ps, xpu.now_ps + self._poll_ps), with_host=True)
        if task.end_ps is None or task.end_ps > xpu.now_ps:
            self._poll_ps = min(2 * self._poll_ps, MS)
            return False
        self._poll_ps = US
        scheduler().wait([task], with_host=True)
        return True


class Stream(_Polled):
    device = torch.device("cpu")
    device_index = 0

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self._begin(next(_ids), scheduler().new_lane())
        self.priority = priority
        start_deferring(scheduler())

    def _begin(self, number: int, lane: Lane | None) -> None:
        self.stream_id = self.cuda_stream = number
        self.priority = 0
        self._lane = lane
        self._contexts: list[StreamContext] = []

    def wait_event(self, event: Event) -> None:
        if event._task is not None:
            scheduler().follow(self._lane, event._task)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self._has_ended(scheduler().mark(self._lane))

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def __enter__(self) -> Self:
        self._contexts.append(StreamContext(self))
        self._contexts[-1].__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._contexts.pop().__exit__()

    def __repr__(self) -> str:
        return f"<Stream {self.stream_id}>"


class Event(_Polled):
    """As in CUDA, one that was never recorded has happened."""

    device = torch.device("cpu")

    def __init__(self, *flags: Any, enable_timing: bool = False, **_: Any) -> None:
        # CUDA's event takes `enable_timing` first, and `torch.Event` takes a device there.
        self.enable_timing = enable_timing or (bool(flags) and flags[0] is True)
        self._task: Task | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        scheduler().xpu.catch_up()
        self._task = scheduler().mark(stream._lane)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        return self._task is None or self._has_ended(self._task)

    def synchronize(self) -> None:
        if self._task is not None:
            scheduler().wait([self._task], with_host=True)

    def elapsed_time(self, end_event: Event) -> float:
        """In virtual milliseconds. It waits for both events."""
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("elapsed_time takes two events that were made with enable_timing=True")
        if self._task is None or end_event._task is None:
            raise ValueError("elapsed_time takes two events that have been recorded")
        self.synchronize()
        end_event.synchronize()
        return ((end_event._task.end_ps or 0) - (self._task.end_ps or 0)) / MS


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream

    def __enter__(self) -> None:
        self._before = current_stream()
        set_stream(self.stream or self._before)

    def __exit__(self, *_: object) -> None:
        set_stream(self._before)


_default = Stream.__new__(Stream)
_default._begin(0, None)


class _OfThread(threading.local):
    stream = _default


_current = _OfThread()


def current_stream(device: Any = None) -> Stream:
    return _current.stream


def default_stream(device: Any = None) -> Stream:
    return _default


def set_stream(stream: Stream) -> None:
    if stream is not _default:
        start_deferring(scheduler())
    scheduler().switch(stream._lane)
    _current.stream = stream


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def synchronize_streams(device: Any = None) -> None:
    """`torch.cpu.synchronize`, which leaves asynchronous calls alone, as it does under gloo."""
    scheduler().drain()


def synchronize(device: Any = None) -> None:
    """Waits for every stream and, as on a GPU, for every call in flight."""
    synchronize_streams()
    scheduler().wait(list(scheduler().calls.values()), with_host=True)


def record_stream(tensor: Any, stream: Stream) -> None:
    """`Tensor.record_stream`. There is nothing to do, since what is put off keeps its tensors alive."""
