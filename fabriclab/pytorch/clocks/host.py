"""A rank's requests to what its host shares with the others. `orchestrator.run.script_hosts` answers them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

from fabriclab.core.units import MAX_TIME, US
from fabriclab.nodes.script.messages import HOST, Done
from fabriclab.pytorch.clocks.clock import ScriptClock
from fabriclab.pytorch.clocks.helpers import is_main_thread
from fabriclab.pytorch.xpu_connection import XpuConnection


def in_ps(timeout: timedelta) -> int:
    return min(timeout // timedelta(microseconds=1) * US, MAX_TIME)


class Host:
    def __init__(self, xpu: XpuConnection) -> None:
        self.xpu = xpu
        self.clock = ScriptClock(xpu)

    def ask(
        self, op: str, store: str = "", words: Sequence[bytes] = (), timeout_ps: int | None = None
    ) -> Done:
        answers: list[Done] = []
        has_ended = threading.Event()

        def take(done: Done) -> Callable[[], None]:
            answers.append(done)
            return has_ended.set

        self.clock.catch_up()
        number = self.xpu.start(
            take, name=HOST, op=op, group=store, ranks=(), parts=list(words), timeout_ps=timeout_ps
        )
        if is_main_thread():
            self.xpu.wait([number])
        else:
            self.clock.helpers.wait_in_thread(number, has_ended)
        return answers[0]

    def tell(self, op: str, store: str = "", words: Sequence[bytes] = (), tag: int = 0) -> None:
        """It goes with the rank's next turn, and nothing waits for it."""
        if self.clock.is_in_use:
            self.xpu.start(
                lambda _: lambda: None, name=HOST, op=op, group=store, ranks=(), parts=list(words), tag=tag
            )
