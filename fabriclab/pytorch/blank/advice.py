"""At `--fidelity full`, names the flags for a model that is too large, before the memory runs out."""

from __future__ import annotations

from typing import Any

import psutil
import torch

from fabriclab.core.units import format_size
from fabriclab.pytorch.blank.reading import warn_once

# Training holds the weights, their gradients and Adam's two states.
_COPIES_IN_TRAINING = 4


def warn_of_large_models(ranks: int) -> None:
    """One rank calls it, and takes the others to build what it does."""
    process = psutil.Process()
    memory_at_start = process.memory_info().rss
    memory = psutil.virtual_memory().total
    on_meta = 0
    built = 0

    def check(module: Any, name: str, weight: Any) -> None:
        nonlocal on_meta, built
        if (
            torch.compiler.is_compiling()
            or type(weight) is not torch.nn.Parameter
            or weight.layout != torch.strided
        ):
            return
        if weight.is_meta:
            # Such a model is sharded before it gets memory, so all ranks together hold one copy.
            on_meta += weight.nbytes
        else:
            built += weight.nbytes
        # What was built may have been freed since.
        held = min(built, process.memory_info().rss - memory_at_start)
        if _COPIES_IN_TRAINING * (on_meta + ranks * held) > memory:
            warn_once(
                f"the script's model may not fit in this machine's {format_size(memory)}; "
                "to run it without data, add --fidelity timing --set transport.burst=auto"
            )

    torch.nn.modules.module.register_module_parameter_registration_hook(check)
