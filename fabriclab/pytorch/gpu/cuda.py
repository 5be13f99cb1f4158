"""`torch.cuda` and `torch.accelerator`: devices, streams, and tensors and storages by their old names."""

from __future__ import annotations

from typing import Any

import torch

from fabriclab.pytorch import streams
from fabriclab.pytorch.gpu import devices, places
from fabriclab.pytorch.gpu.devices import HOST
from fabriclab.pytorch.gpu.properties import Properties
from fabriclab.pytorch.gpu.views import (
    Function,
    attribute_for_script,
    giving,
    replace,
    script_is_calling,
    show_script,
)
from fabriclab.pytorch.streams.scheduler import scheduler

_CUDA_VERSION = "12.8"
_CUDNN_VERSION = 91000
# The least and the greatest that a stream can have.
_PRIORITIES = 0, -3
_TENSOR_TYPES = "BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"
# PyTorch asks its deserialisers in this order, and its own for CUDA has 20.
_BEFORE_CUDA = 19
_SHARED_WITH_CUDA = (
    "current_stream default_stream set_stream synchronize get_device_name empty_cache memory_stats "
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved reset_peak_memory_stats "
    "reset_accumulated_memory_stats manual_seed manual_seed_all initial_seed get_rng_state set_rng_state"
)


def provide_cuda() -> None:
    cuda = torch.cuda
    show_script(cuda, "is_available", lambda: devices.count() > 0)
    show_script(cuda, "is_initialized", giving(True))
    show_script(cuda, "device_count", devices.count)
    cuda.init = cuda.ipc_collect = giving(None)
    show_script(cuda, "_lazy_init", giving(None))
    # Lightning calls this whenever it frees a GPU's memory.
    torch._C._cuda_clearCublasWorkspaces = giving(None)
    replace(torch._utils, "_get_current_device_index", devices.current)
    cuda.current_device = devices.current
    cuda.set_device = devices.set_current
    cuda.device = devices.Selected
    cuda.device_of = lambda obj: devices.Selected(places.place_of(obj))
    _provide_streams()
    _provide_old_types()
    _provide_loading()
    _provide_versions()
    cuda.nvtx._nvtx = _Silent()
    cuda.cudart = _Silent
    cuda.profiler.start = cuda.profiler.stop = cuda.set_sync_debug_mode = giving(None)
    cuda.get_sync_debug_mode = giving(0)
    torch.autograd.profiler.emit_nvtx.__enter__ = lambda context: context
    torch.autograd.profiler.emit_nvtx.__exit__ = giving(None)


def provide_accelerator() -> None:
    accelerator = torch.accelerator
    show_script(accelerator, "is_available", lambda: devices.count() > 0)
    show_script(accelerator, "device_count", devices.count)
    show_script(accelerator, "current_accelerator", giving(torch.device("cuda")))
    accelerator.current_device_index = accelerator.current_device_idx = devices.current
    accelerator.set_device_index = accelerator.set_device_idx = devices.set_current
    accelerator.device_index = devices.Selected
    functions = {name: getattr(torch.cuda, name) for name in _SHARED_WITH_CUDA.split()}
    functions |= {"get_memory_info": torch.cuda.mem_get_info, "empty_host_cache": giving(None)}
    for module in (accelerator, accelerator.memory):
        vars(module).update({name: functions[name] for name in functions.keys() & vars(module)})
    module_of = torch.get_device_module
    default_device = torch.get_default_device
    show_script(torch, "get_device_module", lambda device=None: module_of(_gpu_unless_given(device)))
    show_script(torch, "get_default_device", lambda: devices.as_script_sees(default_device()))
    show_script(torch._C, "_get_accelerator", giving(torch.device("cuda")))
    show_script(torch._utils, "_get_available_device_type", giving("cuda"))


def _gpu_unless_given(device: Any) -> Any:
    return "cuda" if device is None else devices.as_script_sees(device)


class _Silent:
    """Stands for NVTX and the CUDA runtime, whose marks no profiler is there to take. 0 means success."""

    def __getattr__(self, name: str) -> Function:
        if name.startswith(("range", "mark", "deviceRange", "cudaProfiler", "cudaHost")):
            return giving(0)
        raise AttributeError(f"--as-gpu has no {name}, which needs a real GPU; leave it out")


def _provide_streams() -> None:
    cuda = torch.cuda
    for name in ("Stream", "Event", "StreamContext", "stream", "set_stream"):
        setattr(cuda, name, getattr(streams, name))
    for name in ("current_stream", "default_stream", "synchronize"):
        setattr(cuda, name, getattr(streams, name))
    cuda._sleep = _spin
    cuda.streams.Stream = torch.Stream = streams.Stream
    cuda.streams.Event = torch.Event = streams.Event
    cuda.is_current_stream_capturing = cuda.Stream.is_capturing = giving(False)
    cuda.Stream.priority_range = giving(_PRIORITIES)
    cuda.Stream.device = cuda.Event.device = property(_device_of_a_stream)
    cuda.Stream.device_index = property(lambda _: devices.current())


def _spin(cycles: int) -> None:
    """Keeps the current stream busy. It is computing, and so is free where computing is not charged."""
    xpu = scheduler().xpu
    xpu.operations += int(cycles) * xpu.launch.compute_rate // (Properties.clock_rate * 1000)


def _device_of_a_stream(_: Any) -> Any:
    """A rank has one set of streams, which serves whichever GPU is current."""
    return torch.device("cuda", devices.current()) if script_is_calling() else devices.stand_in()


class _OldType(type):
    """The class of such as torch.cuda.FloatTensor."""

    on_host: Any

    def __call__(cls, *arguments: Any, device: Any = None) -> Any:
        given = [each.cpu() if isinstance(each, torch.Tensor) else each for each in arguments]
        return places.put(cls.on_host(*given), devices.ordinal_of(device))

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.on_host) and places.place_of(instance) != HOST


def _provide_old_types() -> None:
    for kind in _TENSOR_TYPES:
        name = f"{kind}Tensor"
        on_host = getattr(torch, name)
        members = {"on_host": on_host, "dtype": on_host.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _OldType(name, (), members))
    set_type = torch.set_default_tensor_type

    def set_default_tensor_type(t: Any) -> None:
        name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
        set_type(name.replace(".cuda", ""))
        torch.set_default_device("cuda" if ".cuda" in name else None)

    torch.set_default_tensor_type = set_default_tensor_type


def _provide_loading() -> None:
    """Serves `map_location`, and files that were saved on real GPUs."""

    def move(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        return places.put_storage(storage, devices.ordinal_of(device))

    def restore(storage: Any, location: str) -> Any:
        return move(storage, location) if location.startswith("cuda") else None

    torch.serialization.register_package(_BEFORE_CUDA, giving(None), restore)
    torch.UntypedStorage.cuda = move


def _provide_versions() -> None:
    members = {"cuda": attribute_for_script("cuda", giving(_CUDA_VERSION))}
    torch.version.__class__ = type("module", (type(torch.version),), members)
    show_script(torch.backends.cuda, "is_built", giving(True))
    # The module that scripts see is a wrapper, and `m` is the one inside it.
    show_script(torch.backends.cudnn.m, "is_available", giving(True))
    show_script(torch.backends.cudnn.m, "version", giving(_CUDNN_VERSION))
