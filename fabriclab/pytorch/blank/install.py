"""Prepares a rank's process for `--fidelity timing`."""

from __future__ import annotations

import threading
from typing import Any

import torch

from fabriclab.nodes.script.messages import Launch
from fabriclab.pytorch.blank.memory import is_blank, let_storages_resize
from fabriclab.pytorch.blank.operators import Blanking
from fabriclab.pytorch.blank.reading import guard_reads
from fabriclab.pytorch.blank.saving import guard_checkpoints


def without_data(launch: Launch) -> Blanking:
    """Gives the mode that the script is to run in."""
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        raise RuntimeError(f"--fidelity timing cannot work with PyTorch {torch.__version__}; install 2.13")
    let_storages_resize()
    guard_reads()
    _draw_truncated_once()
    guard_checkpoints(launch)
    mode = Blanking()
    _enter_in_every_thread(mode)
    return mode


def _draw_truncated_once() -> None:
    """`trunc_normal_` draws until every element is within its bounds, which a stand-in may never be."""
    draw = torch.nn.init._no_grad_trunc_normal_

    def draw_unless_blank(
        tensor: Any, mean: float, std: float, low: float, high: float, **options: Any
    ) -> Any:
        with torch.no_grad():
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            if tensor.requires_grad or is_blank(local):
                return tensor.clamp_(low, high)
        return draw(tensor, mean, std, low, high, **options)

    torch.nn.init._no_grad_trunc_normal_ = draw_unless_blank


def _enter_in_every_thread(mode: Blanking) -> None:
    """A thread starts with no mode, and so would compute on a blank's zeros as if they were data."""
    start = threading.Thread.start

    def start_in_mode(thread: Any) -> None:
        run = thread.run

        def run_in_mode() -> None:
            del thread.run
            # Entering the mode itself would also change flags that all threads share.
            torch._C._push_on_torch_dispatch_stack(mode)
            try:
                run()
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        thread.run = run_in_mode
        start(thread)

    threading.Thread.start = start_in_mode  # type: ignore[assignment, method-assign]
