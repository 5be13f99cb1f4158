"""Lets ranks meet through files: a write has its place in virtual time, and a wait for one lets time pass."""

from __future__ import annotations

import functools
import os
import pathlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from fabriclab.pytorch.clocks.callers import Caller, caller_of, first_outside_python
from fabriclab.pytorch.clocks.helpers import is_main_thread
from fabriclab.pytorch.clocks.host import Host
from fabriclab.pytorch.files import NOT_THE_USERS

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_CHANGES = "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink"
_LISTINGS = "os.listdir", "os.scandir"
_EVENTS = frozenset(("open", *_CHANGES, *_LISTINGS))
_PATHS_REMEMBERED = 4096


class FileWaits:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._clock = host.clock
        # The time at which the rank was last given the floor. It has that until time passes.
        self._floor_at = -1
        self._missed: set[str] = set()

    def install(self) -> None:
        sys.addaudithook(self._on_event)
        for name in ("exists", "isfile", "isdir"):
            setattr(os.path, name, self._noting_misses(getattr(os.path, name)))
        for name in ("exists", "is_file", "is_dir"):
            setattr(pathlib.Path, name, self._noting_misses(getattr(pathlib.Path, name)))
        # torch.save opens its file in C++, which raises no event.
        open_writer = torch.serialization._open_zipfile_writer

        def open_in_order(file: Any) -> Any:
            if isinstance(file, str | os.PathLike):
                self._before_write(file)
            return open_writer(file)

        torch.serialization._open_zipfile_writer = open_in_order

    def _noting_misses(self, test: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(test)
        def test_and_note(*arguments: Any, **options: Any) -> bool:
            is_there = test(*arguments, **options)
            if not is_there:
                self._note_look(arguments[:1], sys._getframe().f_back)
            return is_there

        return test_and_note

    def _note_look(self, path: object, frame: FrameType | None) -> None:
        if not self._clock.is_in_use or caller_of(first_outside_python(frame)) is not Caller.SCRIPT:
            return
        if len(self._missed) > _PATHS_REMEMBERED:
            self._missed.clear()
        self._clock.note_missing_file(is_the_same_again=repr(path) in self._missed)
        self._missed.add(repr(path))

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        frame = sys._getframe().f_back
        if event in _LISTINGS:
            self._note_look(arguments[0], frame)
        elif caller_of(first_outside_python(frame)) is not Caller.SCRIPT:
            # What a library writes depends on its caches, and the run's times must not.
            return
        elif event in _CHANGES or arguments[2] & _WRITING:
            self._before_write(arguments[0])
        elif not os.access(arguments[0], os.F_OK):
            self._note_look(arguments[0], frame)

    def _before_write(self, path: Any) -> None:
        xpu = self._host.xpu
        if not self._clock.is_in_use or not is_main_thread() or xpu.launch.size == 1:
            return
        whole_path = str(pathlib.Path(os.fsdecode(path)).absolute())
        if xpu.now_ps != self._floor_at and not NOT_THE_USERS.search(whole_path):
            self._host.ask("floor")
            self._floor_at = xpu.now_ps
