"""Keeps a rank's accesses to each storage, and judges every new one against them.

Accesses are kept by storage and not by address, so memory that is freed and used again starts afresh. They
are kept by lane too, oldest first. Most are on the lane of the new access or known to come before it, and
those are never looked at.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from fabriclab.model.races import Race
from fabriclab.pytorch.gpu.devices import HOST
from fabriclab.pytorch.gpu.places import place_of
from fabriclab.pytorch.races import wording
from fabriclab.pytorch.races.order import Clock, Kind, Lane, Order
from fabriclab.pytorch.races.regions import Region, with_memory
from fabriclab.pytorch.races.sites import Site
from fabriclab.pytorch.races.wording import Access
from fabriclab.pytorch.streams import current_stream, default_stream
from fabriclab.pytorch.xpu_connection import XpuConnection

# For each storage and lane. An access stands for the earlier ones from its line to the same bytes.
_MOST_KEPT = 1024

_History = dict[Lane, dict[tuple[Site, Region, bool], Access]]


class Use(NamedTuple):
    """What an operator or a call does with a tensor, or with a list of them."""

    tensors: Any
    writes: bool
    # For an operator that picks elements by index, this gives the byte at which each begins.
    picks: Callable[[], Any] | None = None


class _ThreadState(threading.local):
    is_hidden = False
    # The lane of the future's callback that is running, and the stream on which that began.
    callback: tuple[Lane, Any] | None = None


class Checker:
    # Counted from an `around` of `wrap`, this frame is the caller's.
    FRAMES_OF_A_WRAP = 2

    def __init__(self, xpu: XpuConnection) -> None:
        self.order = Order(default_stream())
        self.thread = _ThreadState()
        self.lock = threading.RLock()
        self._xpu = xpu
        self._histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
        # Two storages can have bytes in common if numpy has lent or borrowed those, which fixes their size.
        # These are the ones among them that a call or a side stream has used, since a data set may have many.
        self._shared: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reported: set[frozenset[Site]] = set()

    @property
    def is_hidden(self) -> bool:
        """Whether it is fabriclab that is at work. What that touches or waits for does not count."""
        return torch.compiler.is_compiling() or self.thread.is_hidden or self._xpu.timeline.is_catching_up

    def lane_of(self, stream: Any = None) -> Lane:
        """That of the current stream, unless one is given."""
        stream = stream or current_stream()
        if self.thread.callback and self.thread.callback[1] is stream:
            return self.thread.callback[0]
        return self.order.of_stream(stream)

    def note(self, lane: Lane, uses: list[Use], site: Site, call: str = "") -> None:
        """The uses are the lane's next thing, which is an operator unless `call` names it."""
        with self.lock:
            self.order.advance(lane)
            if site.is_intended:
                return
            is_backward = torch._C._current_graph_task_id() != -1
            for use in uses:
                name = call or ("write" if use.writes else "read")
                for tensor in with_memory(use.tensors):
                    access = Access(
                        lane, lane.count, name, site, Region.of(tensor), use.writes, tensor.dtype, is_backward
                    )
                    self._add(tensor, access, use.picks)

    def wait(self, clock: Clock, stream: Any = None) -> None:
        with self.lock:
            self.order.wait(self.lane_of(stream), clock)

    def stop_the_host(self, clock: Clock | None = None) -> None:
        """The script goes on only after all of `clock`, which by default is the current stream's."""
        with self.lock:
            clock = dict(self.lane_of().clock) if clock is None else clock
            if self.thread.callback:
                # When a callback runs is a matter of timing, so the script may conclude nothing from it.
                self.order.wait(self.thread.callback[0], clock)
            else:
                self.order.wait_on_the_host(clock)

    @contextlib.contextmanager
    def hiding(self, is_hidden: bool = True) -> Iterator[None]:
        before = self.thread.is_hidden
        self.thread.is_hidden = is_hidden
        try:
            yield
        finally:
            self.thread.is_hidden = before

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method and then its arguments, whenever the script or a library calls it."""
        method = getattr(owner, name)

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self.is_hidden:
                return method(*args, **kwargs)
            with self.hiding():
                return around(method, *args, **kwargs)

        setattr(owner, name, wrapped)

    def hide(self, owner: Any, name: str) -> None:
        self.wrap(owner, name, lambda method, *args: method(*args))

    def free(self, storage: Any, site: Site) -> None:
        """It races only with calls that nothing has waited for, since `record_stream` may cover the rest."""
        with self.lock:
            history = self._histories.pop(storage, {})
            if self.is_hidden or site.is_intended:
                return
            own = self.lane_of()
            for lane, kept in history.items():
                for earlier in kept.values():
                    if lane.is_of_calls and not self._is_awaited(earlier):
                        freeing = earlier._replace(lane=own, name="write", site=site, writes=True)
                        if not self._is_reported(earlier, freeing):
                            self._report_race(earlier, freeing, storage)

    def _add(self, tensor: Any, access: Access, picks: Callable[[], Any] | None) -> None:
        storage = tensor.untyped_storage()
        history = self._histories.setdefault(storage, {})
        for earlier in self._unordered(storage, access):
            if self._is_reported(earlier, access) or not earlier.region.overlaps(access.region):
                continue
            if picks and not earlier.region.holds_any(picks(), access.region.item):
                continue
            if not self._was_made_by_the_host(earlier, tensor):
                self._report_race(earlier, access, storage)
        # Which elements an index picked is not kept, and the whole tensor would give false alarms.
        if picks:
            return
        if access.lane is not self.order.default and not storage.resizable():
            self._shared.add(storage)
        kept = history.setdefault(access.lane, {})
        key = access.site, access.region, access.writes
        kept.pop(key, None)
        kept[key] = access
        if len(kept) > _MOST_KEPT:
            del kept[next(iter(kept))]

    def _is_awaited(self, access: Access) -> bool:
        return self.order.awaited.get(access.lane, 0) >= access.place

    def _is_reported(self, first: Access, second: Access) -> bool:
        return frozenset((first.site, second.site)) in self._reported

    def _report_race(self, first: Access, second: Access, storage: Any) -> None:
        self._reported.add(frozenset((first.site, second.site)))
        rank = self._xpu.launch.rank
        self.report(wording.race(first, second, rank, storage.nbytes(), is_awaited=self._is_awaited(first)))

    def _was_made_by_the_host(self, access: Access, tensor: Any) -> bool:
        """Beside a GPU, the host works on its own tensors at once, and no stream is involved.

        What a backward pass has made is on the GPU, though it may bear no mark of that.
        """
        if not self._xpu.launch.gpus or access.lane.kind is not Kind.STREAM or access.is_in_backward:
            return False
        return place_of(tensor) == HOST

    def _unordered(self, storage: Any, access: Access) -> Iterator[Access]:
        """The earlier accesses that would race with this one if they had bytes in common."""
        clock = access.lane.clock
        for history, shift in self._histories_of(storage):
            for lane, kept in history.items():
                known = clock.get(lane, 0)
                for earlier in reversed(kept.values()):
                    if earlier.place <= known:
                        break
                    if earlier.writes or access.writes:
                        yield earlier._replace(region=earlier.region.moved(shift))

    def _histories_of(self, storage: Any) -> Iterator[tuple[_History, int]]:
        """Its own, and those of other storages on its memory, with how much later each of them starts."""
        yield self._histories[storage], 0
        if storage.resizable():
            return
        for other in self._shared:
            shift = other.data_ptr() - storage.data_ptr()
            if other is not storage and -other.nbytes() < shift < storage.nbytes():
                yield self._histories.get(other, {}), shift

    def report(self, finding: Race | str) -> None:
        """A race or a warning. It goes into a file at once, so that it outlasts a process that then dies."""
        if self._xpu.is_ours:
            with Path(self._xpu.launch.races).open("ab") as file:
                file.write(msgspec.json.encode(finding) + b"\n")
