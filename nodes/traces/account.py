"""What a rank has run of a trace, and how long it computed and waited."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from fabriclab.model.trace import Op, OpKind, Trace
from fabriclab.numerics.dtypes import Array

Time = float | Array


class _Busy:
    """The time during which at least one of some operations is under way."""

    def __init__(self) -> None:
        self.total: Time = 0
        self._under_way = 0
        self._since: Time = 0
        self._until: Time = 0

    def start(self, time: Time) -> None:
        if not self._under_way:
            self._since = np.maximum(time, self._until)
        self._under_way += 1

    def end(self, time: Time) -> None:
        self._until = np.maximum(time, self._until)
        self._under_way -= 1
        if not self._under_way:
            self.total = self.total + np.maximum(0, self._until - self._since)


class Account:
    def __init__(self, trace: Trace) -> None:
        self.passes = 0
        self._communicators = trace.communicators
        self._computing = _Busy()
        self._computing_or_waiting = _Busy()
        self._bubble = _Busy()
        # These three are by collective and communicator. Only a shift's sends and receives have one.
        self._calls: Counter[tuple[str, str]] = Counter()
        self._sizes: Counter[tuple[str, str]] = Counter()
        self._buffers: Counter[tuple[str, str]] = Counter()

    def start(self, op: Op, time: Time) -> None:
        for busy in self._busy_with(op):
            busy.start(time)

    def end(self, op: Op, time: Time) -> None:
        for busy in self._busy_with(op):
            busy.end(time)
        if op.kind is OpKind.COLLECTIVE:
            self._count(op, op.collective, self._communicators[op.communicator].name)
        elif op.kind is OpKind.SHIFT:
            self._count(op, OpKind.SEND.value, self._communicators[op.communicator].name)
            self._count(op, OpKind.RECV.value, self._communicators[op.communicator].name)
        elif op.kind in (OpKind.SEND, OpKind.RECV):
            self._count(op, op.kind.value, "")

    def _count(self, op: Op, collective: str, communicator: str) -> None:
        key = (collective, communicator)
        self._calls[key] += 1
        self._sizes[key] += op.size
        self._buffers[key] += op.buffer

    def _busy_with(self, op: Op) -> tuple[_Busy, ...]:
        if op.kind is OpKind.COMPUTE:
            return self._computing, self._computing_or_waiting
        if op.kind is OpKind.BUBBLE:
            return (self._bubble,)
        return () if op.kind is OpKind.HOST else (self._computing_or_waiting,)

    def returned(self) -> dict[str, Any]:
        """What a rank returns: its figures for one pass. Ranks that share a graph give their mean times."""
        passes = self.passes
        computing = self._computing.total / passes
        exposed = np.maximum(0, self._computing_or_waiting.total / passes - computing)
        return {
            "passes": passes,
            "computing": round(float(np.mean(computing))),
            "exposed": round(float(np.mean(exposed))),
            "most_exposed": round(float(np.max(exposed))),
            "bubble": round(float(np.mean(self._bubble.total / passes))),
            "calls": [
                [*key, calls // passes, self._sizes[key] // passes, self._buffers[key] // passes]
                for key, calls in sorted(self._calls.items())
            ],
        }
