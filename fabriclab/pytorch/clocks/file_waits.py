"""Lets ranks meet through files: a write has its place in virtual time, and a wait for one lets time pass."""

from __future__ import annotations

import fcntl
import functools
import os
import pathlib
import shutil
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch

from fabriclab.core.units import SECOND, US
from fabriclab.pytorch.clocks.callers import is_for_the_script
from fabriclab.pytorch.clocks.helpers import is_main_thread
from fabriclab.pytorch.clocks.host import Host
from fabriclab.pytorch.files import NOT_THE_USERS

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# Making a folder takes no turn, or `if not exists(path): makedirs(path)` would fail on all ranks but one.
_CHANGES = "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink"
_LISTINGS = "os.listdir", "os.scandir"
_EVENTS = frozenset(("open", *_CHANGES, *_LISTINGS))
_PATHS_REMEMBERED = 4096
# A rank tries a lock again after this share of the time that it has waited, within these bounds.
_SHARE_OF_A_WAIT_FOR_A_LOCK = 50
_SHORTEST_PAUSE = 50 * US
_LONGEST_PAUSE = SECOND


def _replace(module: ModuleType, name: str, wrap: Callable[[Any], Any]) -> None:
    wrapper = wrap(getattr(module, name))
    # A pickle, as for a pool of processes, finds a function by this name.
    wrapper.__module__ = module.__name__
    setattr(module, name, wrapper)


@functools.cache
def _note_a_shared_removal_once(rank: int) -> None:
    sys.stderr.write(
        f"note: rank {rank} found a file and went to remove it just as another rank did; "
        "real ranks may fail there, so leave that to one of them\n"
    )


class FileWaits:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._clock = host.clock
        # The time at which the rank was last given the floor. It has that until time passes.
        self._floor_at = -1
        self._missed: set[str] = set()
        self._last_read: object = None
        # What the main thread has found to exist, and the time at which it did.
        self._found: set[str] = set()
        self._found_at = -1

    def install(self) -> None:
        sys.addaudithook(self._on_event)
        for name in ("exists", "isfile", "isdir"):
            _replace(os.path, name, self._noting_misses)
        for name in ("exists", "is_file", "is_dir"):
            setattr(pathlib.Path, name, self._noting_misses(getattr(pathlib.Path, name)))
        for name in ("flock", "lockf"):
            setattr(fcntl, name, self._in_virtual_time(getattr(fcntl, name)))
        for owner, name in (os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree"):
            _replace(owner, name, self._sharing_the_removal)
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
            elif arguments and self._has_rivals() and is_for_the_script(sys._getframe().f_back):
                self._found_just_now().add(str(arguments[0]))
            return is_there

        return test_and_note

    def _found_just_now(self) -> set[str]:
        if self._found_at != self._host.xpu.now_ps:
            self._found = set()
            self._found_at = self._host.xpu.now_ps
        return self._found

    def _sharing_the_removal(self, remove: Callable[..., None]) -> Callable[..., None]:
        """Real ranks seldom run `if exists(path): remove(path)` at one instant, but ours always do."""

        @functools.wraps(remove)
        def remove_in_turn(path: Any, *arguments: Any, **options: Any) -> None:
            if self._has_rivals() and is_for_the_script(sys._getframe().f_back):
                was_found = str(path) in self._found_just_now() and os.path.lexists(path)
                self._before_write(path)
                if was_found and not os.path.lexists(path):
                    _note_a_shared_removal_once(self._host.xpu.launch.rank)
                    return
            remove(path, *arguments, **options)

        return remove_in_turn

    def _in_virtual_time(self, lock: Callable[..., Any]) -> Callable[..., Any]:
        """A rank that blocked on a lock would stop the clock, and the lock's holder with it."""
        xpu = self._host.xpu

        @functools.wraps(lock)
        def lock_in_turn(file: Any, operation: int, *extent: int) -> Any:
            frame = sys._getframe().f_back
            if not (frame and self._has_rivals() and is_for_the_script(frame)):
                return lock(file, operation, *extent)
            start_ps = xpu.now_ps
            while True:
                self._take_floor()
                try:
                    # `lockf` takes no other flag with LOCK_UN.
                    flag = 0 if operation == fcntl.LOCK_UN else fcntl.LOCK_NB
                    return lock(file, operation | flag, *extent)
                except BlockingIOError:
                    if operation & fcntl.LOCK_NB:
                        self._clock.note_look_again()
                        raise
                pause_ps = (xpu.now_ps - start_ps) // _SHARE_OF_A_WAIT_FOR_A_LOCK
                self._clock.sleep(
                    min(max(pause_ps, _SHORTEST_PAUSE), _LONGEST_PAUSE) / SECOND, sys._getframe()
                )

        return lock_in_turn

    def _note_look(self, path: object, frame: FrameType | None) -> None:
        if not self._clock.is_in_use or not is_for_the_script(frame):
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
        elif not is_for_the_script(frame):
            # What a library writes depends on its caches, and the run's times must not.
            return
        elif event in _CHANGES or arguments[2] & _WRITING:
            self._before_write(arguments[0])
        elif not os.access(arguments[0], os.F_OK):
            self._note_look(arguments[0], frame)
        elif self._clock.is_in_use and is_main_thread():
            # The script may be waiting for what is in the file to change.
            if arguments[0] == self._last_read:
                self._clock.note_look_again()
            self._last_read = arguments[0]

    def _has_rivals(self) -> bool:
        """Whether this is a rank's main thread, and other ranks may use the same files."""
        return self._clock.is_in_use and is_main_thread() and self._host.xpu.launch.size > 1

    def _before_write(self, path: Any) -> None:
        if self._has_rivals() and not NOT_THE_USERS.search(str(pathlib.Path(os.fsdecode(path)).absolute())):
            self._take_floor()

    def _take_floor(self) -> None:
        xpu = self._host.xpu
        if xpu.now_ps != self._floor_at:
            self._host.ask("floor")
            self._floor_at = xpu.now_ps
