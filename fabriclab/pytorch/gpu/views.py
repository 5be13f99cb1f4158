"""Tells the script from PyTorch, and changes PyTorch's functions for one of them or for both."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

# The code in these packages knows that it runs on the CPU.
_INSIDERS = "torch.", "fabriclab.", "functorch."
# PyTorch's test harness is a script like any other.
_OUTSIDERS = "torch.testing._internal."
# So are these of PyTorch's functions, which only check for a version of CUDA or NCCL.
_CHECKS = ("_check_comm_hook",)
# These functions only pass a call on.
_GO_BETWEENS = "__torch_function__", "handle_torch_function"

Function = Callable[..., Any]


def is_script(frame: FrameType | None) -> bool:
    """Whether this frame belongs to the script or to one of its libraries."""
    while frame and frame.f_code.co_name in _GO_BETWEENS:
        frame = frame.f_back
    if frame is None or frame.f_code.co_name in _CHECKS:
        return True
    module = f"{frame.f_globals.get('__name__')}."
    return not module.startswith(_INSIDERS) or module.startswith(_OUTSIDERS)


def script_is_calling() -> bool:
    """Whether the script has called the function that asks."""
    return is_script(sys._getframe(1).f_back)


def replace(owner: Any, name: str, ours: Any) -> None:
    """Replaces a member of a class or a module, also in PyTorch's modules that have imported it already."""
    theirs = getattr(owner, name)
    setattr(owner, name, ours)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("torch.") and getattr(module, "__dict__", {}).get(name) is theirs:
            setattr(module, name, ours)


def show_script(owner: Any, name: str, ours: Function) -> None:
    """The script's calls of this function go to ours, and PyTorch's go where they did."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def either(*arguments: Any, **options: Any) -> Any:
        return (ours if script_is_calling() else theirs)(*arguments, **options)

    replace(owner, name, either)


def attribute_for_script(name: str, ours: Callable[[Any], Any]) -> property:
    """Stands in a class for an attribute of its objects, which the script reads as `ours` gives it."""

    def read(owner: Any) -> Any:
        return ours(owner) if script_is_calling() else vars(owner)[name]

    return property(read, lambda owner, value: vars(owner).update({name: value}))


def translate_arguments(owner: Any, name: str, translate: Callable[[dict[str, Any]], None]) -> None:
    """Before each call, `translate` may change the arguments, which it gets by name with their defaults."""
    theirs = getattr(owner, name)
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def translated(*arguments: Any, **options: Any) -> Any:
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        translate(bound.arguments)
        return theirs(*bound.args, **bound.kwargs)

    replace(owner, name, translated)


def giving(value: Any) -> Function:
    return lambda *_, **__: value


@functools.cache
def note(text: str) -> None:
    """Says once for the job that something differs from a GPU."""
    if os.environ.get("RANK") == "0":
        sys.stderr.write(f"note: with --as-gpu, {text}\n")
