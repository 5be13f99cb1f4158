"""How much of a fabric a run models. Each fidelity is checked against the one before it."""

import enum


class Fidelity(enum.StrEnum):
    # Real bytes cross in frames, and every result is checked.
    FULL = "full"
    # The same devices, frames and faults, but a payload has only a length.
    TIMING = "timing"
    # No frames: each message is a flow with its fair share of the links.
    FLOW = "flow"
