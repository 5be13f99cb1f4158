"""The memory that tasks have yet to read or write.

Whatever touches such memory has to come after them. So results are always those of the script's own order,
whichever streams it uses, and even where it leaves out a wait that a GPU would need.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fabriclab.pytorch.blank.memory import is_blank
from fabriclab.pytorch.timeline import Task, Timeline


class _Access(NamedTuple):
    # Bytes of a storage.
    span: range
    is_write: bool
    task: Task
    # While this is held, no other storage can get its key.
    storage: Any


def is_plain(tensor: Any) -> bool:
    """Whether it is one stretch of memory, and neither sparse nor a wrapper such as a DTensor."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
    )


def is_watched(tensor: Any) -> bool:
    """Whether we would see every use of its memory, which is what allows work on it to be put off.

    A numpy array or a buffer that shares the memory is read and written unseen. PyTorch marks such a
    storage as one that cannot be resized. A blank has that mark too, but no data to get wrong.
    """
    return is_plain(tensor) and (tensor.untyped_storage().resizable() or is_blank(tensor))


def storage_key(tensor: Any) -> int:
    return int(torch._C._storage_id(tensor))


def _span(tensor: Any) -> range:
    if not tensor.numel():
        return range(0)
    first = tensor.storage_offset()
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


class Accesses:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._by_storage: dict[int, list[_Access]] = {}
        self._pruned_at = (0, 0)

    def __bool__(self) -> bool:
        state = (self._timeline.ends, len(self._timeline.raised))
        if self._by_storage and state != self._pruned_at:
            with self._timeline.lock:
                self._pruned_at = state
                kept = {key: list(filter(self._matters, each)) for key, each in self._by_storage.items()}
                self._by_storage = {key: each for key, each in kept.items() if each}
        return bool(self._by_storage)

    def _matters(self, access: _Access) -> bool:
        """What a failed task should have written must not be read before the script has heard of that."""
        task = access.task
        if task.end_ps is None:
            return True
        return access.is_write and task.error is not None and task.error not in self._timeline.raised

    def add(self, task: Task, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> None:
        with self._timeline.lock:
            for tensors, is_write in ((reads, False), (writes, True)):
                for tensor in tensors:
                    access = _Access(_span(tensor), is_write, task, tensor.untyped_storage())
                    if self._matters(access):
                        self._by_storage.setdefault(storage_key(tensor), []).append(access)

    def before(self, reads: Iterable[Any] = (), writes: Iterable[Any] = ()) -> list[Task]:
        """The tasks that have to end before these tensors are read and written."""
        tasks: list[Task] = []
        if not self:
            return tasks
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in filter(is_plain, tensors):
                if accesses := self._by_storage.get(storage_key(tensor)):
                    span = _span(tensor)
                    tasks += [
                        each.task
                        for each in accesses
                        if (is_write or each.is_write)
                        and max(span.start, each.span.start) < min(span.stop, each.span.stop)
                    ]
        return tasks

    def of_storage(self, key: int) -> list[Task]:
        return [each.task for each in self._by_storage.get(key, [])] if self else []

    def all(self) -> list[Task]:
        return [each.task for accesses in self._by_storage.values() for each in accesses] if self else []
