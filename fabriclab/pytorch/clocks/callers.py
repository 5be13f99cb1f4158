"""Whose code a frame runs, which decides whether it gets the virtual clock or the host's."""

from __future__ import annotations

import dis
import enum
import functools
import os
import sysconfig
from types import CodeType, FrameType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = "/site-packages/", "/dist-packages/"
# These parts of the standard library time the script, and wait for nothing of the host's.
_STOPWATCHES = "timeit", "logging"
# What these do depends on their caches, and a virtual clock would carry that into the run.
_COMPILERS = "torch._dynamo", "torch._inductor", "torch._functorch", "torch.fx"
# These open files for the script in a replay or at `--fidelity timing`, which must not change its times.
_GUARDS_OF_FILES = "fabriclab.pytorch.files", "fabriclab.pytorch.blank.saving"


class Caller(enum.Enum):
    SCRIPT = enum.auto()
    LIBRARY = enum.auto()
    STOPWATCH = enum.auto()
    # The package `filelock`, which sleeps while another rank's process holds a lock.
    FILE_LOCK = enum.auto()
    STANDARD = enum.auto()
    # fabriclab itself, or a compiler.
    MACHINERY = enum.auto()


def caller_of(frame: FrameType | None) -> Caller:
    if frame is None:
        return Caller.STANDARD
    return _classify(frame.f_code.co_filename, str(frame.f_globals.get("__name__")))


@functools.cache
def _classify(file: str, module: str) -> Caller:
    package = module.partition(".")[0]
    if module == "__main__":
        return Caller.SCRIPT
    if package == "fabriclab" or module.startswith(_COMPILERS):
        return Caller.MACHINERY
    if package == "filelock":
        return Caller.FILE_LOCK
    if any(folder in file for folder in _INSTALLED):
        return Caller.LIBRARY
    if file.startswith((_STANDARD_LIBRARY, "<frozen ")):
        return Caller.STOPWATCH if module in _STOPWATCHES else Caller.STANDARD
    return Caller.SCRIPT


def is_for_the_script(frame: FrameType | None) -> bool:
    """Whether the script itself has asked for this, perhaps through the standard library or `filelock`."""
    while frame is not None and _is_a_go_between(frame):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return False
        frame = frame.f_back
    return caller_of(frame) is Caller.SCRIPT


def _is_a_go_between(frame: FrameType) -> bool:
    is_a_guard = frame.f_globals.get("__name__") in _GUARDS_OF_FILES
    return is_a_guard or caller_of(frame) in (Caller.STANDARD, Caller.FILE_LOCK)


def is_in_a_loop(frame: FrameType) -> bool:
    return any(frame.f_lasti in loop for loop in _loops_of(frame.f_code))


@functools.cache
def _loops_of(code: CodeType) -> list[range]:
    jumps = [each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel]
    return [range(jump.argval, jump.offset) for jump in jumps if jump.argval < jump.offset]
