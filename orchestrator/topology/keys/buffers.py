"""What a change to a switch's keys comes to, since it has either equal queues or one shared buffer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fabriclab.model.settings import SwitchSettings


def amended_switch(switch: SwitchSettings, changes: Mapping[str, Any]) -> SwitchSettings:
    """A new `buffer` ends the sharing, unless a `shared_buffer` is given with it."""
    implied: dict[str, Any] = {"shared_buffer": 0} if "buffer" in changes else {}
    return replace(switch, **{**implied, **changes})
