"""How much of a fabric a run models. Each fidelity is checked against the one before it."""

from __future__ import annotations

import enum
from collections.abc import Callable

from fabriclab.core.errors import ConfigError, suggest

NOT_VERIFIED = "no data was verified"


class Fidelity(enum.StrEnum):
    # Real bytes cross in frames, and every result is checked.
    FULL = "full"
    # The same devices, frames and faults, but a payload has only a length.
    TIMING = "timing"
    # No frames: each message is a flow with its fair share of the links.
    FLOW = "flow"

    @property
    def has_bytes(self) -> bool:
        return self is Fidelity.FULL

    @property
    def has_frames(self) -> bool:
        return self is not Fidelity.FLOW

    def covers(self, least: Fidelity) -> bool:
        """Whether it models all that `least` does."""
        order = list(Fidelity)
        return order.index(self) <= order.index(least)

    def as_option(self, spell: Callable[[str], str]) -> str:
        """How to ask for it: as a flag, as a keyword, or as the key of a file."""
        name = spell("fidelity")
        if name.startswith("--"):
            return f"{name} {self}"
        return f'{name}="{self}"' if name == "fidelity" else f"'fidelity: {self}'"

    def refusal(self, subject: str, least: Fidelity, spell: Callable[[str], str]) -> str:
        """Why `subject`, which needs the fidelity `least`, cannot run at this one."""
        lacking = "real bytes" if least.has_bytes else "frames"
        return f"{subject} needs {lacking}, which fidelity {self} does not have; use {least.as_option(spell)}"


def parse_fidelity(value: object) -> Fidelity:
    word = str(value).strip().lower()
    if word not in list(Fidelity):
        raise ConfigError(f"'{value!s:.60}' is not a fidelity; {suggest(word, list(map(str, Fidelity)))}")
    return Fidelity(word)
