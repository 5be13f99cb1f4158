"""Changes PyTorch in this process only, so that every process group is ours, whichever was asked for."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fabriclab.pytorch import streams
from fabriclab.pytorch.children.sitecustomize import IN_A_CHILD, refuse
from fabriclab.pytorch.group import BACKEND, FabricGroup
from fabriclab.pytorch.work import make_futures_wait_on
from fabriclab.pytorch.xpu_connection import XpuConnection


def redirect(xpu: XpuConnection) -> None:
    _take_over_groups(xpu)
    dist.monitored_barrier = c10d.monitored_barrier = _monitored_barrier
    dist.split_group = c10d.split_group = _split_group
    torch.nn.parallel.DistributedDataParallel._register_builtin_comm_hook = _builtin_hook
    torch.cuda.set_device = _set_device
    make_futures_wait_on(xpu)
    _mark_steps(xpu)
    streams.install(xpu)


def _take_over_groups(xpu: XpuConnection) -> None:
    """Registers our backend, and has PyTorch use it for every group, with a rendezvous of our own."""
    launch = xpu.launch

    def require_own_place(rank: int, size: int) -> None:
        """A rank's number is its xPU's place in the job, so under another it would get others' data."""
        if not xpu.is_ours:
            refuse(IN_A_CHILD)
        if (rank, size) != (launch.rank, launch.size):
            raise ValueError(
                f"this is rank {launch.rank} of {launch.size}, not {rank} of {size}: fabriclab cannot "
                "renumber ranks; take both from RANK and WORLD_SIZE as it set them, "
                "and make other groups with new_group"
            )

    def create(options: Any, _: Any) -> FabricGroup:
        if members := options.global_ranks_in_group:
            require_own_place(members[options.group_rank], launch.size)
        else:
            require_own_place(options.group_rank, options.group_size)
        return FabricGroup(xpu, options)

    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=["cpu"])
    make_group = c10d._new_process_group_helper
    initialise = c10d.init_process_group

    def make_ours(size: int, rank: int, ranks: list[int], _: str, *rest: Any, **options: Any) -> Any:
        return make_group(size, rank, ranks, BACKEND, *rest, **options)

    @functools.wraps(initialise)
    def initialise_ours(backend: str | None = None, *rest: Any, **options: Any) -> None:
        initialise(BACKEND, *rest, **options)

    def meet(url: str, rank: int = -1, size: int = -1, **_: Any) -> Iterator[tuple[Any, int, int]]:
        """It opens no port and waits for nobody, so a rank that never comes is missed on the fabric."""
        # As in PyTorch, what the arguments leave out comes from the URL, or else from the environment.
        query = dict(parse_qsl(urlparse(url).query))
        if rank == -1:
            rank = int(query.get("rank", os.environ.get("RANK", launch.rank)))
        if size == -1:
            size = int(query.get("world_size", os.environ.get("WORLD_SIZE", launch.size)))
        require_own_place(rank, size)
        yield dist.PrefixStore(launch.store_prefix, dist.FileStore(launch.store, -1)), rank, size

    c10d._new_process_group_helper = make_ours
    c10d.rendezvous = meet
    dist.init_process_group = c10d.init_process_group = initialise_ours


def _monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
    """A plain barrier will do, since ours always names a rank that does not come."""
    dist.barrier(group)


def _split_group(*_: Any, **__: Any) -> None:
    raise NotImplementedError("fabriclab has no split_group; use new_group")


def _builtin_hook(*_: Any) -> None:
    raise NotImplementedError("fabriclab cannot serve DDP's hooks in C++; use register_comm_hook")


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
