"""Has PyTorch's warnings name the script's line, and not that of a wrapper of ours."""

from __future__ import annotations

import sys
import traceback
import warnings
from pathlib import Path

import torch

_OURS = f"{Path(__file__).parent}/"
_TORCH = f"{torch.__path__[0]}/"


def place_warnings_in_the_script() -> None:
    """A warning from C++ is given the innermost frame of Python, which is often a wrapper or a mode."""
    show = vars(warnings)["_showwarnmsg"]

    def show_at_the_caller(message: warnings.WarningMessage) -> None:
        if message.filename.startswith(_OURS):
            for frame, line in traceback.walk_stack(sys._getframe()):
                if not frame.f_code.co_filename.startswith((_OURS, _TORCH)):
                    message.filename = frame.f_code.co_filename
                    message.lineno = line
                    break
        show(message)

    vars(warnings)["_showwarnmsg"] = show_at_the_caller
