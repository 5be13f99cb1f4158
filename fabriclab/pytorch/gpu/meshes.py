"""Device meshes and DTensor. A mesh of GPUs is one of CPUs that communicates as GPUs do."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fabriclab.core.rng import stable_hash
from fabriclab.pytorch.gpu import devices, places
from fabriclab.pytorch.gpu.devices import STAND_IN_TYPE
from fabriclab.pytorch.gpu.generators import Apart
from fabriclab.pytorch.gpu.imports import on_import
from fabriclab.pytorch.gpu.views import giving, note, replace, script_is_calling, translate_arguments

_SEEDS = 2**63


def provide_meshes() -> None:
    translate_arguments(DeviceMesh, "__init__", _on_stand_ins)
    DeviceMesh.device_type = property(_device_type)
    _keep_the_type_of_meshes()
    on_import("torch.distributed.tensor._collective_utils", _reshard_by_all_to_all)
    on_import("torch.distributed.tensor._api", _place_shards)
    on_import("torch.distributed.tensor._random", _provide_random_operators)


def _on_stand_ins(given: dict[str, Any]) -> None:
    if given["device_type"] == "cuda":
        given["device_type"] = STAND_IN_TYPE
        # As in PyTorch, a mesh chooses the rank's GPU for a script that has not.
        if not devices.has_chosen():
            devices.set_current(int(os.environ["LOCAL_RANK"]) % devices.count())


def _device_type(mesh: Any) -> str:
    return "cuda" if mesh._device_type is STAND_IN_TYPE and script_is_calling() else str(mesh._device_type)


def _keep_the_type_of_meshes() -> None:
    """A mesh of GPUs prints as one, and is still one when it is loaded from a checkpoint."""
    describe, save, load = DeviceMesh.__repr__, DeviceMesh.__getstate__, DeviceMesh.__setstate__

    def describe_as_gpus(mesh: Any) -> str:
        text: str = describe(mesh)
        return text.replace("'cpu'", "'cuda'") if mesh._device_type is STAND_IN_TYPE else text

    def load_as_gpus(mesh: Any, state: dict[str, Any]) -> None:
        load(mesh, state)
        if state.get("_is_of_gpus") or mesh._device_type == "cuda":
            mesh._device_type = STAND_IN_TYPE

    DeviceMesh.__repr__ = describe_as_gpus
    DeviceMesh.__getstate__ = lambda mesh: save(mesh) | {"_is_of_gpus": mesh._device_type is STAND_IN_TYPE}
    DeviceMesh.__setstate__ = load_as_gpus


def _place_shards(api: Any) -> None:
    """PyTorch would move a tensor to its mesh's GPU, but sees it there already."""

    def move(given: dict[str, Any]) -> None:
        tensor, mesh = given["tensor"], given["device_mesh"]
        is_on_host = not tensor.is_meta and places.place_of(tensor) == devices.HOST
        if is_on_host and tensor.is_leaf and mesh is not None and mesh.device_type is STAND_IN_TYPE:
            given["tensor"] = tensor.detach().cuda().requires_grad_(tensor.requires_grad)

    translate_arguments(api, "distribute_tensor", move)
    to_local = api.DTensor.to_local

    @functools.wraps(to_local)
    def to_local_in_place(tensor: Any, **options: Any) -> Any:
        return places.put(to_local(tensor, **options), places.place_of(tensor))

    api.DTensor.to_local = to_local_in_place


def _reshard_by_all_to_all(collectives: Any) -> None:
    """On a mesh of CPUs, PyTorch gathers the whole tensor instead, which moves far more."""
    by_all_gather = collectives.shard_dim_alltoall

    def reshard(local: Any, gather_dim: int, shard_dim: int, mesh: Any, mesh_dim: int) -> Any:
        if mesh.device_type is not STAND_IN_TYPE:
            return by_all_gather(local, gather_dim, shard_dim, mesh, mesh_dim)
        # PyTorch has padded the tensor, so the parts are equal.
        parts = torch.stack(local.tensor_split(mesh.size(mesh_dim), shard_dim))
        arrived = collectives.funcol.all_to_all_single(parts, None, None, (mesh, mesh_dim))
        if isinstance(arrived, collectives.funcol.AsyncCollectiveTensor):
            arrived = arrived.wait()
        return torch.cat(arrived.unbind(), gather_dim)

    replace(collectives, "shard_dim_alltoall", reshard)


def _provide_random_operators(random: Any) -> None:
    def manual_seed(seed: int, device_mesh: Any) -> None:
        torch.manual_seed(seed)
        Apart.mesh_seed = seed

    replace(random, "is_rng_supported_mesh", giving(True))
    replace(random, "OffsetBasedRNGTracker", _RandomOperators)
    replace(random, "manual_seed", manual_seed)


class _RandomOperators:
    """DTensor runs each random operator in `_distribute_region`.

    Each rank draws its shard from its own generator, as under gloo, for as long as that keeps replicas equal.
    Otherwise, or if the script has called DTensor's `manual_seed`, the ranks agree on a seed, and each shard
    gets a stream of its own from that, as on GPUs.
    """

    distribute_region_enabled = True

    def __init__(self, *_: Any, **__: Any) -> None:
        # By mesh: its first rank's seed, and whether every rank has that one.
        self._seeds: dict[Any, tuple[int, bool]] = {}
        # After shards of unequal sizes, the ranks have drawn unequal numbers.
        self._has_drifted = False

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        seed = self._agreed_seed(spec) if generator is None else _drawn_from(generator)
        if seed is None:
            yield
            return
        places = zip(spec.mesh.get_coordinate(), spec.placements, strict=True)
        shard = [index for index, placement in places if not placement.is_replicate()]
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(stable_hash(seed, *shard) % _SEEDS)
        try:
            yield
        finally:
            torch.default_generator.set_state(state)

    def _agreed_seed(self, spec: Any) -> int | None:
        sizes = zip(spec.mesh.shape, spec.placements, strict=True)
        has_replicas = any(size > 1 and placement.is_replicate() for size, placement in sizes)
        if Apart.mesh_seed is None and has_replicas:
            if spec.mesh not in self._seeds:
                self._seeds[spec.mesh] = _first_seed(spec.mesh)
            first, are_alike = self._seeds[spec.mesh]
            if self._has_drifted or not are_alike:
                Apart.mesh_seed = first
        if Apart.mesh_seed is not None:
            Apart.mesh_seed = stable_hash(Apart.mesh_seed, "next")
            return Apart.mesh_seed
        if spec.num_shards > 1:
            note(
                "ranks that share a seed draw the same numbers for their shards of a DTensor, as under gloo; "
                "torch.distributed.tensor._random.manual_seed makes the shards differ, as on GPUs"
            )
            shards = zip(spec.shape, spec.num_shards_map, strict=True)
            self._has_drifted |= any(length % parts for length, parts in shards)
        return None


def _drawn_from(generator: Any) -> int:
    """A seed that follows from a script's own generator, which it advances."""
    seed = stable_hash(*generator.get_state().tolist()) % _SEEDS
    generator.manual_seed(seed)
    return seed


def _first_seed(mesh: Any) -> tuple[int, bool]:
    """The seed of the mesh's first rank, and whether all its ranks have that."""
    seeds = [torch.default_generator.initial_seed()]
    for group in mesh.get_all_groups():
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, seeds, group)
        seeds = [seed for of_rank in gathered for seed in of_rank]
    return seeds[0], len(set(seeds)) == 1
