"""Puts a rank's calls and waits on its streams, and has the script stand still where it must."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fabriclab.nodes.script.messages import POINT_TO_POINT
from fabriclab.pytorch.streams.accesses import Accesses, is_plain, is_watched
from fabriclab.pytorch.timeline import Lane, Task
from fabriclab.pytorch.xpu_connection import XpuConnection

Parts = Sequence[Sequence[Any]]


class Outgoing(NamedTuple):
    """What a call sends."""

    parts: Parts
    # Gives those fields of the call that hold the parts' data.
    read: Callable[[Parts], dict[str, Any]]
    # The ends of earlier calls that write into the parts.
    writers: list[Task]


class Scheduler:
    def __init__(self, xpu: XpuConnection) -> None:
        self.xpu = xpu
        self.timeline = xpu.timeline
        self.accesses = Accesses(self.timeline)
        # The dispatch mode that defers operators.
        self.mode: Any = None
        # True while an operator runs that touches no data after its wait, and so needs no mode.
        self.is_in_bare_wait = False
        self.is_on = True
        # The ends of the calls in flight, by number.
        self.calls: dict[int, Task] = {}
        # By group: the ends of its calls that are in flight, or have failed.
        self._open: dict[str, dict[int, Task]] = defaultdict(dict)
        self._streams: list[weakref.ref[Lane]] = []
        self._orders: dict[tuple[Any, ...], Lane] = defaultdict(Lane)

    def new_lane(self) -> Lane:
        lane = Lane()
        self._streams.append(weakref.ref(lane, self._streams.remove))
        return lane

    @property
    def has_side_streams(self) -> bool:
        """Where this is false, every stream is the default stream. Only the main thread has our modes."""
        return self.is_on and threading.current_thread() is threading.main_thread()

    @property
    def side(self) -> Lane | None:
        return self.timeline.side if self.has_side_streams else None

    def switch(self, lane: Lane | None) -> None:
        if self.has_side_streams:
            self.timeline.charge()
            self.timeline.side = lane
        elif lane is not None:
            self.wait([lane.last])

    def turn_off(self) -> None:
        """From now on, a stream that has to wait makes the script wait."""
        self.drain()
        self.timeline.side = None
        self.is_on = False

    def mark(self, lane: Lane | None) -> Task:
        """A task that ends when all that is now on this stream has."""
        now_ps = self.timeline.now_ps
        if lane is None or not self.has_side_streams:
            return Task(now_ps, end_ps=now_ps)
        return self.timeline.append(lane)

    def follow(self, lane: Lane | None, task: Task) -> None:
        """Has a stream wait for the task."""
        if lane is None or not self.has_side_streams:
            self.wait([task])
        else:
            self.timeline.charge()
            self.timeline.append(lane, [task])

    def wait(self, tasks: Iterable[Task], *, with_host: bool = False) -> None:
        """The script stands still until the tasks have ended, and gets the error if one has failed."""
        for task in tasks:
            self.xpu.wait_for(task)
            self.timeline.reach(task.end_ps or 0, with_host=with_host)
            if task.error is not None:
                self.note_raised(task.error)
                raise task.error

    def note_raised(self, error: Exception) -> None:
        self.timeline.raised.add(error)
        self.xpu.has_heard_of_a_failure = True

    def wait_for_values(self, reads: Sequence[Any], writes: Sequence[Any] = ()) -> None:
        """The host needs what is in these tensors, so it also waits for the current stream."""
        if self.timeline.is_catching_up:
            return
        is_visible = all(map(is_plain, [*reads, *writes]))
        tasks = self.accesses.before(reads, writes) if is_visible else self.accesses.all()
        if self.has_side_streams:
            self.wait([*tasks, self.mark(self.side)], with_host=True)
        else:
            self.wait(tasks)

    def drain(self) -> None:
        """Waits for every stream, including those that the script has dropped."""
        lanes = [lane for reference in self._streams.copy() if (lane := reference())]
        self.wait([*map(self.mark, [None, *lanes]), *self.accesses.all()], with_host=True)

    def start_call(
        self, on_done: Any, outgoing: Outgoing, outputs: Sequence[Any], call: dict[str, Any]
    ) -> Task:
        """Starts a call when its stream and its data are ready. Gives the task that is its end."""
        parts = outgoing.parts
        inputs = [tensor for part in parts for tensor in part]
        if not all(map(is_plain, [*inputs, *outputs])):
            self.wait([*self.accesses.all(), *outgoing.writers])
        writers = [*self.accesses.before(reads=inputs), *outgoing.writers]
        is_held = any(task.end_ps is None for task in writers)
        if is_held:
            # The script may give its own tensors other data or shapes before these are read.
            parts = [[tensor.detach() for tensor in part] for part in parts]
        data = {} if is_held else outgoing.read(parts)
        after = [*writers, *self.accesses.before(writes=outputs), self.mark(self.side)]
        end = Task(0, number=self.xpu.reserve(on_done))

        def release(task: Task) -> int:
            assert end.number is not None
            fields = data
            task.error = task.error or end.error
            if is_held and task.error is None:
                try:
                    fields = outgoing.read(parts)
                except Exception as error:
                    task.error = error
            # Nothing is sent that a failed task should have written, nor any call that would take its place.
            end.error = task.error
            self.xpu.release(end.number, task.start_ps, is_void=task.error is not None, **call, **fields)
            return task.start_ps

        with self.timeline.lock:
            assert end.number is not None
            self.calls[end.number] = self._open[call["group"]][end.number] = end
            start = self.timeline.append(self._orders[_order_of(call)], after, release)
            if start.end_ps is None:
                self.xpu.owe(start)
            if is_held:
                self.accesses.add(start, reads=inputs)
        return end

    def end_call(self, group: str, end: Task, error: Exception | None) -> None:
        assert end.number is not None
        if self.calls.pop(end.number, None) is None:
            return
        end.error = end.error or error
        if end.error is None:
            self._open[group].pop(end.number, None)
        self.timeline.end(end, self.xpu.heard_ps)

    def close_group(self, group: str, error: Exception) -> None:
        """The script destroys a group, so what its streams wait for there has to end.

        After a failure that may never happen. Such calls then fail with `error`, and the streams work again.
        """
        ends = list(self._open.pop(group, {}).values())
        if not self.xpu.has_heard_of_a_failure:
            promised = set(self.accesses.all())
            for end in ends:
                if end.dependents or end in promised:
                    self.xpu.wait_for(end)
            self.xpu.wait_for(self._orders[(group,)].last)
            return
        self.timeline.charge()
        with self.timeline.lock, self.timeline.catching_up():
            for end in ends:
                self.end_call(group, end, error)
                if end.error is not None:
                    self.timeline.raised.add(end.error)

    def wait_on_stream(self, end: Task, outputs: Sequence[Any]) -> bool:
        """Has the current stream wait for a call. False if the script has to wait as well."""
        side = self.side
        if side is None or end.error is not None:
            return False
        sees_operators = self.is_in_bare_wait or self.mode in _get_current_dispatch_mode_stack()
        if not sees_operators or not all(map(is_watched, outputs)):
            return False
        self.follow(side, end)
        self.accesses.add(end, writes=outputs)
        return True


def _order_of(call: dict[str, Any]) -> tuple[Any, ...]:
    """Calls with the same key must start in the script's order, or the ranks would pair them wrongly."""
    if call["name"] in POINT_TO_POINT:
        return call["group"], call["name"], call["peer"]
    return (call["group"],)


_scheduler: Scheduler


def start_scheduler(xpu: XpuConnection) -> Scheduler:
    global _scheduler
    _scheduler = Scheduler(xpu)
    return _scheduler


def scheduler() -> Scheduler:
    return _scheduler
