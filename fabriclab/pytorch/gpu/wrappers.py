"""The wrappers that spread a model over ranks: DDP, both FSDPs, and a pipeline's stages."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from fabriclab.pytorch import streams
from fabriclab.pytorch.gpu import devices, places
from fabriclab.pytorch.gpu.batch_norm import provide_sync_batch_norm
from fabriclab.pytorch.gpu.devices import HOST, STAND_IN_TYPE
from fabriclab.pytorch.gpu.imports import on_import
from fabriclab.pytorch.gpu.views import attribute_for_script, giving, replace, translate_arguments


def provide_wrappers() -> None:
    _provide_ddp()
    provide_sync_batch_norm()
    on_import("torch.distributed.fsdp.fully_sharded_data_parallel", _provide_fsdp1)
    on_import("torch.distributed.fsdp._init_utils", _keep_fsdp1_on_its_stand_in)
    on_import("torch.distributed.fsdp._fully_shard._fsdp_init", _provide_fsdp2)
    on_import("torch.distributed._composable.replicate", _provide_replicate)
    on_import("torch.distributed.pipelining.stage", _provide_stages)


def _provide_ddp() -> None:
    def translate(given: dict[str, Any]) -> None:
        ordinals = [devices.ordinal_of(each) for each in given["device_ids"] or []]
        # PyTorch has its own error for more than one.
        if len(ordinals) == 1:
            vars(given["self"])["_fabriclab_ordinals"] = ordinals
            given.update(device_ids=None, output_device=None)

    translate_arguments(DistributedDataParallel, "__init__", translate)
    make = DistributedDataParallel.__init__

    @functools.wraps(make)
    def make_on_default_stream(*arguments: Any, **options: Any) -> None:
        """Lightning makes DDP on a side stream, but for CPU tensors its C++ reads results without a wait."""
        streams.default_stream().wait_stream(streams.current_stream())
        with streams.stream(streams.default_stream()):
            make(*arguments, **options)

    DistributedDataParallel.__init__ = make_on_default_stream
    run_forward = DistributedDataParallel._run_ddp_forward

    def run_on_device(model: Any, *inputs: Any, **keywords: Any) -> Any:
        for ordinal in _device_ids(model) or []:
            inputs, keywords = _moved((inputs, keywords), ordinal)
        return run_forward(model, *inputs, **keywords)

    DistributedDataParallel._run_ddp_forward = run_on_device
    for name, read in {
        "device_ids": _device_ids,
        "output_device": lambda model: next(iter(_device_ids(model) or []), None),
        "device": lambda model: devices.as_script_sees(vars(model)["device"]),
    }.items():
        setattr(DistributedDataParallel, name, attribute_for_script(name, read))


def _device_ids(model: Any) -> list[int] | None:
    return getattr(model, "_fabriclab_ordinals", None)


def _moved(values: Any, ordinal: int) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(ordinal), values)


def _provide_replicate(module: Any) -> None:
    replicate = module.replicate

    @functools.wraps(replicate)
    def replicate_here(*arguments: Any, device_id: Any = None, **options: Any) -> Any:
        devices.names_gpu(device_id)
        return replicate(*arguments, **options)

    replace(module, "replicate", replicate_here)


def _provide_fsdp1(module: Any) -> None:
    def translate(given: dict[str, Any]) -> None:
        if given["device_id"] is None or devices.names_gpu(given["device_id"]):
            given["device_id"] = devices.stand_in(given["device_id"])
            _place([*given["module"].parameters(), *given["module"].buffers()], given["device_id"])

    translate_arguments(module.FullyShardedDataParallel, "__init__", translate)


def _keep_fsdp1_on_its_stand_in(module: Any) -> None:
    """It would name the CPU afresh. Then a copy to the host would be none, and FSDP frees the original."""
    find = module._get_compute_device

    def compute_device(model: Any, ignored: Any, device: Any, *rest: Any) -> Any:
        found = find(model, ignored, device, *rest)
        return device if devices.is_stand_in(device) else found

    replace(module, "_get_compute_device", compute_device)
    # All that this does is to refuse `sync_module_states` on the CPU.
    replace(module, "_check_module_states_for_sync_module_states", giving(None))


def _provide_fsdp2(module: Any) -> None:
    device_of = module._get_device_from_mesh
    make_mesh = module.init_device_mesh
    replace(
        module,
        "_get_device_from_mesh",
        lambda mesh: devices.stand_in() if mesh.device_type is STAND_IN_TYPE else device_of(mesh),
    )
    # FSDP2 calls this only for its default mesh, which is on the accelerator.
    module.init_device_mesh = lambda _, *rest, **options: make_mesh("cuda", *rest, **options)
    translate_arguments(
        module,
        "_move_states_to_device",
        lambda given: _place([*given["params"], *given["buffers"]], given["device"]),
    )


def _place(tensors: list[Any], device: Any) -> None:
    """FSDP would move these to its device, but sees them there already."""
    place = devices.place_named(device)
    for tensor in tensors:
        if place is not None and places.place_of(tensor) == HOST:
            places.put(tensor, place)


def _provide_stages(module: Any) -> None:
    def translate(given: dict[str, Any]) -> None:
        if devices.names_gpu(given["device"]):
            given["device"] = devices.stand_in(given["device"])

    translate_arguments(module._PipelineStageBase, "__init__", translate)
