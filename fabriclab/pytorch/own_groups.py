"""Groups that a script builds from a backend's class, so that it can replace them after a death.

torchft does this. It builds a `ProcessGroupGloo` on a store, and registers that in a bare `ProcessGroup`.
Here the class gives one of our groups instead, and the bare group hands its calls on to that.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from fabriclab.pytorch.children.sitecustomize import refuse
from fabriclab.pytorch.group import FabricGroup
from fabriclab.pytorch.worlds import Worlds
from fabriclab.pytorch.xpu_connection import XpuConnection


class _OwnGroup(FabricGroup):
    def _set_sequence_number_for_group(self) -> None:
        """Its calls are numbered from 0 already."""

    def eager_connect_single_device(self, device: Any) -> None:
        """Its ranks have met already."""


def serve_own_groups(xpu: XpuConnection, worlds: Worlds) -> None:
    gloo = dist.ProcessGroupGloo

    def build(
        kind: type,
        store: Any,
        rank: int,
        size: int,
        timeout: Any = dist.default_pg_timeout,
        options: Any = None,
    ) -> FabricGroup:
        """PyTorch's class takes either a timeout or options in the fourth place."""
        if kind is not gloo:
            refuse(
                f"{kind.__name__} extends ProcessGroupGloo, so it would not use the fabric; wrap one instead"
            )
        given = options or timeout
        timeout = given if isinstance(given, timedelta) else given._timeout
        ranks, key = worlds.meet_for_own_group(store, rank, size, timeout)
        about = SimpleNamespace(
            group_rank=rank,
            group_size=size,
            store=store,
            group_id=key,
            global_ranks_in_group=(),
            timeout=timeout,
        )
        return _OwnGroup(xpu, about, ranks, key)

    gloo.__new__ = staticmethod(build)
    # A device is a network interface of the host, and none is used.
    gloo.create_device = gloo.create_default_device = staticmethod(lambda *_, **__: None)
    _let_bare_groups_take_ours()


def _let_bare_groups_take_ours() -> None:
    """PyTorch registers only backends in C++. Its class is changed no further until a script needs that."""
    backends: weakref.WeakKeyDictionary[Any, FabricGroup] = weakref.WeakKeyDictionary()
    register = dist.ProcessGroup._register_backend
    unchanged = [
        name
        for name, method in vars(FabricGroup).items()
        if inspect.isfunction(method) and not name.startswith("__") and hasattr(dist.ProcessGroup, name)
    ]

    def handing_on(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def method(group: Any, *arguments: Any, **options: Any) -> Any:
            if group in backends:
                return getattr(backends[group], name)(*arguments, **options)
            return own(group, *arguments, **options)

        return method

    def register_ours(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if not isinstance(backend, FabricGroup):
            register(group, device, backend_type, backend)
            return
        backends[group] = backend
        while unchanged:
            name = unchanged.pop()
            setattr(dist.ProcessGroup, name, handing_on(name, getattr(dist.ProcessGroup, name)))

    dist.ProcessGroup._register_backend = register_ours
