"""The tools of a training loop: mixed precision, optimisers, loaders, the profiler and the compiler."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter

from fabriclab.pytorch.gpu import devices
from fabriclab.pytorch.gpu.imports import on_import
from fabriclab.pytorch.gpu.views import note, script_is_calling, translate_arguments


def provide_training() -> None:
    _provide_autocast()
    _provide_pinned_batches()
    translate_arguments(torch.amp.GradScaler, "__init__", _scale_on_the_cpu)
    translate_arguments(torch.optim.Optimizer, "add_param_group", _without_capture)
    translate_arguments(torch.profiler.profiler._KinetoProfile, "__init__", _profile_the_cpu)
    translate_arguments(torch.autograd.profiler.profile, "__init__", _use_no_device)
    _compile_nothing()
    on_import("torch.distributed.checkpoint.staging", _stage_plainly)


def _provide_autocast() -> None:
    """The CPU's autocast stands in for CUDA's, and takes its default type."""
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))

    def translate(given: dict[str, Any]) -> None:
        if devices.names_gpu(given["device_type"]):
            given["device_type"] = "cpu"
            # CUDA takes float32 to mean no casting, where the CPU would warn.
            given["enabled"] = given["enabled"] and given["dtype"] != torch.float32
        elif given["device_type"] == "cpu" and given["dtype"] is None and given["enabled"]:
            given["dtype"] = torch.bfloat16

    translate_arguments(torch.autocast, "__init__", translate)
    translate_arguments(torch.amp, "custom_fwd", _cast_on_the_cpu)
    for name in ("is_autocast_enabled", "get_autocast_dtype", "set_autocast_enabled", "set_autocast_dtype"):
        setattr(torch, name, _for_the_cpu(getattr(torch, name)))
    torch.get_autocast_gpu_dtype = functools.partial(torch.get_autocast_dtype, "cpu")


def _cast_on_the_cpu(given: dict[str, Any]) -> None:
    if given["device_type"] == "cuda":
        given["device_type"] = "cpu"


def _for_the_cpu(function: Any) -> Any:
    """These functions mean CUDA unless their first argument names a type of device."""

    @functools.wraps(function)
    def translated(*arguments: Any, device_type: str = "cuda") -> Any:
        if arguments and isinstance(arguments[0], str):
            device_type, arguments = arguments[0], arguments[1:]
        return function("cpu" if device_type.startswith("cuda") else device_type, *arguments)

    return translated


def _scale_on_the_cpu(given: dict[str, Any]) -> None:
    if devices.names_gpu(given["device"]):
        given["device"] = "cpu"


def _without_capture(given: dict[str, Any]) -> None:
    """`capturable` only keeps an optimiser's counters on the GPU, and PyTorch refuses it on the CPU."""
    if given["self"].defaults.get("capturable") or given["param_group"].get("capturable"):
        given["param_group"]["capturable"] = False


def _provide_pinned_batches() -> None:
    """The loader sees no GPU and so starts no thread for pinning, which would make turns depend on it."""
    start = _BaseDataLoaderIter.__init__
    take = _BaseDataLoaderIter.__next__

    def start_quietly(batches: Any, loader: Any) -> None:
        batches._fabriclab_pins = loader.pin_memory
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'pin_memory' argument is set")
            start(batches, loader)

    def take_pinned(batches: Any) -> Any:
        return pin_memory(take(batches)) if batches._fabriclab_pins else take(batches)

    _BaseDataLoaderIter.__init__ = start_quietly
    _BaseDataLoaderIter.__next__ = take_pinned


def _stage_plainly(staging: Any) -> None:
    """An asynchronous checkpoint first copies its tensors to the host, which here takes no stream."""

    def translate(given: dict[str, Any]) -> None:
        plain = {"use_pinned_memory": False, "use_shared_memory": False, "use_non_blocking_copy": False}
        given["config"] = dataclasses.replace(given["config"], **plain)

    translate_arguments(staging.DefaultStager, "__init__", translate)


def _profile_the_cpu(given: dict[str, Any]) -> None:
    note("the profiler records the host's operators and wall time, and no GPU's")
    given["activities"] = [torch.profiler.ProfilerActivity.CPU]


def _use_no_device(given: dict[str, Any]) -> None:
    given.update(use_cpu=True, use_device=None)
    if "use_cuda" in given:
        given["use_cuda"] = False


def _compile_nothing() -> None:
    """Kernels for the CPU would say nothing about a GPU's, and take long to build."""
    compile_really = torch.compile

    @functools.wraps(compile_really)
    def compile_eagerly(model: Any = None, **options: Any) -> Any:
        # PyTorch compiles for purposes of its own, as in flex_attention, and needs the tracing.
        if not script_is_calling() and options.get("backend", "inductor") != "inductor":
            return compile_really(model, **options)
        return _uncompiled if model is None else _uncompiled(model)

    torch.compile = compile_eagerly


def _uncompiled(model: Any) -> Any:
    """A module still gets the wrapper, whose `_orig_mod` scripts and their checkpoints know."""
    return torch.compiler.disable(model) if isinstance(model, torch.nn.Module) else model
