"""A barrier that names the ranks which are late. As in gloo, all report to rank 0, which then answers."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from fabriclab.pytorch.overloads import call_timeout
from fabriclab.pytorch.work import CallFailed

# No script's tags come near this one.
_FIRST_TAG = 2**40
# Rank 0's answer is this long if the barrier has failed, and otherwise empty.
_FAILED_BYTES = 1


def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    """Stands for PyTorch's function, which takes no backend but gloo."""
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group("monitored_barrier")
        return
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    (group or c10d._get_default_group()).monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)


class MonitoredBarrier:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._tag = _FIRST_TAG

    def __call__(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        if timeout is None:
            timeout = self._group.options._timeout
        c10d._check_valid_timeout(timeout)
        self._tag += 1
        if self._group.rank() == 0:
            self._take_roll(timeout, wait_all_ranks)
        else:
            self._report()

    def _send(self, peer: int, length: int = 0) -> Any:
        return self._group.send([torch.zeros(length, dtype=torch.uint8)], peer, self._tag)

    def _receive(self, peer: int, parts: list[Any]) -> Any:
        work = self._group._start("recv", [], [], parts.extend, peer=peer, tag=self._tag)
        work.start_timeout()
        return work

    def _take_roll(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        others = range(1, self._group.size())
        within = f"in {timeout // timedelta(milliseconds=1)} ms"
        if others and timeout <= timedelta(0):
            self._answer(others, _FAILED_BYTES)
            raise CallFailed(f"Rank 0 timed out in monitoredBarrier after {within.removeprefix('in ')}")
        token = call_timeout.set(timeout)
        try:
            reports = {rank: self._receive(rank, []) for rank in others}
        finally:
            call_timeout.reset(token)
        errors = {rank: error for rank, work in reports.items() if (error := _error_of(work))}
        answers = self._answer(others, _FAILED_BYTES if errors else 0)
        if not errors:
            for work in answers:
                work._block()
            return
        first = min(errors)
        late = f"Ranks {', '.join(map(str, errors))}" if wait_all_ranks else f"Rank {first}"
        raise CallFailed(f"{late} failed to pass monitoredBarrier {within}: {errors[first]}")

    def _answer(self, ranks: range, length: int) -> list[Any]:
        return [self._send(rank, length) for rank in ranks]

    def _report(self) -> None:
        answer: list[Any] = []
        works = self._send(0), self._receive(0, answer)
        errors = [error for work in works if (error := _error_of(work))]
        if errors or len(answer[0]):
            raise CallFailed(
                f"Rank {self._group.rank()} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank 0: {errors[0] if errors else 'some rank came too late'}"
            )


def _error_of(work: Any) -> CallFailed | None:
    try:
        work._block()
    except CallFailed as error:
        return error
    return None
