"""Random numbers on a GPU.

The host and the GPU draw from one generator, so that a script gets the numbers that it would get on the CPU.
But a script may seed the GPU apart, as for dropout that differs by rank while the host's data does not. The
GPU then has a state of its own, which is swapped in for each call, until the two states are equal again.
"""

from __future__ import annotations

from typing import Any

import torch

from fabriclab.pytorch.gpu import devices
from fabriclab.pytorch.gpu.views import Function, script_is_calling

_CpuGenerator = torch._C.Generator
_host = torch.default_generator


class Apart:
    # It is None while the GPU draws from the host's generator.
    state: Any = None
    # The seed of the next random operator on a DTensor, if the ranks have agreed on one.
    mesh_seed: int | None = None


def drawing_on_gpu(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if Apart.state is None:
        return func(*args, **kwargs)
    of_host = _host.get_state()
    _host.set_state(Apart.state)
    try:
        return func(*args, **kwargs)
    finally:
        Apart.state = _host.get_state()
        _host.set_state(of_host)


def _get_state(device: Any = None) -> Any:
    return _host.get_state() if Apart.state is None else Apart.state.clone()


def _set_state(new_state: Any, device: Any = None) -> None:
    """A rank computes on one GPU, so one state serves for all of them."""
    state = _CpuGenerator().set_state(new_state).get_state()
    is_shared = _bytes_of(state) == _bytes_of(_host.get_state())
    Apart.state = None if is_shared else state


def _bytes_of(state: Any) -> list[int]:
    """It runs no operator, which could be deferred or be given no data."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return list(state.tolist())


def _manual_seed(seed: int) -> None:
    if script_is_calling():
        _set_state(_CpuGenerator().manual_seed(int(seed)).get_state())
    else:
        # This is `torch.manual_seed`, which seeds the host next.
        Apart.state = None


def _initial_seed() -> int:
    return int(_CpuGenerator().set_state(_get_state()).initial_seed())


def _get_host_state() -> Any:
    """Activation checkpointing saves only this state, since it sees no GPU, so the GPU's goes along."""
    state = _host.get_state()
    if not script_is_calling():
        state._fabriclab_of_gpu = Apart.state, Apart.mesh_seed
    return state


def _set_host_state(new_state: Any) -> None:
    _host.set_state(new_state)
    if hasattr(new_state, "_fabriclab_of_gpu"):
        Apart.state, Apart.mesh_seed = new_state._fabriclab_of_gpu
    if Apart.state is not None:
        _set_state(Apart.state)


class _AnyGenerator(type(_CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_AnyGenerator):  # type: ignore[misc,valid-type]
    """`torch.Generator`. One for a GPU is the CPU's under another name."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if not devices.names_gpu(device):
            return _CpuGenerator(device)
        generator = super().__new__(cls)
        generator._stand_in = devices.stand_in(device)
        return generator

    def __init__(self, device: Any = "cpu") -> None:
        """`__new__` has done it all."""

    def __reduce__(self) -> Any:
        return Generator, (devices.as_script_sees(self._stand_in),), super().__reduce__()[2]

    @property
    def device(self) -> Any:
        return devices.as_script_sees(self._stand_in) if script_is_calling() else self._stand_in


def provide_generators() -> None:
    functions: dict[str, Function] = {
        "manual_seed": _manual_seed,
        "manual_seed_all": _manual_seed,
        "initial_seed": _initial_seed,
        # A seed from the operating system would not repeat.
        "seed": lambda: None,
        "seed_all": lambda: None,
        "get_rng_state": _get_state,
        "set_rng_state": _set_state,
        "get_rng_state_all": lambda: [_get_state() for _ in range(devices.count())],
        "set_rng_state_all": lambda new_states: _set_state(list(new_states)[devices.current()]),
    }
    vars(torch.cuda).update(functions)
    vars(torch.cuda.random).update(functions)
    torch.cuda.default_generators = (_host,) * devices.count()
    torch.get_rng_state = torch.random.get_rng_state = _get_host_state
    torch.set_rng_state = torch.random.set_rng_state = _set_host_state
    torch.Generator = Generator
