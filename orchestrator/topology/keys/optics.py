"""The kinds of cable, and what a change to a link's keys comes to."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fabriclab.core import PACKAGE
from fabriclab.link import fec
from fabriclab.model.settings import Fec, FlowControl, LinkSettings
from fabriclab.orchestrator.files.document import KeysConflict
from fabriclab.orchestrator.files.validation import Chance, Delay, Length, Model, validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml

# A cable with a length but no optics has the propagation delay of these optics' fibre.
_FIBRE = "fro"
_USUAL_FEC = Fec.RS544
_MM_PER_METRE = 1000
# A link that loses a greater share of its frames may well stay silent for `transport.give_up`.
WORST_USABLE_LOSS = 0.5


class Optics(Model):
    """One entry of optics.yaml, which gives the units and the sources."""

    per_metre: Delay
    latency: Delay
    reach: Length
    ber: Chance
    watts: float
    cost: float
    failures_per_year: float


@functools.cache
def optics_named(name: str) -> Optics:
    return validate(Optics, read_yaml(PACKAGE / "orchestrator/topology/keys/optics.yaml").part(name))


def amended(link: LinkSettings, changes: Mapping[str, Any]) -> LinkSettings:
    """The link with these keys changed, and with what they imply unless that is given too.

    New optics bring their bit error rate, and a FEC if there was none. A new length brings its delay.
    """
    implied: dict[str, Any] = {}
    if "optics" in changes:
        implied["ber"] = optics_named(changes["optics"]).ber
        implied["fec"] = _USUAL_FEC if link.fec == Fec.NONE else link.fec
    link = replace(link, **{**implied, **changes})
    if link.length is not None and "delay" not in changes and ("length" in changes or "optics" in changes):
        link = replace(link, delay=propagation_delay(link.length, link.optics))
    _check(link)
    optics_latency = optics_named(link.optics).latency if link.optics else 0
    return replace(link, latency=optics_latency + fec.latency(link.fec, link.rate))


def propagation_delay(length_mm: int, optics: str | None = None) -> int:
    return length_mm * optics_named(optics or _FIBRE).per_metre // _MM_PER_METRE


def _check(link: LinkSettings) -> None:
    if link.optics and link.length:
        reach = optics_named(link.optics).reach
        if link.length > reach:
            raise KeysConflict(
                f"{link.optics} reaches {reach / _MM_PER_METRE:g} m, not {link.length / _MM_PER_METRE:g}; "
                "shorten the cable, or use other optics",
                keys=("length", "optics"),
            )
    if link.storm and link.flow_control != FlowControl.PFC:
        raise KeysConflict(
            "a storm is of pause frames; set links.flow_control to pfc", ("storm", "flow_control")
        )
    if link.flit and link.flit_overhead >= link.flit:
        problem = f"a flit of {link.flit} bytes has no room beside its overhead; lower flit_overhead"
        raise KeysConflict(problem, keys=("flit", "flit_overhead"))


def harm(link: LinkSettings, frame: int) -> float:
    """An upper bound on the chance that a frame of that size is lost or damaged on this link."""
    lost_to_bit_errors = fec.frame_loss(link.fec, link.ber, frame) if link.ber else 0
    return link.loss + link.corrupt + lost_to_bit_errors
