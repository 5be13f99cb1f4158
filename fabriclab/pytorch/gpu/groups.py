"""NCCL by name. The groups are fabriclab's own, whichever backend a script asks for."""

from __future__ import annotations

import types
from datetime import timedelta
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from fabriclab.pytorch.gpu import devices
from fabriclab.pytorch.gpu.views import giving, replace, show_script, translate_arguments

_NCCL_VERSION = 2, 27, 5
_NCCL_TIMEOUT = timedelta(minutes=10)


class _Options:
    """A script may set any of NCCL's options, and none has an effect."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = types.SimpleNamespace()
        self.backend = "nccl"
        self._timeout = _NCCL_TIMEOUT


class ProcessGroupNCCL:
    Options = _Options
    NCCLConfig = types.SimpleNamespace

    def __new__(cls, *arguments: Any, timeout: timedelta = _NCCL_TIMEOUT, **options: Any) -> Any:
        """It takes what gloo's class does, and `pytorch/own_groups.py` serves both."""
        options |= {"timeout": timeout} if len(arguments) < 4 else {}
        return dist.ProcessGroupGloo(*arguments, **options)


def provide_nccl() -> None:
    dist.ProcessGroupNCCL = c10d.ProcessGroupNCCL = ProcessGroupNCCL
    c10d.default_pg_nccl_timeout = _NCCL_TIMEOUT
    torch.cuda.nccl.version = giving(_NCCL_VERSION)
    is_available = c10d.is_backend_available
    show_script(c10d, "is_nccl_available", giving(True))
    show_script(c10d, "is_backend_available", lambda backend: "nccl" in backend or is_available(backend))
    _remember_backends()
    replace(c10d, "split_group", _split_group)
    translate_arguments(c10d, "new_subgroups", _one_for_each_node)
    # Given a device, it would ask NCCL to launch the calls as one, which they need not be here.
    translate_arguments(c10d, "_coalescing_manager", lambda given: given.update(device=None))


def _split_group(
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: Any = None,
    pg_options: Any = None,
    group_desc: Any = None,
    backend: Any = None,
) -> Any:
    """The ranks are counted within the parent, and only the parent's ranks take part."""
    if not split_ranks:
        raise ValueError("split_ranks cannot be None or empty")
    parent = parent_pg or dist.group.WORLD
    for part in split_ranks:
        if parent.rank() in part:
            ranks = [dist.get_global_rank(parent, rank) for rank in part]
            return dist.new_group(ranks, timeout, use_local_synchronization=True, group_desc=group_desc)
    return None


def _one_for_each_node(given: dict[str, Any]) -> None:
    if given["group_size"] is None:
        given["group_size"] = devices.count()


def _remember_backends() -> None:
    """Scripts ask which backend they have, to choose the device for a collective's tensors."""
    # The backends that the script named, by the group's name. The default group's is under None.
    named: dict[str | None, str] = {}

    def start(given: dict[str, Any]) -> None:
        named.clear()
        named[None] = str(given["backend"] or "nccl").lower()
        if given["timeout"] is None and named[None] == "nccl":
            given["timeout"] = _NCCL_TIMEOUT
        _unbind(given)

    translate_arguments(c10d, "init_process_group", start)
    translate_arguments(c10d, "new_group", _unbind)
    make_group = c10d.new_group
    backend_for_pytorch = c10d.get_backend

    def new_group(
        ranks: Any = None, timeout: Any = None, backend: Any = None, *rest: Any, **more: Any
    ) -> Any:
        group = make_group(ranks, timeout, backend, *rest, **more)
        if backend and isinstance(group, dist.ProcessGroup):
            named[group.group_name] = str(backend).lower()
        return group

    def get_backend(group: Any = None) -> str:
        # This raises PyTorch's errors for a group that does not exist.
        backend_for_pytorch(group)
        return named.get(group and group.group_name, named[None])

    def get_backend_config(group: Any = None) -> str:
        backend = get_backend(group)
        return {"nccl": "cuda:nccl", "gloo": "cpu:gloo,cuda:gloo"}.get(backend, backend)

    show_script(c10d, "new_group", new_group)
    show_script(c10d, "get_backend", get_backend)
    show_script(c10d, "get_backend_config", get_backend_config)


def _unbind(given: dict[str, Any]) -> None:
    """A device only makes NCCL connect early, so it is checked and then left out, as the options are."""
    if devices.names_gpu(given["device_id"]):
        given["device_id"] = None
    if isinstance(given["pg_options"], _Options):
        given["pg_options"] = None
