"""Changes PyTorch in this process only, so that every process group is ours, whichever was asked for."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fabriclab.pytorch import streams
from fabriclab.pytorch.clocks.install import install_clocks
from fabriclab.pytorch.clocks.stores import default_store
from fabriclab.pytorch.group import BACKEND, FabricGroup
from fabriclab.pytorch.own_groups import serve_own_groups
from fabriclab.pytorch.work import make_futures_wait_on
from fabriclab.pytorch.worlds import Worlds
from fabriclab.pytorch.xpu_connection import XpuConnection


def redirect(xpu: XpuConnection) -> None:
    _take_over_groups(xpu)
    dist.split_group = c10d.split_group = _split_group
    torch.nn.parallel.DistributedDataParallel._register_builtin_comm_hook = _builtin_hook
    torch.cuda.set_device = _set_device
    make_futures_wait_on(xpu)
    _mark_steps(xpu)
    streams.install(xpu)
    install_clocks(xpu)


def _take_over_groups(xpu: XpuConnection) -> None:
    """Registers our backend, and has PyTorch use it for every group, with a rendezvous of our own."""
    worlds = Worlds(xpu)
    serve_own_groups(xpu, worlds)

    def create(options: Any, _: Any) -> FabricGroup:
        return FabricGroup(xpu, options, *worlds.identify(options))

    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=["cpu"])
    make_group = c10d._new_process_group_helper
    initialise = c10d.init_process_group

    def make_ours(
        size: int, rank: int, ranks: list[int], _: str, store: Any, *rest: Any, **options: Any
    ) -> Any:
        if not ranks:
            worlds.meet_in_store(store, rank, size, options["timeout"])
        return make_group(size, rank, ranks, BACKEND, store, *rest, **options)

    @functools.wraps(initialise)
    def initialise_ours(backend: str | None = None, *rest: Any, **options: Any) -> None:
        with worlds.starting():
            initialise(BACKEND, *rest, **options)

    def meet(url: str, rank: int, size: int, timeout: timedelta) -> Iterator[tuple[Any, int, int]]:
        """It opens no port, whatever the URL names."""
        prefix, rank, size = worlds.meet_at_url(url, rank, size, timeout)
        yield dist.PrefixStore(prefix, default_store()), rank, size

    c10d._new_process_group_helper = make_ours
    c10d.rendezvous = meet
    if hasattr(c10d, "shrink_group"):
        dist.shrink_group = c10d.shrink_group = functools.partial(worlds.shrink_group, initialise_ours)
    dist.init_process_group = c10d.init_process_group = initialise_ours


def _split_group(*_: Any, **__: Any) -> None:
    raise NotImplementedError("fabriclab has no split_group; use new_group")


def _builtin_hook(model: Any, kind: Any) -> None:
    """DDP's hooks in C++ need a backend in C++, so their twins in Python serve them."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    twins = {"ALLREDUCE": default_hooks.allreduce_hook, "FP16_COMPRESS": default_hooks.fp16_compress_hook}
    model.register_comm_hook(model.process_group, twins[kind.name])
    model.logger._set_comm_hook_name(str(kind))


def _set_device(device: Any) -> None:
    if device != -1:
        raise RuntimeError(f"torch.cuda.set_device({device!r}) cannot work")


def _mark_steps(xpu: XpuConnection) -> None:
    """An optimiser that steps another inside its own step makes one step."""
    stepping: list[Any] = []

    def before(optimiser: Any, *_: Any) -> None:
        # An optimiser that is in the list already was left there by a step that raised.
        if optimiser in stepping:
            del stepping[stepping.index(optimiser) :]
        stepping.append(optimiser)

    def after(optimiser: Any, *_: Any) -> None:
        if stepping[:1] == [optimiser]:
            stepping.clear()
            xpu.end_step()

    make = torch.optim.Optimizer.__init__

    @functools.wraps(make)
    def make_and_note(*arguments: Any, **options: Any) -> None:
        xpu.has_optimiser = True
        make(*arguments, **options)

    torch.optim.Optimizer.__init__ = make_and_note
    register_optimizer_step_pre_hook(torch._disable_dynamo(before))
    register_optimizer_step_post_hook(torch._disable_dynamo(after))
