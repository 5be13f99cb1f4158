"""Keeps blanks from passing for a trained model, and from taking the place of one.

A blank is saved as its shape, which only a run at this fidelity can load. Checkpoints that were there before
the run are never changed: as in a replay, what would be written over one goes to a copy.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import torch

from fabriclab.nodes.script.messages import Launch, Repeat
from fabriclab.pytorch.blank.memory import NoData, StandIn, is_blank, new_blank, stand_in_of
from fabriclab.pytorch.blank.reading import warn_once
from fabriclab.pytorch.files import CopyOnWrite

_CHECKPOINT_NAME = re.compile(
    r"\.(pt|pth|bin|ckpt|safetensors|distcp|metadata|pkl|npy|npz|tar)$"
    # Hugging Face and DeepSpeed cannot load a checkpoint without these.
    r"|(config|\.index|trainer_state)\.json$|(^|/)latest$"
)
_BYTES_LOOKED_AT = 4096
_NO_WEIGHTS = "This file has no weights, since fabriclab wrote it at --fidelity timing.\n"
_is_guarding = False


def saved_at_fidelity_timing(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any, stand_in: StandIn, requires_grad: bool
) -> Any:
    """Loads a blank. Elsewhere `torch.load` refuses the file, and shows this name as it does."""
    if not _is_guarding:
        raise NoData("this checkpoint has no weights, since it was saved at --fidelity timing")
    return new_blank(shape, strides, dtype, stand_in).requires_grad_(requires_grad)


def guard_checkpoints(launch: Launch) -> None:
    global _is_guarding
    _is_guarding = True
    _pickle_shapes()
    if importlib.util.find_spec("safetensors"):
        _guard_safetensors(importlib.import_module("safetensors.torch"))
    is_replay = launch.repeat and launch.repeat.first_run_started is None
    # A replay guards every file already.
    if not is_replay:
        _KeptCheckpoints(_copies_for(launch)).install()


def _pickle_shapes() -> None:
    reduce = torch.Tensor.__reduce_ex__

    def reduce_to_shape(tensor: Any, protocol: int) -> Any:
        if not is_blank(tensor):
            return reduce(tensor, protocol)
        form = tuple(tensor.shape), tensor.stride(), tensor.dtype
        return saved_at_fidelity_timing, (*form, stand_in_of(tensor), tensor.requires_grad)

    torch.Tensor.__reduce_ex__ = reduce_to_shape
    torch.serialization.add_safe_globals([saved_at_fidelity_timing])


def _guard_safetensors(library: Any) -> None:
    """Its format has no place for a shape without data, and gigabytes of zeros would load as weights."""
    save = library.save_file

    @functools.wraps(save)
    def save_unless_blank(tensors: dict[str, Any], filename: Any, *rest: Any, **options: Any) -> None:
        if any(map(is_blank, tensors.values())):
            warn_once(f"{filename} gets no weights and cannot be loaded, since the tensors have no data")
            Path(filename).write_text(_NO_WEIGHTS)
        else:
            save(tensors, filename, *rest, **options)

    library.save_file = save_unless_blank


def _copies_for(launch: Launch) -> Repeat:
    """The first rank to get here notes when the run began, for all ranks and all their restarts."""
    copies = Path(launch.store).with_name("copies")
    start = copies / "start"
    start.mkdir(parents=True, exist_ok=True)
    return Repeat(first_run_started=None, started=start.stat().st_ctime_ns, copies=str(copies))


class _KeptCheckpoints(CopyOnWrite):
    """Logs and other text are the script's to write."""

    run = "a run at --fidelity timing"

    def install(self) -> None:
        super().install()
        os.remove = functools.partial(self._remove_unless_kept, os.remove)
        os.unlink = functools.partial(self._remove_unless_kept, os.unlink)

    def _remove_unless_kept(self, remove: Any, path: Any, *, dir_fd: int | None = None) -> None:
        """`torch.distributed.checkpoint` removes its old index before it moves the new one there.

        Removing a whole tree, which goes by `dir_fd`, is still refused, since its folders could not go.
        """
        if dir_fd is None and self._is_kept(path):
            _warn_of_keeping(path)
        else:
            remove(path, dir_fd=dir_fd)

    def _is_kept(self, path: Any, folder: int | None = None) -> bool:
        if not super()._is_kept(path, folder):
            return False
        if _CHECKPOINT_NAME.search(os.fsdecode(path)):
            return True
        try:
            with self._open(path, "rb", opener=functools.partial(os.open, dir_fd=folder)) as file:
                return b"\0" in file.read(_BYTES_LOOKED_AT)
        except OSError:
            return False

    def _path_for(self, path: Any, mode: str) -> Any:
        chosen = super()._path_for(path, mode)
        if chosen is not path and set(mode) & set("wa+"):
            _warn_of_keeping(path)
        return chosen


def _warn_of_keeping(path: Any) -> None:
    warn_once(
        f"{os.fsdecode(path)} is left as it was, since a run at --fidelity timing has no data; "
        "what the script writes to it lasts only for this run"
    )
