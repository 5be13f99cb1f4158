"""Keeps a run that repeats another from disturbing, or leaning on, the files that the other left."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import io
import os
import re
import shutil
import stat
import sys
from pathlib import Path
from typing import Any

import torch

from fabriclab.core.rng import stable_hash
from fabriclab.nodes.script.messages import Repeat

# What Python, PyTorch, the hubs and the kernel keep for themselves.
NOT_THE_USERS = re.compile(r"/(__pycache__|\.cache|torchinductor_[^/]*)/|^/(proc|sys|dev)/")
_REMEDY = (
    "keep checkpoints in the run's own folder, which is {checkpoints} in args, or $FABRICLAB_CHECKPOINTS"
)


class StaleCheckpoint(RuntimeError):
    """It is no OSError, which a script would take for a missing file."""


def guard_files(repeat: Repeat) -> None:
    if repeat.first_run_started is None:
        CopyOnWrite(repeat).install()
    else:
        first_run = range(repeat.first_run_started, repeat.started)
        sys.addaudithook(functools.partial(_refuse_to_resume, first_run))


def _changed_at(path: Any, folder: int | None = None) -> int | None:
    """When a file of the user's last changed, in ns. None for any other path, and for an empty file."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        status = os.stat(path, dir_fd=folder)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode) or not status.st_size or NOT_THE_USERS.search(_real_path(path)):
        return None
    return status.st_ctime_ns


def _real_path(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _refuse_to_resume(first_run: range, event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        return
    path, _, flags = arguments
    if not flags & (os.O_WRONLY | os.O_TRUNC) and (_changed_at(path) or 0) in first_run:
        raise StaleCheckpoint(
            f"the drill's second run reads {_real_path(path)}, which its first run wrote, "
            f"so the two would not take the same steps; {_REMEDY}"
        )


class CopyOnWrite:
    """Copy-on-write for the files that were there before a replay. All ranks share the copies."""

    # What errors call the run.
    run = "a replay"

    def __init__(self, repeat: Repeat) -> None:
        self._started = repeat.started
        self._copies = Path(repeat.copies)
        self._open = io.open

    def install(self) -> None:
        builtins.open = self._open_a_copy
        io.open = self._open_a_copy
        os.replace = functools.partial(self._rename_to_a_copy, os.replace)
        os.rename = functools.partial(self._rename_to_a_copy, os.rename)
        # torch.save opens its file in C++.
        writer = torch.serialization._open_zipfile_writer
        torch.serialization._open_zipfile_writer = lambda file: writer(self._path_for(file, "w"))
        if importlib.util.find_spec("safetensors"):
            self._redirect_safetensors(importlib.import_module("safetensors"))
        sys.addaudithook(self._refuse_other_changes)

    def _redirect_safetensors(self, safetensors: Any) -> None:
        """safetensors opens its files in Rust."""
        save = safetensors.serialize_file
        load = safetensors.safe_open

        def save_a_copy(tensors: Any, filename: Any, *rest: Any, **options: Any) -> Any:
            return save(tensors, self._path_for(filename, "w"), *rest, **options)

        def load_a_copy(filename: Any, *rest: Any, **options: Any) -> Any:
            return load(self._path_for(filename, "r"), *rest, **options)

        safetensors.serialize_file = save_a_copy
        safetensors.safe_open = load_a_copy

    def _is_kept(self, path: Any, folder: int | None = None) -> bool:
        """Whether this is a file of the user's from before the replay."""
        changed = _changed_at(path, folder)
        return changed is not None and changed < self._started

    def _path_for(self, path: Any, mode: str) -> Any:
        """What to open in place of `path`: the file itself, or its copy once it is to be written."""
        if "x" in mode or not self._is_kept(path):
            return path
        copy = self._copies / f"{stable_hash(repr(_real_path(path))):x}"
        if "w" in mode or copy.exists():
            return str(copy)
        if "a" not in mode and "+" not in mode:
            return path
        with self._open(path, "rb") as source, self._open(copy, "wb") as target:
            shutil.copyfileobj(source, target)
        return str(copy)

    def _open_a_copy(self, file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        return self._open(self._path_for(file, mode), mode, *rest, **options)

    def _rename_to_a_copy(self, rename: Any, src: Any, dst: Any, **options: Any) -> None:
        if options or self._is_kept(src) or not self._is_kept(dst):
            rename(src, dst, **options)
        else:
            # The copies may be on another file system.
            shutil.move(src, self._path_for(dst, "w"))

    def _refuse_other_changes(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL:
                self._refuse_if_kept(path)
        elif event == "os.truncate":
            self._refuse_if_kept(arguments[0])
        elif event == "os.remove":
            self._refuse_if_kept(*arguments)
        elif event == "os.rename":
            source, target, source_folder, target_folder = arguments
            self._refuse_if_kept(source, source_folder)
            self._refuse_if_kept(target, target_folder)
            for within in Path(os.fsdecode(source)).rglob("*"):
                self._refuse_if_kept(within)

    def _refuse_if_kept(self, path: Any, folder: int = -1) -> None:
        if self._is_kept(path, None if folder == -1 else folder):
            raise StaleCheckpoint(f"{self.run} may not change or remove {os.fsdecode(path)}; {_REMEDY}")
