"""The kinds of cable, and what a change to a link's keys comes to."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from fabriclab.core import PACKAGE
from fabriclab.core.errors import ConfigError
from fabriclab.link import fec
from fabriclab.model.settings import LinkSettings
from fabriclab.orchestrator.files.validation import Chance, Length, Model, Time, validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml

# For a length with no optics.
_FIBRE = "fro"
_USUAL_FEC = "rs544"
# A link that harms a greater share of its frames may well stay silent for `transport.give_up`.
WORST_USABLE_LOSS = 0.5


class Optics(Model):
    per_metre: Time
    latency: Time
    reach: Length
    ber: Chance
    watts: float
    cost: float
    failures_per_year: float


@functools.cache
def optics_named(name: str) -> Optics:
    return validate(Optics, read_yaml(PACKAGE / "orchestrator/topology/keys/optics.yaml").part(name))


def amended(link: LinkSettings, changes: Mapping[str, Any]) -> LinkSettings:
    """New optics bring their error rate, and a FEC if there was none; a new length brings its delay."""
    implied: dict[str, Any] = {}
    if "optics" in changes:
        implied = {
            "ber": optics_named(changes["optics"]).ber,
            "fec": _USUAL_FEC if link.fec == "none" else link.fec,
        }
    link = replace(link, **{**implied, **changes})
    optics = optics_named(link.optics) if link.optics else None
    if link.length is not None and "delay" not in changes and ("length" in changes or "optics" in changes):
        link = replace(link, delay=link.length * optics_named(link.optics or _FIBRE).per_metre // 1000)
    if optics and (link.length or 0) > optics.reach:
        raise ConfigError(
            f"{link.optics} reaches {optics.reach / 1000:g} m, not {(link.length or 0) / 1000:g}; "
            "shorten the cable, or use other optics"
        )
    if link.storm and link.flow_control != "pfc":
        raise ConfigError("a storm is of pause frames; set links.flow_control to pfc")
    if link.flit and link.flit_overhead >= link.flit:
        raise ConfigError(f"a flit of {link.flit} bytes has no room beside its overhead; lower flit_overhead")
    return replace(link, latency=(optics.latency if optics else 0) + fec.latency(link.fec, link.rate))


def harm(link: LinkSettings, frame: int) -> float:
    """No less than the chance that a frame of that size does not get across whole."""
    return link.loss + link.corrupt + (fec.frame_loss(link.fec, link.ber, frame) if link.ber else 0)
