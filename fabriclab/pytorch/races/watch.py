"""Puts the checker in place. Without `--races` none of this is imported, and nothing is wrapped."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo import callback_handler

from fabriclab.pytorch.gpu.imports import on_import, watch_imports
from fabriclab.pytorch.races.calls import Calls
from fabriclab.pytorch.races.checker import Checker
from fabriclab.pytorch.races.events import Events
from fabriclab.pytorch.races.futures import Futures
from fabriclab.pytorch.races.operators import Watching, watch_readers
from fabriclab.pytorch.xpu_connection import XpuConnection

_COMPILED = "races inside torch.compile's kernels are not seen; to check them, set TORCHDYNAMO_DISABLE=1"


@contextlib.contextmanager
def watching_for_races(xpu: XpuConnection) -> Iterator[None]:
    """Enter it last, after every other change to PyTorch."""
    checker = Checker(xpu)
    futures = Futures(checker)
    calls = Calls(checker, futures)
    futures.install()
    calls.install()
    Events(checker).install(as_gpu=bool(xpu.launch.gpus))
    callback_handler.register_start_callback(lambda _: checker.report(_COMPILED))
    watch_readers(checker)
    watch_imports()
    on_import("torch.distributed.pipelining.stage", _greet_into_separate_tensors)
    with Watching(checker):
        yield
    calls.warn_of_the_unawaited()


def _greet_into_separate_tensors(pipelining: Any) -> None:
    """A middle stage receives from both neighbours into one tensor, which is harmless: nothing reads it."""
    stage = pipelining.PipelineStage
    greetings_of = stage._get_init_p2p_neighbors_ops

    def separate_greetings(self: Any) -> Any:
        greetings = greetings_of(self)
        for greeting in greetings:
            greeting.tensor = greeting.tensor.clone()
        return greetings

    stage._get_init_p2p_neighbors_ops = separate_greetings
