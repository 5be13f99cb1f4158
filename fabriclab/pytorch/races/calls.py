"""What a call reads and writes, and what waiting for it orders."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fabriclab.nodes.script.messages import POINT_TO_POINT
from fabriclab.pytorch.group import FabricGroup
from fabriclab.pytorch.races.checker import Checker, Use
from fabriclab.pytorch.races.futures import Futures
from fabriclab.pytorch.races.order import Clock, Kind, Lane
from fabriclab.pytorch.races.sites import Site, here
from fabriclab.pytorch.work import Work


def _is_only_read(name: str, *, is_root: bool) -> bool:
    """Whether a call leaves this rank's tensor as it is, though PyTorch lists it among the outputs."""
    if name == "broadcast":
        return is_root
    return name == "send" or (name in ("reduce", "gather") and not is_root)


class Calls:
    def __init__(self, checker: Checker, futures: Futures) -> None:
        self._checker = checker
        self._futures = futures
        # For each work, all that has ended once it has.
        self._ends: weakref.WeakKeyDictionary[Work, Clock] = weakref.WeakKeyDictionary()
        # The name and the line of each lane's last call.
        self._last: dict[Lane, tuple[str, Site]] = {}

    def install(self) -> None:
        self._checker.wrap(FabricGroup, "_start", self._start)
        self._checker.wrap(Work, "wait", self._wait)
        self._checker.wrap(Work, "_block", self._wait)
        self._checker.wrap(Work, "is_completed", self._is_completed)
        self._checker.wrap(Work, "get_future", self._get_future)
        # These wait only so that a future completes.
        self._checker.hide(Work, "_announce")
        self._checker.hide(Work, "_finish")

    def _start(
        self,
        start: Callable[..., Work],
        group: FabricGroup,
        name: str,
        parts: Sequence[Any],
        outputs: Sequence[Any],
        *rest: Any,
        **call: Any,
    ) -> Work:
        checker = self._checker
        order = checker.order
        uses = [Use(parts, writes=False)]
        if not _is_only_read(name, is_root=call.get("peer") == group.rank()):
            uses.append(Use(outputs, writes=True))
        with checker.lock:
            before = checker.lane_of().clock
            is_message = name in POINT_TO_POINT
            lane = order.spare(Kind.MESSAGE, before) if is_message else order.of_group(group._key)
            lane.learn(before)
            site = here()
            checker.note(lane, uses, site, name)
            end = dict(lane.clock)
        try:
            work = start(group, name, parts, outputs, *rest, **call)
        except Exception:
            # A call that was refused is not in flight.
            checker.wait(end)
            raise
        self._ends[work] = end
        self._last[lane] = name, site
        return work

    def _wait(self, wait: Callable[..., bool], work: Work, *args: Any, **kwargs: Any) -> bool:
        try:
            result = wait(work, *args, **kwargs)
        except Exception:
            # A call that has failed is over, and one that has only timed out is not.
            if work.has_ended:
                self._checker.stop_the_host(self._ends[work])
            raise
        # As under NCCL, a barrier and a wait with a timeout hold the host, and other waits only their stream.
        if work.name == "barrier" or any((*args, *kwargs.values())):
            self._checker.stop_the_host(self._ends[work])
        else:
            self._checker.wait(self._ends[work])
        return result

    def _is_completed(self, is_completed: Callable[[Work], bool], work: Work) -> bool:
        if has_ended := is_completed(work):
            self._checker.stop_the_host(self._ends[work])
        return has_ended

    def _get_future(self, get_future: Callable[[Work], Any], work: Work) -> Any:
        future = get_future(work)
        self._futures.promise(future, self._ends[work])
        # If the caller's code does not name the method, it is DDP that has called it from C++.
        if "get_future" not in sys._getframe(Checker.FRAMES_OF_A_WRAP).f_code.co_names:
            self._futures.leave_to_ddp(future)
        return future

    def warn_of_the_unawaited(self) -> None:
        awaited = self._checker.order.awaited
        for lane, (name, site) in list(self._last.items()):
            if awaited.get(lane, 0) < lane.count and not site.is_intended:
                self._checker.report(
                    f"nothing waits for the {name} at {site.file}:{site.line}, "
                    "so a real job could exit before it has ended"
                )
