"""How a step is split over ranks, and the splits that are refused.

Ranks are numbered as in Megatron-LM: the tensor group varies fastest, then context, then data, and the
pipeline's stage slowest. Expert groups are cut from the ranks of context and data together.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable

import msgspec
import numpy as np

from fabriclab.core.errors import ConfigError, DoesNotDivide, suggest
from fabriclab.core.parsing import whole_number
from fabriclab.core.wording import count
from fabriclab.nodes.job_kinds.reader import OptionReader
from fabriclab.nodes.llm.model import MAX_END_LAYERS, MAX_LAYERS, MAX_SEQ, Model, parse_flag
from fabriclab.numerics.dtypes import Array

_MAX_WAYS = 2**15
_MAX_BATCH = 2**24
# A step has a dozen calls for each layer and microbatch. This many take about a minute at `flow`.
_MAX_LAYER_PASSES = 250_000
# Without `global_batch`, a pipeline gets this many microbatches for each of its stages.
_MICROBATCHES_PER_STAGE = 4
# A refusal offers `end_layers` where no more than this many would do.
_END_LAYERS_OFFERED = 3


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


def read_layout(given: OptionReader, model: Model) -> Layout:
    """Every parameter is read before any is refused for not dividing."""
    tp, pp, cp, ep = (given.count(key, default=1, most=_MAX_WAYS) for key in ("tp", "pp", "cp", "ep"))
    vp = given.count("vp", default=1, most=MAX_LAYERS)
    dp = given.count("dp", default=max(1, given.ranks // (tp * pp * cp)), most=_MAX_WAYS)
    micro_batch = given.count("micro_batch", default=1, most=_MAX_BATCH)
    usual_batch = dp * micro_batch * (_MICROBATCHES_PER_STAGE * pp if pp > 1 else 1)
    seq = given.count("seq", default=model.seq, most=MAX_SEQ)
    can_split_tokens = seq % (cp * tp) == 0
    is_split = given.param("sequence_parallel", parse_flag, can_split_tokens)
    return Layout(
        tp=tp,
        pp=pp,
        dp=dp,
        cp=cp,
        ep=ep,
        vp=vp,
        zero=given.param("zero", lambda value: whole_number(value, 0, 3), 0),
        recompute=given.param("recompute", _parse_recompute, Recompute.NONE),
        sequence_parallel=is_split and tp > 1,
        seq=seq,
        micro_batch=micro_batch,
        global_batch=given.count("global_batch", default=min(usual_batch, _MAX_BATCH), most=_MAX_BATCH),
        end_layers=given.param(
            "end_layers", lambda value: whole_number(value, 0, MAX_END_LAYERS), _usual_ends(model, pp * vp)
        ),
    )


def _parse_recompute(value: object) -> Recompute:
    # YAML reads `none` as text, but `null` and `false` as values, and people write all three.
    word = str(value).strip().lower()
    word = {"false": Recompute.NONE, "true": Recompute.FULL}.get(word, word)
    if word not in list(Recompute):
        raise ConfigError(f"'{word:.60}' is not a way of recomputing; {suggest(word, map(str, Recompute))}")
    return Recompute(word)


def _usual_ends(model: Model, chunks: int) -> int:
    return 0 if model.layers % chunks == 0 else model.end_layers


def require_even_split(layout: Layout, model: Model, xpus: int, *, is_dp_given: bool) -> None:
    """Each refusal names the nearest values that would do, with the other parameters as they are."""
    _require_tensor_split(layout, model, xpus if not is_dp_given else 0)
    _require_pipeline_split(layout, model, xpus if not is_dp_given else 0)
    _require_token_split(layout)
    _require_ranks(layout, xpus, is_dp_given=is_dp_given)
    _require_expert_split(layout, model)
    _require_batch_split(layout, model)


def _nearest(key: str, value: int, candidates: Iterable[int]) -> str:
    """Such as 'tp=4 or tp=8'. The nearer comes first."""
    candidates = list(candidates)
    below = [each for each in candidates if each < value]
    above = [each for each in candidates if each > value]
    nearest = sorted([*below[-1:], *above[:1]], key=lambda each: abs(each - value))
    return " or ".join(f"{key}={each}" for each in nearest)


def _filling(candidates: list[int], others: int, xpus: int) -> list[int]:
    """Those that leave a whole `dp` on so many xPUs, if there are any. With 0 xPUs, all do."""
    return [each for each in candidates if xpus % (each * others) == 0] or candidates


def _up_to(most: int, divides: Callable[[int], bool]) -> list[int]:
    return [each for each in range(1, min(most, _MAX_WAYS) + 1) if divides(each)]


def _require_tensor_split(layout: Layout, model: Model, xpus: int) -> None:
    widths = [model.ffn, model.expert_ffn, model.shared_ffn]

    def divides(tp: int) -> bool:
        # Ranks may share a key and value head, but not parts of several.
        splits_kv = model.kv_heads % tp == 0 or tp % model.kv_heads == 0
        return model.heads % tp == 0 and splits_kv and not any(width % tp for width in widths)

    if not divides(layout.tp):
        candidates = _filling(_up_to(model.heads, divides), layout.pp * layout.cp, xpus)
        raise DoesNotDivide(
            f"tp={layout.tp} does not divide {model.heads} heads, {model.kv_heads} key and value heads and "
            f"an FFN of {model.expert_ffn or model.ffn}; use {_nearest('tp', layout.tp, candidates)}"
        )


def _require_pipeline_split(layout: Layout, model: Model, xpus: int) -> None:
    if layout.vp > 1 and layout.pp == 1:
        raise DoesNotDivide(f"vp={layout.vp} interleaves the stages of a pipeline; use vp=1, or pp=2 or more")
    is_usual = layout.end_layers == _usual_ends(model, layout.chunks)

    def fits(chunks: int, ends: int) -> bool:
        each, rest = divmod(model.layers + ends, chunks)
        # An end may be left with no layer, but none may owe one.
        return not rest and (chunks == 1 or each >= ends - ends // 2)

    def divides(chunks: int) -> bool:
        return fits(chunks, _usual_ends(model, chunks) if is_usual else layout.end_layers)

    if divides(layout.chunks):
        return
    most = model.layers + max(layout.end_layers, model.end_layers)
    remedies = []
    if layout.vp > 1 and divides(layout.pp):
        remedies.append(_nearest("vp", layout.vp, _up_to(most, lambda vp: divides(layout.pp * vp))))
    else:
        candidates = _filling(_up_to(most, divides), layout.tp * layout.cp, xpus)
        remedies.append(_nearest("pp", layout.pp, candidates) + (" with vp=1" if layout.vp > 1 else ""))
    ends = -model.layers % layout.chunks
    if ends <= _END_LAYERS_OFFERED and fits(layout.chunks, ends):
        remedies.append(f"end_layers={ends}" + (", which shortens the first and last stages" if ends else ""))
    split = f"pp={layout.pp}" if layout.vp == 1 else f"pp={layout.pp} x vp={layout.vp}"
    raise DoesNotDivide(
        f"{split} does not divide {count(model.layers, 'layer')}; use {', or '.join(remedies)}"
    )


def _require_token_split(layout: Layout) -> None:
    if layout.seq % layout.cp:
        candidates = _up_to(layout.seq, lambda cp: layout.seq % cp == 0)
        remedy = _nearest("cp", layout.cp, candidates)
        raise DoesNotDivide(f"cp={layout.cp} does not divide seq={layout.seq}; use {remedy}")
    ways = layout.cp * layout.tp
    if layout.sequence_parallel and layout.seq % ways:
        raise DoesNotDivide(
            f"sequence_parallel splits seq={layout.seq} over tp x cp = {ways} ranks; "
            f"use {_nearest_multiple('seq', layout.seq, ways)}"
        )


def _nearest_multiple(key: str, value: int, unit: int) -> str:
    below = value - value % unit
    return _nearest(key, value, [each for each in (below, below + unit) if each])


def _require_ranks(layout: Layout, xpus: int, *, is_dp_given: bool) -> None:
    replica = layout.tp * layout.pp * layout.cp
    if layout.ranks > xpus:
        remedy = f"use dp={xpus // replica}" if replica <= xpus else "lower one of them"
        raise DoesNotDivide(
            f"tp x pp x cp x dp is {layout.ranks:,} ranks, and the job has {count(xpus, 'xPU')}; "
            f"{remedy}, or enlarge the topology with shape.xpus={layout.ranks}"
        )
    if layout.ranks < xpus and not is_dp_given:
        raise DoesNotDivide(
            f"tp x pp x cp = {replica} does not divide the job's {xpus:,} xPUs; "
            f"give dp={layout.dp} to use {layout.ranks:,} of them"
        )


def _require_expert_split(layout: Layout, model: Model) -> None:
    if layout.ep > 1 and not model.experts:
        raise DoesNotDivide(f"ep={layout.ep} needs a model with experts; use ep=1")
    copies = layout.dp * layout.cp

    def divides(ep: int) -> bool:
        return model.experts % ep == 0 and copies % ep == 0

    if not divides(layout.ep):
        raise DoesNotDivide(
            f"ep={layout.ep} has to divide both the {model.experts} experts and dp x cp = {copies}; "
            f"use {_nearest('ep', layout.ep, _up_to(copies, divides))}"
        )


def _require_batch_split(layout: Layout, model: Model) -> None:
    unit = layout.dp * layout.micro_batch
    factors = "dp x micro_batch"
    if layout.vp > 1:
        # The interleaved schedule takes its microbatches in rounds of one for each stage.
        unit *= layout.pp
        factors += " x pp"
    if layout.global_batch % unit:
        raise DoesNotDivide(
            f"global_batch={layout.global_batch} is no multiple of {factors} = {unit}; "
            f"use {_nearest_multiple('global_batch', layout.global_batch, unit)}"
        )
    if layout.microbatches * model.layers > _MAX_LAYER_PASSES:
        raise ConfigError(
            f"{layout.microbatches:,} microbatches of {model.layers} layers are too many, since the two "
            f"multiplied may be {_MAX_LAYER_PASSES:,}; lower global_batch, or raise micro_batch or dp"
        )
