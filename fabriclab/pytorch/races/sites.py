"""The line of the user's own code at which an access is made."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
import sys
import sysconfig
import tokenize
from types import FrameType
from typing import NamedTuple

import torch

from fabriclab.core.failure import is_user_code
from fabriclab.nodes.races.marks import intended_lines

_INSTALLED = re.compile(r"/(site|dist)-packages/")
_PLUMBING = (f"{torch.__path__[0]}/", "<frozen ", "<eval_with_key>")
_PYTHONS_OWN = f"{sysconfig.get_path('stdlib')}/"


class Site(NamedTuple):
    file: str
    line: int

    @property
    def is_intended(self) -> bool:
        return self.line in _intended_in(self.file)


def here() -> Site:
    """If only installed code is running, as in a library's thread, it is the innermost line of that."""
    frame: FrameType | None = sys._getframe(1)
    in_a_library = None
    while frame:
        file = frame.f_code.co_filename
        if not _is_plumbing(file):
            if not _is_installed(file):
                return Site(file, frame.f_lineno)
            in_a_library = in_a_library or Site(file, frame.f_lineno)
        frame = frame.f_back
    return in_a_library or Site("<PyTorch>", 0)


@functools.cache
def _is_plumbing(file: str) -> bool:
    is_pythons = file.startswith(_PYTHONS_OWN) and not _is_installed(file)
    # The rank's process was started with a string of code.
    return is_pythons or file.startswith(_PLUMBING) or file == "<string>" or not is_user_code(file)


@functools.cache
def _is_installed(file: str) -> bool:
    return bool(_INSTALLED.search(file))


@functools.cache
def _intended_in(file: str) -> set[int]:
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        return intended_lines("".join(linecache.getlines(file)))
    return set()
