"""A call in progress, as PyTorch holds it."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fabriclab.core.units import MAX_TIME, MS, US
from fabriclab.nodes.script.messages import HOST, POINT_TO_POINT, Done
from fabriclab.pytorch.streams.scheduler import Outgoing, scheduler
from fabriclab.pytorch.xpu_connection import XpuConnection

T = TypeVar("T")
# The script's own `done` lets time pass, and this one does not.
_is_done = torch._C.Future.done
# With one of these on the stack, a future may be DDP's.
_FILES_AROUND_DDP = "torch/nn/parallel/distributed.py", "torch/autograd/graph.py"


class CallFailed(dist.DistBackendError):
    """A RuntimeError, as gloo's and NCCL's are. `failed_call` is None unless the fabric itself failed it."""

    failed_call: int | None = None


def untraced(kind: type[T]) -> type[T]:
    """torch.compile would follow a call into these methods, as it cannot into a backend in C++."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and not name.startswith("__"):
            setattr(kind, name, torch._disable_dynamo(method))
    return kind


@untraced
class Work(dist.Work):
    def __init__(
        self,
        xpu: XpuConnection,
        outputs: list[Any],
        deliver: Callable[[list[Any]], None],
        outgoing: Outgoing,
        **call: Any,
    ) -> None:
        """`deliver` writes the parts that have arrived into `outputs`."""
        super().__init__()
        self.outputs = outputs
        self.name = call["name"]
        self._group = call["group"]
        self.has_ended = False
        self._xpu = xpu
        self._deliver = deliver
        self._error: Exception | None = None
        self._source: int | None = None
        self._future: Any = None
        self._poll = US
        self._is_timed = self.name not in POINT_TO_POINT
        with xpu.timeline.lock:
            self.end = scheduler().start_call(self._take, outgoing, outputs, call)
        assert self.end.number is not None
        self._number = self.end.number

    def _take(self, done: Done) -> Callable[[], None]:
        self.has_ended = True
        self._source = done.source
        if self.end.error:
            self._error = self.end.error
        elif done.error:
            self._error = CallFailed(done.error)
            self._error.failed_call = done.number
        else:
            self._deliver(done.parts)
        scheduler().end_call(self._group, self.end, self._error)
        return self._announce

    def _announce(self) -> None:
        if self._future is not None and not _is_done(self._future):
            self._future.set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a side stream only that stream waits, unless there is a timeout, or this is a barrier."""
        if not timeout:
            self.start_timeout()
        if not timeout and self.name != "barrier" and scheduler().wait_on_stream(self.end, self.outputs):
            return True
        return self._block(timeout)

    def start_timeout(self) -> None:
        """The group's timeout holds for a send or a recv only from when it is waited for."""
        if not self._is_timed and not self.has_ended:
            self._is_timed = True
            self._xpu.start(
                lambda _: lambda: None, name=HOST, op="await", group="", ranks=(), tag=self._number
            )

    def _block(self, timeout: timedelta | None = None) -> bool:
        """The script itself waits. The timeout is in virtual time."""
        timeout_ps = None
        if timeout:
            timeout_ps = min(round(timeout / timedelta(microseconds=1)) * US, MAX_TIME)
        self._xpu.wait([self._number], timeout_ps)
        if not self.has_ended:
            self._xpu.has_heard_of_a_failure = True
            raise CallFailed(f"{self.name} timed out after {timeout} of virtual time")
        if error := self.exception():
            raise error
        return True

    def is_completed(self) -> bool:
        """Each look takes longer than the last, so that a loop which polls gets somewhere."""
        self._xpu.wait([self._number], self._poll)
        self._poll = min(2 * self._poll, MS)
        return self.has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if self._error is not None:
            scheduler().note_raised(self._error)
        return self._error

    def result(self) -> list[Any]:
        return self.outputs

    def _source_rank(self) -> int | None:
        if self.end in scheduler().accesses.all():
            # Only a stream has waited so far.
            self._block()
        return self._source

    source_rank = _source_rank

    def get_future(self) -> Any:
        """DDP blocks on it in C++, where we could not see that, so by then it has to be complete."""
        if self._future is None:
            self._future = torch.futures.Future()
        # A future whose own value is an exception crashes DDP; one whose callback raises does not.
        future = self._future.then(lambda _: self.wait() and self.outputs)
        if self.has_ended:
            self._announce()
        elif torch._C._current_autograd_node() is not None:
            # The wait comes after the backward pass, which so overlaps the call, and before DDP's callback.
            torch.autograd.Variable._execution_engine.queue_callback(self._finish)
        elif self.name not in POINT_TO_POINT:
            if any(
                frame.f_code.co_filename.endswith(_FILES_AROUND_DDP)
                for frame, _ in traceback.walk_stack(None)
            ):
                self._xpu.wait([self._number])
            else:
                # Its callbacks must run, even if the script never waits.
                self._xpu.owe(self.end)
        return future

    def _finish(self) -> None:
        self.wait()
        self._block()


@untraced
class AllOf(dist.Work):
    """Several calls of one group, which end in order."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def result(self) -> list[Any]:
        return [output for work in self._works for output in work.outputs]

    def get_future(self) -> Any:
        futures = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(lambda _: self.wait() and self.result())


def make_futures_wait_on(xpu: XpuConnection) -> None:
    """A future that Python waits for may depend on calls that the xPU has yet to hear of."""
    block = torch._C.Future.wait
    poll_ps = US

    def wait(future: Any) -> Any:
        # Other threads may end calls meanwhile, so the list that is tested is the one that is waited for.
        while (numbers := list(xpu.pending)) and not _is_done(future):
            xpu.wait(numbers)
        return block(future)

    def done(future: Any) -> bool:
        """Each look that fails takes longer than the last, so that a loop which polls gets somewhere."""
        nonlocal poll_ps
        if (numbers := list(xpu.pending)) and not _is_done(future):
            xpu.wait(numbers, poll_ps)
            poll_ps = US if _is_done(future) else min(2 * poll_ps, MS)
        return bool(_is_done(future))

    torch._C.Future.wait = wait
    torch._C.Future.done = done
    torch.futures.wait_all = lambda futures: [each.wait() for each in futures]
