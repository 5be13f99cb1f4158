"""Refuses a layout that does not divide, and names the nearest that do.

Each rule knows the nearest values that keep it. Such a value may break another rule, as a longer pipeline may
need more xPUs than there are. So a refusal follows each of them on, and offers only what keeps all the rules.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fabriclab.core.errors import ConfigError, DoesNotDivide
from fabriclab.core.wording import count
from fabriclab.nodes.llm.layout import MAX_WAYS, Layout, layout_of, usual_ends
from fabriclab.nodes.llm.model import Model

# A step has a dozen calls for each layer and microbatch. This many take about a minute at `flow`.
_MAX_LAYER_PASSES = 250_000
# A refusal offers `end_layers` where no more than this many would do.
_END_LAYERS_OFFERED = 3
_MOST_LAYOUTS_TRIED = 300

# New values for some parameters.
_Change = dict[str, int]


class _Misfit(NamedTuple):
    problem: str
    # The nearest comes first.
    changes: list[_Change]
    # A way out that is no parameter.
    otherwise: str = ""


def even_layout(choices: Mapping[str, Any], model: Model, xpus: int) -> Layout:
    rules = _Rules(choices, model, xpus)
    if misfit := rules.misfit():
        completed = (_completed(change, choices, model, xpus) for change in misfit.changes)
        offers = list(dict.fromkeys(_in_words(change) for change in completed if change))
        between = ", or " if any(" with " in offer for offer in offers) else " or "
        remedy = f"use {between.join(offers)}" if offers else "use less parallelism"
        raise DoesNotDivide(f"{misfit.problem}; {remedy}{misfit.otherwise}")
    layout = rules.layout
    if layout.microbatches * model.layers > _MAX_LAYER_PASSES:
        raise ConfigError(
            f"{layout.microbatches:,} microbatches of {model.layers} layers are too many, since the two "
            f"multiplied may be {_MAX_LAYER_PASSES:,}; lower global_batch, or raise micro_batch or dp"
        )
    return layout


def _completed(first: _Change, choices: Mapping[str, Any], model: Model, xpus: int) -> _Change | None:
    """That change, with the fewest others that make the layout divide. None of those undoes it."""
    waiting = deque([first])
    for _ in range(_MOST_LAYOUTS_TRIED):
        if not waiting:
            break
        change = waiting.popleft()
        misfit = _Rules({**choices, **change}, model, xpus).misfit()
        if misfit is None:
            return change
        waiting += [change | further for further in misfit.changes if not further.keys() & first.keys()]
    return None


def _in_words(change: _Change) -> str:
    """Such as 'pp=8 with dp=8 and global_batch=64'."""
    first, *others = (f"{key}={value}" for key, value in change.items())
    return f"{first} with {' and '.join(others)}" if others else first


def _nearest(key: str, value: int, candidates: Iterable[int]) -> list[_Change]:
    """The one below and the one above, with the nearer first."""
    candidates = list(candidates)
    below = [each for each in candidates if each < value]
    above = [each for each in candidates if each > value]
    return [{key: each} for each in sorted([*below[-1:], *above[:1]], key=lambda each: abs(each - value))]


def _nearest_multiples(key: str, value: int, unit: int) -> list[_Change]:
    below = value - value % unit
    return _nearest(key, value, [each for each in (below, below + unit) if each])


def _up_to(most: int, divides: Callable[[int], bool]) -> list[int]:
    return [each for each in range(1, min(most, MAX_WAYS) + 1) if divides(each)]


class _Rules:
    def __init__(self, choices: Mapping[str, Any], model: Model, xpus: int) -> None:
        self.layout = layout_of(choices, model, xpus)
        self._choices = choices
        self._model = model
        self._xpus = xpus

    def misfit(self) -> _Misfit | None:
        """That of the first rule that is broken."""
        rules = (self._tensor, self._pipeline, self._tokens, self._ranks, self._experts, self._batch)
        return next(filter(None, (rule() for rule in rules)), None)

    def _filling(self, candidates: list[int], others: int) -> list[int]:
        """Those that leave no xPU over, if there are any."""
        return [each for each in candidates if self._xpus % (each * others) == 0] or candidates

    def _unsplit_by(self, tp: int) -> str | None:
        """The first part of a layer that so many ranks cannot share out."""
        model = self._model
        if model.heads % tp:
            return count(model.heads, "head")
        # Ranks may share a key and value head, but not parts of several.
        if model.kv_heads % tp and tp % model.kv_heads:
            return count(model.kv_heads, "key and value head")
        widths = (model.ffn, model.expert_ffn, model.shared_ffn)
        return next((f"an FFN of {width:,}" for width in widths if width % tp), None)

    def _splits_width(self, tp: int) -> bool:
        return self._unsplit_by(tp) is None

    def _tensor(self) -> _Misfit | None:
        layout = self.layout
        model = self._model
        if self._splits_width(layout.tp):
            return None
        candidates = self._filling(_up_to(model.heads, self._splits_width), layout.pp * layout.cp)
        problem = f"tp={layout.tp} does not divide {self._unsplit_by(layout.tp)}"
        return _Misfit(problem, _nearest("tp", layout.tp, candidates))

    def _splits_layers(self, chunks: int, ends: int | None = None) -> bool:
        if ends is None:
            ends = self._choices.get("end_layers", usual_ends(self._model, chunks))
        each, rest = divmod(self._model.layers + ends, chunks)
        # An end may be left with no layer, but none may owe one.
        return not rest and (chunks == 1 or each >= ends - ends // 2)

    def _pipeline(self) -> _Misfit | None:
        layout = self.layout
        model = self._model
        if layout.vp > 1 and layout.pp == 1:
            return _Misfit(f"vp={layout.vp} interleaves the stages of a pipeline", [{"vp": 1}, {"pp": 2}])
        if self._splits_layers(layout.chunks):
            return None
        most = model.layers + max(layout.end_layers, model.end_layers)
        if layout.vp > 1 and self._splits_layers(layout.pp):
            changes = _nearest("vp", layout.vp, _up_to(most, lambda vp: self._splits_layers(layout.pp * vp)))
        else:
            candidates = self._filling(_up_to(most, self._splits_layers), layout.tp * layout.cp)
            changes = _nearest("pp", layout.pp, candidates)
        ends = -model.layers % layout.chunks
        if ends <= _END_LAYERS_OFFERED and self._splits_layers(layout.chunks, ends):
            changes.append({"end_layers": ends})
        split = f"pp={layout.pp}" if layout.vp == 1 else f"pp={layout.pp} x vp={layout.vp}"
        return _Misfit(f"{split} does not divide {count(model.layers, 'layer')}", changes)

    def _splits_seq(self, cp: int) -> bool:
        return self.layout.seq % cp == 0

    def _tokens(self) -> _Misfit | None:
        layout = self.layout
        if not self._splits_seq(layout.cp):
            candidates = self._filling(_up_to(self._xpus, self._splits_seq), layout.tp * layout.pp)
            problem = f"cp={layout.cp} does not divide seq={layout.seq}"
            return _Misfit(problem, _nearest("cp", layout.cp, candidates))
        ways = layout.cp * layout.tp
        if layout.sequence_parallel and layout.seq % ways:
            problem = f"sequence_parallel splits seq={layout.seq} over tp x cp = {ways} ranks"
            return _Misfit(problem, _nearest_multiples("seq", layout.seq, ways))
        return None

    def _ranks(self) -> _Misfit | None:
        layout = self.layout
        xpus = self._xpus
        replica = layout.tp * layout.pp * layout.cp
        if layout.ranks > xpus:
            return _Misfit(
                f"tp x pp x cp x dp is {layout.ranks:,} ranks, and the job has {count(xpus, 'xPU')}",
                [{"dp": xpus // replica}] if replica <= xpus else self._smaller_replicas(),
                otherwise=f", or enlarge the topology with shape.xpus={layout.ranks}",
            )
        if layout.ranks < xpus and "dp" not in self._choices:
            return _Misfit(
                f"tp x pp x cp = {replica} does not divide the job's {xpus:,} xPUs",
                [{"dp": layout.dp}],
                otherwise=f" to run on {layout.ranks:,} of them",
            )
        return None

    def _smaller_replicas(self) -> list[_Change]:
        """Each way of parallelism, lowered until a replica fits the xPUs, or else to 1."""
        layout = self.layout
        replica = layout.tp * layout.pp * layout.cp
        changes = []
        for key, splits in (
            ("pp", self._splits_layers),
            ("cp", self._splits_seq),
            ("tp", self._splits_width),
        ):
            ways = getattr(layout, key)
            if ways > 1:
                changes.append({key: max(_up_to(self._xpus // (replica // ways), splits), default=1)})
        return changes

    def _experts(self) -> _Misfit | None:
        layout = self.layout
        experts = self._model.experts
        if layout.ep > 1 and not experts:
            return _Misfit(f"ep={layout.ep} needs a model with experts", [{"ep": 1}])
        copies = layout.dp * layout.cp

        def divides(ep: int) -> bool:
            return experts % ep == 0 and copies % ep == 0

        if divides(layout.ep):
            return None
        return _Misfit(
            f"ep={layout.ep} has to divide both the {experts} experts and dp x cp = {copies}",
            _nearest("ep", layout.ep, _up_to(copies, divides)),
        )

    def _batch(self) -> _Misfit | None:
        layout = self.layout
        unit = layout.dp * layout.micro_batch
        factors = "dp x micro_batch"
        if layout.vp > 1:
            # The interleaved schedule takes its microbatches in rounds of one for each stage.
            unit *= layout.pp
            factors += " x pp"
        if layout.global_batch % unit == 0:
            return None
        return _Misfit(
            f"global_batch={layout.global_batch} is no multiple of {factors} = {unit}",
            _nearest_multiples("global_batch", layout.global_batch, unit),
        )
