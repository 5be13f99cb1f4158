"""What streams and events order, as CUDA's do."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fabriclab.pytorch.gpu.mode import _SPECIAL
from fabriclab.pytorch.gpu.places import place_of
from fabriclab.pytorch.races.checker import Checker
from fabriclab.pytorch.races.order import Clock
from fabriclab.pytorch.streams import Event, Stream, synchronize


class Events:
    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._recorded: weakref.WeakKeyDictionary[Event, Clock] = weakref.WeakKeyDictionary()

    def install(self, *, as_gpu: bool) -> None:
        checker = self._checker
        checker.wrap(Event, "record", self._record)
        checker.wrap(Stream, "record_event", self._record_event)
        checker.wrap(Event, "wait", self._wait)
        checker.wrap(Stream, "wait_event", self._wait_event)
        checker.wrap(Stream, "wait_stream", self._wait_stream)
        for kind in (Event, Stream):
            checker.wrap(kind, "synchronize", self._wait_on_the_host)
            checker.wrap(kind, "query", self._wait_on_the_host)
        checker.wrap(torch.cpu, "synchronize", self._synchronize_streams)
        if as_gpu:
            for module in (torch.cuda, torch.accelerator):
                checker.wrap(module, "synchronize", self._synchronize_all)
            for method in (torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu):
                _SPECIAL[method] = self._stopping_for_a_move(_SPECIAL[method])

    def _synchronize_streams(self, wait: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """As under gloo, it leaves calls in flight."""
        wait(*args, **kwargs)
        self._checker.stop_the_host(self._checker.order.of_all_streams())

    def _synchronize_all(self, _: Callable[..., None], device: Any = None) -> None:
        synchronize(device)
        self._checker.stop_the_host(dict(self._checker.order.started))

    def _stopping_for_a_move(self, move: Callable[..., Any]) -> Callable[..., Any]:
        """The host waits for a copy to or from a GPU, unless that is `non_blocking`."""

        @functools.wraps(move)
        def move_and_wait(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            moved = move(tensor, *args, **kwargs)
            is_blocking = not (kwargs.get("non_blocking") or any(each is True for each in args))
            if not self._checker.is_hidden and is_blocking and place_of(moved) != place_of(tensor):
                self._checker.stop_the_host()
            return moved

        return move_and_wait

    def _record(self, record: Callable[..., None], event: Event, stream: Stream | None = None) -> None:
        record(event, stream)
        self._recorded[event] = dict(self._checker.lane_of(stream).clock)

    def _record_event(
        self, record: Callable[..., Event], stream: Stream, event: Event | None = None
    ) -> Event:
        recorded = record(stream, event)
        self._recorded[recorded] = dict(self._checker.lane_of(stream).clock)
        return recorded

    def _wait(self, wait: Callable[..., None], event: Event, stream: Stream | None = None) -> None:
        wait(event, stream)
        self._checker.wait(self._recorded.get(event, {}), stream)

    def _wait_event(self, wait: Callable[..., None], stream: Stream, event: Event) -> None:
        wait(stream, event)
        self._checker.wait(self._recorded.get(event, {}), stream)

    def _wait_stream(self, wait: Callable[..., None], waiter: Stream, stream: Stream) -> None:
        wait(waiter, stream)
        self._checker.wait(dict(self._checker.lane_of(stream).clock), waiter)

    def _wait_on_the_host(self, wait: Callable[[Any], bool | None], awaited: Event | Stream) -> bool | None:
        """A `query` that says no has waited for nothing."""
        answer = wait(awaited)
        if answer is not False:
            if isinstance(awaited, Event):
                self._checker.stop_the_host(self._recorded.get(awaited, {}))
            else:
                self._checker.stop_the_host(dict(self._checker.lane_of(awaited).clock))
        return answer
