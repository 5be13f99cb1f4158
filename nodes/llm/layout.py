"""How a step is split over ranks.

Ranks are numbered as in Megatron-LM: the tensor group varies fastest, then context, then data, and the
pipeline's stage slowest. Expert groups are cut from the ranks of context and data together.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import whole_number
from fabriclab.nodes.job_kinds.reader import OptionReader
from fabriclab.nodes.llm.model import MAX_END_LAYERS, MAX_LAYERS, MAX_SEQ, Model, parse_flag
from fabriclab.numerics.dtypes import Array

MAX_WAYS = 2**15
MAX_ZERO = 3
_MAX_BATCH = 2**24
# Without `global_batch`, a pipeline gets this many microbatches for each of its stages.
_MICROBATCHES_PER_STAGE = 4


class Recompute(enum.StrEnum):
    NONE = "none"
    SELECTIVE = "selective"
    FULL = "full"


class Peers(enum.Enum):
    """The kinds of group in which the ranks of one stage make collective calls."""

    TENSOR = enum.auto()
    CONTEXT = enum.auto()
    EXPERT = enum.auto()
    # The ranks that have the same weights, and those that have the same routed experts.
    DATA = enum.auto()
    EXPERT_DATA = enum.auto()


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are the job's parameters."""

    tp: int
    pp: int
    dp: int
    cp: int
    ep: int
    vp: int
    zero: int
    recompute: Recompute
    sequence_parallel: bool
    seq: int
    micro_batch: int
    global_batch: int
    # The first and last chunks of the pipeline together have this many layers fewer than two others.
    end_layers: int

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def ranks(self) -> int:
        return self.pp * self.stage_ranks

    @property
    def microbatches(self) -> int:
        return self.global_batch // (self.dp * self.micro_batch)

    @property
    def chunks(self) -> int:
        """The parts into which the layers are cut. Chunk c is on stage c modulo `pp`."""
        return self.pp * self.vp

    @property
    def tokens(self) -> int:
        """Those of a microbatch that one tensor group works on."""
        return self.micro_batch * self.seq // self.cp

    @property
    def tokens_held(self) -> int:
        """Those of them that one rank has between two layers."""
        return self.tokens // self.tp if self.sequence_parallel else self.tokens

    def layers_of(self, chunk: int, model: Model) -> range:
        """The output layer computes more than the embedding, so it gets the larger half of `end_layers`."""
        each = (model.layers + self.end_layers) // self.chunks
        first = chunk * each - self.end_layers // 2
        return range(max(0, first), min(model.layers, first + each))

    def size_of(self, peers: Peers) -> int:
        return {
            Peers.TENSOR: self.tp,
            Peers.CONTEXT: self.cp,
            Peers.EXPERT: self.ep,
            Peers.DATA: self.dp * self.cp,
            Peers.EXPERT_DATA: self.dp * self.cp // self.ep,
        }[peers]

    def ranks_of(self, stage: int) -> Array:
        return stage * self.stage_ranks + np.arange(self.stage_ranks)

    def groups(self, stage: int, peers: Peers) -> Array:
        """The ranks of a stage, by group and by their rank in it."""
        # The members of a group are this many ranks apart.
        stride = {Peers.TENSOR: 1, Peers.EXPERT_DATA: self.tp * self.ep}.get(peers, self.tp)
        size = self.size_of(peers)
        return self.ranks_of(stage).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size)


def read_choices(given: OptionReader) -> dict[str, Any]:
    """The parameters of the layout that the user has given."""
    parsers: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("tp", "pp", "dp", "cp", "ep"), partial(whole_number, least=1, most=MAX_WAYS)),
        "vp": partial(whole_number, least=1, most=MAX_LAYERS),
        "zero": partial(whole_number, least=0, most=MAX_ZERO),
        "recompute": _parse_recompute,
        "sequence_parallel": parse_flag,
        "seq": partial(whole_number, least=1, most=MAX_SEQ),
        **dict.fromkeys(("micro_batch", "global_batch"), partial(whole_number, least=1, most=_MAX_BATCH)),
        "end_layers": partial(whole_number, least=0, most=MAX_END_LAYERS),
    }
    # Those that are absent are asked for too, so that a misspelt parameter is compared with them all.
    read = {
        key: given.param(key, parse if given.has_param(key) else lambda _: None, None)
        for key, parse in parsers.items()
    }
    return {key: value for key, value in read.items() if value is not None}


def layout_of(choices: Mapping[str, Any], model: Model, xpus: int) -> Layout:
    """What was not chosen gets its default. The layout may not divide."""
    tp, pp, cp, ep, vp = (choices.get(key, 1) for key in ("tp", "pp", "cp", "ep", "vp"))
    dp = choices.get("dp", max(1, xpus // (tp * pp * cp)))
    micro_batch = choices.get("micro_batch", 1)
    usual_batch = dp * micro_batch * (_MICROBATCHES_PER_STAGE * pp if pp > 1 else 1)
    seq = choices.get("seq", model.seq)
    can_split_tokens = seq % (cp * tp) == 0
    return Layout(
        tp=tp,
        pp=pp,
        dp=dp,
        cp=cp,
        ep=ep,
        vp=vp,
        zero=choices.get("zero", 0),
        recompute=choices.get("recompute", Recompute.NONE),
        sequence_parallel=choices.get("sequence_parallel", can_split_tokens) and tp > 1,
        seq=seq,
        micro_batch=micro_batch,
        global_batch=choices.get("global_batch", usual_batch),
        end_layers=choices.get("end_layers", usual_ends(model, pp * vp)),
    )


def _parse_recompute(value: object) -> Recompute:
    # YAML reads `none` as text, but `null` and `false` as values, and people write all three.
    word = str(value).strip().lower()
    word = {"false": Recompute.NONE, "true": Recompute.FULL}.get(word, word)
    if word not in list(Recompute):
        raise ConfigError(f"'{word:.60}' is not a way of recomputing; {suggest(word, map(str, Recompute))}")
    return Recompute(word)


def usual_ends(model: Model, chunks: int) -> int:
    return 0 if model.layers % chunks == 0 else model.end_layers
