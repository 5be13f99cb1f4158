"""The section `nccl`, and the bundled constants that stand in for the keys that it leaves out."""

from __future__ import annotations

import functools
from typing import Annotated

import msgspec

from fabriclab.core import PACKAGE
from fabriclab.model.nccl import Beliefs, Ceilings
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.validation import ABSENT, Delay, Model, Rate, counted, one_of, validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml

AUTO = "auto"
MOST_CHANNELS = 64


class NcclFigures(Model):
    """What the library takes. By default each has the value of the GPU generation."""

    launch: Delay = ABSENT
    """From a call until its kernel runs."""
    ll128_start: Delay = ABSENT
    """What a ring or tree in LL128 takes once, beyond the launch."""
    simple_start: Delay = ABSENT
    """The same in Simple."""
    nvls_start: Delay = ABSENT
    """The same for NVLS and the NVLS tree."""
    ll_hop: Delay = ABSENT
    """What a GPU takes before each message in LL."""
    ll128_hop: Delay = ABSENT
    """The same in LL128."""
    simple_hop: Delay = ABSENT
    """The same in Simple."""
    ll_proxy: Delay = ABSENT
    """What the CPU's proxy threads add to a message in LL that leaves its node."""
    ll128_proxy: Delay = ABSENT
    """The same in LL128."""
    simple_proxy: Delay = ABSENT
    """The same in Simple."""
    ll_rate: Rate = ABSENT
    """The data that one channel's thread block can move in LL."""
    channel_rate: Rate = ABSENT
    """The same in LL128 and Simple."""


class NcclKeys(NcclFigures):
    """The settings of `library: nccl`."""

    gpu: Annotated[str, one_of("a100", "h100", "b200")] = "h100"
    """The generation whose constants apply."""
    algorithm: Annotated[str, one_of(AUTO, "ring", "tree", "nvls", "nvls-tree")] = AUTO
    """As NCCL_ALGO. A call that it cannot run chooses for itself."""
    protocol: Annotated[str, one_of(AUTO, "ll", "ll128", "simple")] = AUTO
    """As NCCL_PROTO."""
    channels: Annotated[int, counted(1, MOST_CHANNELS)] = MOST_CHANNELS
    """As NCCL_MAX_NCHANNELS: the most that a call may use."""

    def figures(self) -> NcclFigures:
        """All of them, with the bundled value of each that is not given."""
        given = {key: value for key, value in self.given().items() if key in NcclFigures.model_fields}
        return _bundled_figures(self.gpu).model_copy(update=given)


@functools.cache
def _constants() -> Document:
    return read_yaml(PACKAGE / "orchestrator/topology/keys/nccl.yaml")


@functools.cache
def _bundled_figures(gpu: str) -> NcclFigures:
    costs = _constants().data["costs"]
    # A generation that has not been fitted gives only what differs from the H100.
    return validate(NcclFigures, Document.of(costs["network"] | costs["h100"] | costs[gpu], "nccl.yaml"))


@functools.cache
def bundled_beliefs() -> Beliefs:
    return msgspec.convert(_constants().data["beliefs"], Beliefs, strict=False)


@functools.cache
def ceilings_of(gpu: str) -> Ceilings:
    return msgspec.convert(_constants().data["ceilings"][gpu], Ceilings, strict=False)
