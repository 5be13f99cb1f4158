"""The cables and switches of a fabric, with the settings of each."""

from __future__ import annotations

from typing import NamedTuple

from fabriclab.model.settings import LinkSettings, SwitchSettings
from fabriclab.model.wiring import Wiring


class Hardware(NamedTuple):
    wiring: Wiring
    # By channel.
    links: list[LinkSettings]
    # By address.
    switches: dict[int, SwitchSettings]
