"""Knows which of the job's ranks each process group holds, through all the worlds that a script starts.

A world is what one `init_process_group` makes. The script numbers its ranks as it likes, and the manager
says which of the job's ranks those are (`orchestrator/manager/meetings.py`). Calls name the job's ranks.
"""

from __future__ import annotations

import contextlib
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from fabriclab.core.units import MAX_TIME, US
from fabriclab.nodes.script.messages import MEETING_CALL, LeftBehind, Meeting, World
from fabriclab.pytorch.children.sitecustomize import IN_A_CHILD, refuse
from fabriclab.pytorch.work import CallFailed
from fabriclab.pytorch.xpu_connection import XpuConnection

# The key under which a store of the script's own gets a name that all its users can read.
_NAME_OF_STORE = "fabriclab/name"


def _place_of(store: Any) -> str:
    # No two processes can share a HashStore, so ranks that each bring one mean the same place.
    if isinstance(store, dist.HashStore):
        return "store in memory"
    return f"store {store.compare_set(_NAME_OF_STORE, '', uuid.uuid4().hex).decode()}"


class Worlds:
    def __init__(self, xpu: XpuConnection) -> None:
        self._xpu = xpu
        self._launchers_place = f"port {os.environ['MASTER_PORT']}"
        # The job's ranks that are in the latest world, by their numbers in it.
        self._ranks: tuple[int, ...] = ()
        self._number = 0
        # Whether the ranks have met for a world whose group PyTorch has yet to ask for.
        self._has_met = False
        # How many groups of each name and ranks the world has had.
        self._made: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._is_shrinking = False

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surrounds `init_process_group`, so that one which fails leaves no trace."""
        try:
            yield
        finally:
            self._has_met = False
            if not dist.is_initialized():
                # PyTorch names groups by this count, and not every rank need have failed as often.
                c10d._world.group_count = 0

    def meet_at_url(self, url: str, rank: int, size: int, timeout: timedelta) -> tuple[str, int, int]:
        """Gives the world's part of the default store, the rank and the size."""
        launch = self._xpu.launch
        parts = urlparse(url)
        # As in PyTorch, what the arguments leave out comes from the URL, or else from the environment.
        query = dict(parse_qsl(parts.query))
        if rank == -1:
            rank = int(query.get("rank", os.environ.get("RANK", launch.rank)))
        if size == -1:
            size = int(query.get("world_size", os.environ.get("WORLD_SIZE", launch.size)))
        if parts.scheme == "file":
            place = f"file {Path(unquote(parts.path)).resolve()}"
        elif parts.scheme == "env" and "MASTER_PORT" not in os.environ:
            place = self._launchers_place
        else:
            # All ranks are on one machine, whichever of its names each uses.
            place = f"port {os.environ['MASTER_PORT'] if parts.scheme == 'env' else parts.port}"
        what = f"init_process_group(rank {rank} of {size}, at {place})"
        self._start_world(place, what, rank, size, timeout)
        # torchrun's own store outlives the worlds that use it. Any other starts empty.
        own_part = "" if place == self._launchers_place else f"/world {self._number}"
        return launch.store_prefix + own_part, rank, size

    def meet_in_store(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        """Does nothing if the ranks have just met in another way."""
        if not self._has_met:
            what = f"init_process_group(rank {rank} of {size}, in a {type(store).__name__})"
            self._start_world(_place_of(store), what, rank, size, timeout)

    def meet_for_own_group(
        self, store: Any, rank: int, size: int, timeout: timedelta
    ) -> tuple[tuple[int, ...], str]:
        """As `identify`, for a group that belongs to no world."""
        what = f"a backend's constructor (rank {rank} of {size}, in a {type(store).__name__})"
        met = self._meet(f"group in {_place_of(store)}", what, rank, size, timeout)
        self._note_group_of(met.ranks)
        return met.ranks, f"{met.number}"

    def _start_world(self, place: str, what: str, rank: int, size: int, timeout: timedelta) -> None:
        world = self._meet(place, what, rank, size, timeout)
        self._leave_behind(self._ranks, world.ranks)
        self._ranks = world.ranks
        self._number = world.number
        self._made.clear()
        self._has_met = True

    def _meet(self, place: str, what: str, rank: int, size: int, timeout: timedelta) -> World:
        xpu = self._xpu
        if not xpu.is_ours:
            refuse(IN_A_CHILD)
        if size > xpu.launch.size:
            raise ValueError(f"{what} needs more than the job's {xpu.launch.size}; raise --nproc-per-node")
        if not 0 <= rank < size:
            raise ValueError(f"{what} has a rank outside its world; number the ranks from 0")
        timeout_ps = min(round(timeout / timedelta(microseconds=1)) * US, MAX_TIME)
        world = xpu.regroup(Meeting(place, what, int(rank), int(size), timeout_ps))
        assert world
        if world.error:
            xpu.has_heard_of_a_failure = True
            error = CallFailed(world.error)
            error.failed_call = MEETING_CALL
            raise error
        return world

    def _leave_behind(self, chosen: Iterable[int], staying: tuple[int, ...]) -> None:
        """Says whom the script knowingly goes on without: `chosen`, or anyone once a call has failed."""
        xpu = self._xpu
        before = range(xpu.launch.size) if xpu.has_heard_of_a_failure else chosen
        if left_out := sorted(set(before).difference(staying)):
            xpu.regroup(LeftBehind(left_out, size=len(staying)))

    def _note_group_of(self, members: tuple[int, ...]) -> None:
        """A script that learns of a death by heartbeats makes a group of the living before any call fails."""
        xpu = self._xpu
        if others := sorted(set(range(xpu.launch.size)).difference(members)):
            xpu.regroup(LeftBehind(others, size=len(members), is_certain=xpu.has_heard_of_a_failure))

    def identify(self, options: Any) -> tuple[tuple[int, ...], str]:
        """A new group's ranks in the job, and a key that no earlier group's messages can match."""
        if not self._xpu.is_ours:
            refuse(IN_A_CHILD)
        if not options.global_ranks_in_group:
            return self._ranks, f"{self._number}"
        ranks = tuple(self._ranks[rank] for rank in options.global_ranks_in_group)
        # PyTorch numbers the groups that all ranks make together, and names by a hash those that they do not.
        is_made_by_all = options.group_id.isdigit()
        if is_made_by_all:
            self._leave_behind((), ranks)
        elif not self._is_shrinking:
            self._note_group_of(ranks)
        # PyTorch would name a shrunk group by how many others this rank has, on which ranks may differ.
        name = "shrunk" if self._is_shrinking else options.group_id
        self._made[name, ranks] += 1
        return ranks, f"{self._number}/{name}/{self._made[name, ranks]}"

    def shrink_group(
        self,
        initialise: Callable[..., None],
        ranks_to_exclude: list[int],
        group: Any = None,
        shrink_flags: int = 0,
        pg_options: Any = None,
    ) -> Any:
        """PyTorch's own needs a backend in C++, so only its checks are used. `initialise` starts a world."""
        c10d._validate_shrink_inputs(ranks_to_exclude, shrink_flags)
        about = c10d._prepare_shrink_target_group(group)
        excluded = c10d._validate_and_process_excluded_ranks(ranks_to_exclude, about)
        group = about["process_group"]
        members = dist.get_process_group_ranks(group)
        staying = [member for rank, member in enumerate(members) if rank not in excluded]
        in_job = tuple(self._ranks[member] for member in staying)
        store = c10d._get_default_store()
        timeout = group.options._timeout
        own_rank = staying.index(dist.get_rank())
        end = c10d._abort_process_group if shrink_flags == c10d.SHRINK_ABORT else dist.destroy_process_group
        end(group)
        if about["is_default_group"]:
            place = f"world {self._number} as {staying}"
            self._start_world(place, f"shrink_group({sorted(excluded)})", own_rank, len(staying), timeout)
            store = dist.PrefixStore(f"world {self._number}", store)
            initialise(store=store, rank=own_rank, world_size=len(staying), timeout=timeout)
            return dist.group.WORLD
        self._leave_behind((self._ranks[member] for member in members), in_job)
        in_this_order = {} if staying == sorted(staying) else {"sort_ranks": False}
        self._is_shrinking = True
        try:
            return dist.new_group(staying, timeout, use_local_synchronization=True, **in_this_order)
        finally:
            self._is_shrinking = False
