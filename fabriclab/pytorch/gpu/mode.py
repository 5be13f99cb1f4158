"""Sees each call of a torch function. It swaps a GPU for the CPU, and notes where the results would be."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.library import CustomOpDef
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from fabriclab.pytorch.gpu import devices, generators, kernels, operators, places
from fabriclab.pytorch.gpu.devices import HOST
from fabriclab.pytorch.gpu.places import place_of
from fabriclab.pytorch.gpu.views import Function, giving, is_script

_Tensor = torch._C.TensorBase
_CPU = torch.device("cpu")
_BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
# Given a tensor, these give it back if it is on the right device already.
_CONVERSIONS = torch.as_tensor, torch.asarray

# What the script reads about a tensor that is on the GPU with this ordinal.
_READINGS: dict[Any, Callable[[int], Any]] = {
    _Tensor.device.__get__: lambda ordinal: torch.device("cuda", ordinal),
    _Tensor.is_cuda.__get__: giving(True),
    _Tensor.is_cpu.__get__: giving(False),
    _Tensor.get_device: lambda ordinal: ordinal,
    torch.get_device: lambda ordinal: ordinal,
}


class AsGpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READINGS:
            return _read(func, args[0], is_script(sys._getframe().f_back))
        if func in _SPECIAL:
            return _SPECIAL[func](*args, **kwargs)
        if func in operators.SUBSTITUTES:
            return _call(functools.partial(operators.SUBSTITUTES[func], func), args, kwargs)
        if func in _BACKWARD:
            return func(*args, **kwargs)
        return _call(func, args, kwargs)


def follow_tensors() -> None:
    """The mode is never left, so that it holds for `atexit` too."""
    AsGpu().__enter__()
    # A mode belongs to one thread.
    threading.Thread._bootstrap_inner = _in_mode(threading.Thread._bootstrap_inner)  # type: ignore[attr-defined]
    # A mode is off inside the call that it handles, but a backward pass runs the script's own code.
    torch.autograd._engine_run_backward = _in_mode(torch.autograd._engine_run_backward)
    # So does a custom operator that is written in Python.
    CustomOpDef.register_kernel = _kernels_in_mode(CustomOpDef.register_kernel)
    DeviceContext.__torch_function__ = _with_default_device


def _kernels_in_mode(register: Function) -> Function:
    def register_in_mode(operator: Any, device_types: Any, fn: Function | None = None) -> Any:
        if fn is None:
            return functools.partial(register_in_mode, operator, device_types)
        register(operator, device_types, _in_mode(fn))
        return fn

    return register_in_mode


def _in_mode(function: Function) -> Function:
    @functools.wraps(function)
    def in_mode(*arguments: Any, **options: Any) -> Any:
        with AsGpu():
            return function(*arguments, **options)

    return in_mode


def _with_default_device(context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """PyTorch applies `with torch.device` before our mode, but `set_default_device` after it."""
    kwargs = kwargs or {}
    if func in _device_constructors() and kwargs.get("device") is None:
        kwargs = kwargs | {"device": context.device}
        if not any(isinstance(mode, AsGpu) for mode in _get_current_function_mode_stack()):
            return _call(func, args, kwargs)
    return func(*args, **kwargs)


def _read(func: Any, tensor: Any, is_for_script: bool) -> Any:
    truth = func(tensor)
    if not is_for_script and truth != _CPU:
        return truth
    place = place_of(tensor)
    if place == HOST or tensor.is_meta:
        return truth
    return _READINGS[func](place) if is_for_script else devices.stand_in(place)


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = places.tensors_in([*args, *kwargs.values()])
    device = kwargs.get("device")
    if device is None:
        place = next((each for each in map(place_of, inputs) if each != HOST), None)
    elif (place := devices.place_named(device)) is not None:
        kwargs = kwargs | {"device": _CPU}
        if func in _CONVERSIONS and args:
            return _converted(func(*args, **kwargs), args[0], device)
    if kwargs.get("pin_memory"):
        return places.pin(_call(func, args, kwargs | {"pin_memory": False}))
    try:
        if place is None or place == HOST:
            result = func(*args, **kwargs)
        else:
            result = generators.drawing_on_gpu(func, args, kwargs)
    except NotImplementedError as error:
        kernels.refuse_if_only_for_cuda(error)
        raise
    if place is not None:
        places.put_results(result, inputs, place)
    return result


def _converted(result: Any, source: Any, device: Any) -> Any:
    """The result may share memory with its source, which may be a numpy array."""
    is_tensor = isinstance(source, torch.Tensor)
    places.put(result, place_of(source) if is_tensor else HOST)
    return _to(result, device)


def _to(tensor: Any, *arguments: Any, **options: Any) -> Any:
    """A move makes a copy, as between real devices. Otherwise a saved `weight.cpu()` would go on training."""
    target = options.get("device", arguments[0] if arguments else None)
    if isinstance(target, torch.Tensor):
        place = None if target.is_meta else place_of(target)
    elif target is None or isinstance(target, torch.dtype):
        return _call(_Tensor.to, (tensor, *arguments), options)
    elif (place := devices.place_named(target)) is not None:
        if "device" in options:
            options["device"] = _CPU
        else:
            arguments = _CPU, *arguments[1:]
    result = tensor.to(*arguments, **options)
    if place is None:
        return result
    # PyTorch's own code takes a stand-in for the device that the tensor is on, and may count on no copy.
    if result is tensor and place != place_of(tensor) and not devices.is_stand_in(target):
        result = tensor.to(_CPU, copy=True)
    return places.put(result, place)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _to(tensor, devices.ordinal_of(device), **options)


def _type(tensor: Any, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    """`Tensor.type` names a device and a dtype at once, as in torch.cuda.FloatTensor."""
    if dtype is None:
        name = tensor.type()
        return name if place_of(tensor) == HOST else name.replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = _call(_Tensor.type, (tensor, name.replace(".cuda", "")), {})
    return _to(converted, "cuda" if ".cuda" in name else _CPU)


def _device(*arguments: Any, **options: Any) -> Any:
    """A bare number names a GPU, as in `torch.device(0)`."""
    given = [*arguments, *options.values()]
    if len(given) == 1 and devices.is_stand_in(given[0]):
        return devices.stand_in(given[0])
    if len(given) == 1 and not isinstance(given[0], str | torch.device):
        return torch.device("cuda", given[0])
    return torch.device(*arguments, **options)


def _parse_to(*arguments: Any, **options: Any) -> Any:
    """`Module.to` reads its arguments with this."""
    target = options.get("device", arguments[0] if arguments else None)
    if isinstance(target, torch.Tensor):
        return _read(_Tensor.device.__get__, target, is_for_script=True), target.dtype, False, None
    if target is None or isinstance(target, torch.dtype) or not devices.names_gpu(target):
        return torch._C._nn._parse_to(*arguments, **options)
    options.pop("device", None)
    _, *rest = torch._C._nn._parse_to(_CPU, *arguments[1:], **options)
    return torch.device("cuda", devices.ordinal_of(target)), *rest


def _gradient(tensor: Any) -> Any:
    """A gradient is where its tensor is, whichever GPU was current in the backward pass."""
    gradient = tensor.grad
    return None if gradient is None else places.put(gradient, place_of(tensor))


def _pin_memory(tensor: Any, device: Any = None) -> Any:
    return tensor if places.is_pinned(tensor) else places.pin(places.put(tensor.clone(), HOST))


_SPECIAL: dict[Any, Function] = {
    _Tensor.grad.__get__: _gradient,
    _Tensor.to: _to,
    _Tensor.cuda: _cuda,
    _Tensor.cpu: lambda tensor, **options: _to(tensor, _CPU, **options),
    _Tensor.type: _type,
    _Tensor.type_as: lambda tensor, other: _to(tensor, other),
    _Tensor.pin_memory: _pin_memory,
    _Tensor.is_pinned: lambda tensor, device=None: places.is_pinned(tensor),
    torch.device: _device,
    torch._C._nn._parse_to: _parse_to,
}
