"""The order in which each policy of a text workload runs its layers, as one graph for all ranks.

The computing is one chain: forward down the file, and backward up it. A collective starts when its layer
has computed. One that blocks becomes the chain's next link. One that does not is waited for later, if the
policy says so, and in any case before the pass ends. A pipeline's sends are links too, and its bubble comes
last, where it can hide nothing.
"""

from __future__ import annotations

import bisect
from pathlib import Path

import click

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.parsing import option
from fabriclab.core.units import NS
from fabriclab.core.wording import count
from fabriclab.model.trace import Op, OpKind, Trace
from fabriclab.nodes.collectives.kinds import ALLGATHER
from fabriclab.orchestrator.files.text import read_text
from fabriclab.orchestrator.files.words import ImportFile
from fabriclab.orchestrator.traces.reading import MAX_OPS, Format, Reading
from fabriclab.orchestrator.traces.text_file import Layer, Policy, Stage, TextWorkload, read_workload
from fabriclab.orchestrator.traces.text_groups import TextGroups
from fabriclab.orchestrator.traces.text_pipeline import Pipeline, read_pipeline

MAX_TEXT_BYTES = 16 * 2**20
# A layer's forward pass is at most its computing, its collective and the update.
_OPS_OF_A_STAGE = 3


def read_text_trace(path: Path, reading: Reading) -> Trace:
    reading.read_scales()
    # Text that was copied from a terminal may have its colour codes.
    source = ImportFile(path, click.unstyle(read_text(path, MAX_TEXT_BYTES)))
    workload = read_workload(source, reading)
    format = _format_of(workload, reading)
    groups = TextGroups(source, workload, reading)
    graph = _Pass(source, workload, groups, format, reading).build()
    return reading.finish(path.name, format, ranks=groups.ranks, graphs=[graph], comms=groups.communicators)


def _format_of(workload: TextWorkload, reading: Reading) -> Format:
    """The two tools share a grammar, but not the meaning of an allgather's size."""
    calls = [work for layer in workload.layers for work in layer.work.values() if work.collective]
    is_surely_simai = bool(workload.counts.keys() - {"tp"}) or any(work.group for work in calls)
    usual = Format.SIMAI if is_surely_simai or workload.policy is Policy.RECOMPUTING else Format.ASTRA_SIM
    format = reading.given.param("format", _parse_format, usual)
    reading.notes.append(f"the policy {workload.policy}, with {count(len(workload.layers), 'layer')}")
    has_allgather = any(work.collective is ALLGATHER for work in calls)
    if has_allgather and not (is_surely_simai or reading.given.has_param("format")):
        other = Format.ASTRA_SIM if format is Format.SIMAI else Format.SIMAI
        reading.warnings.append(
            f"its header does not say whose format it has, so its allgathers are read as {format}'s; "
            f"for the other, give {reading.as_params(format=other)}"
        )
    if format is Format.ASTRA_SIM:
        reading.notes.append("a cycle is 1 ns")
    if (microbatches := workload.counts.get("ga", 1)) > 1:
        reading.notes.append(
            f"each row runs once, since the rows already have all {microbatches} microbatches"
        )
    return format


def _parse_format(value: object) -> Format:
    name = str(value).strip().lower()
    choices = [Format.SIMAI.value, Format.ASTRA_SIM.value]
    if name not in choices:
        raise ConfigError(f"{name!r:.40} is not a format of text; {suggest(name, choices)}")
    return Format(name)


class _Pass:
    def __init__(
        self, source: ImportFile, workload: TextWorkload, groups: TextGroups, format: Format, reading: Reading
    ) -> None:
        self._source = source
        self._workload = workload
        self._layers = workload.layers
        self._groups = groups
        self._format = format
        self._reading = reading
        self._pipeline = read_pipeline(source, workload, reading, stages=groups.stages)
        self._ops: list[Op] = []
        # What the next link of the chain waits for.
        self._latest: tuple[int, ...] = ()

    def build(self) -> list[Op]:
        policy = self._workload.policy
        recomputed = self._recomputed_layers()
        if policy is Policy.DATA or policy.is_dlrm:
            self._reading.notes.append("the first layer computes no input gradient")
        if policy is Policy.MICRO:
            self._collectives_alone()
        elif policy is Policy.INFERENCE:
            self._inference()
        elif policy.is_dlrm:
            self._dlrm()
        else:
            self._training(recomputed)
        return self._ops

    def _recomputed_layers(self) -> dict[int, int]:
        """By each layer that has the forward pass run again, the checkpoint from which that starts."""
        workload = self._workload
        if workload.policy is not Policy.RECOMPUTING:
            if workload.checkpoint_initiates:
                self._reading.warnings.append(
                    f"only {Policy.RECOMPUTING} uses checkpoints, so these are left out"
                )
            return {}
        checkpoints = sorted(workload.checkpoints)
        starts = {
            index: checkpoints[bisect.bisect(checkpoints, index) - 1]
            for index in workload.checkpoint_initiates
        }
        layers = sum(index - start for index, start in starts.items())
        sends = 2 * self._pipeline.turns if self._pipeline else 0
        if sends + _OPS_OF_A_STAGE * (layers + len(Stage) * len(self._layers)) >= MAX_OPS - 1:
            problem = (
                f"checkpoints: they have {layers:,} layers run again, which is too many; add checkpoints"
            )
            raise self._source.error(workload.header_line, problem)
        if layers:
            self._reading.notes.append(
                f"checkpoints have {count(layers, 'layer')} run forward again, whose collectives count again"
            )
        return starts

    # The policies.

    def _training(self, recomputed: dict[int, int]) -> None:
        for index, layer in enumerate(self._layers):
            self._forward([layer])
            self._hand_on(layer, row=index, direction=1)
        for row, index in enumerate(reversed(range(len(self._layers)))):
            layer = self._layers[index]
            self._forward(self._layers[recomputed.get(index, index) : index])
            self._backward(layer, is_first=index == 0)
            self._hand_on(layer, row=row, direction=-1)
        if self._pipeline:
            self._bubble(self._pipeline)

    def _collectives_alone(self) -> None:
        self._reading.notes.append(f"{Policy.MICRO} runs its collectives back to back, without any computing")
        for layer in self._layers:
            for stage in Stage:
                if (call := self._start_call(layer, stage, has_update=False)) is not None:
                    self._latest = (call,)

    def _inference(self) -> None:
        self._reading.notes.append(f"{Policy.INFERENCE} runs only the forward columns")
        self._forward(self._layers)
        for layer in self._layers:
            if layer.work[Stage.INPUT_GRADIENT].collective or layer.work[Stage.WEIGHT_GRADIENT].collective:
                what = f"layers with backward collectives, which {Policy.INFERENCE} leaves out"
                self._reading.tally(what, layer.place)

    def _forward(self, layers: list[Layer]) -> None:
        for layer in layers:
            self._compute(layer, Stage.FORWARD)
            self._wait_for(self._start_call(layer, Stage.FORWARD))

    def _backward(self, layer: Layer, *, is_first: bool) -> None:
        policy = self._workload.policy
        if policy is Policy.DATA:
            self._weights_first(layer, is_first=is_first)
            return
        self._compute(layer, Stage.INPUT_GRADIENT)
        input_gradient = self._start_call(layer, Stage.INPUT_GRADIENT)
        if policy.is_transformer:
            self._wait_for(input_gradient)
        self._compute(layer, Stage.WEIGHT_GRADIENT)
        self._start_call(layer, Stage.WEIGHT_GRADIENT)
        self._wait_for(input_gradient)

    def _weights_first(self, layer: Layer, *, is_first: bool) -> None:
        """The weights' collective then overlaps the input gradient, which the first layer has no use for."""
        self._compute(layer, Stage.WEIGHT_GRADIENT)
        self._start_call(layer, Stage.WEIGHT_GRADIENT)
        if not is_first:
            self._compute(layer, Stage.INPUT_GRADIENT)
        self._wait_for(self._start_call(layer, Stage.INPUT_GRADIENT))

    def _dlrm(self) -> None:
        """The embedding, which is the first layer, exchanges its rows while the bottom MLP computes."""
        embedding, *others = self._layers
        last_bottom = self._workload.last_bottom_layer
        self._compute(embedding, Stage.FORWARD)
        lookups = self._start_call(embedding, Stage.FORWARD)
        self._forward(others[:last_bottom])
        self._wait_for(lookups)
        self._forward(others[last_bottom:])
        for layer in reversed(others[last_bottom:]):
            self._weights_first(layer, is_first=False)
        self._start_call(embedding, Stage.INPUT_GRADIENT)
        for layer in reversed(others[:last_bottom]):
            self._weights_first(layer, is_first=False)
        self._compute(embedding, Stage.WEIGHT_GRADIENT)
        self._start_call(embedding, Stage.WEIGHT_GRADIENT)

    # Their parts.

    def _add(self, op: Op) -> int:
        self._ops.append(op)
        return len(self._ops) - 1

    def _wait_for(self, index: int | None) -> None:
        if index is not None:
            self._latest += (index,)

    def _hand_on(self, layer: Layer, *, row: int, direction: int) -> None:
        """The pipeline's sends that follow this layer, which has `row` others before it in its direction."""
        pipeline = self._pipeline
        if not (pipeline and pipeline.size):
            return
        for _ in range(pipeline.turns_ending_with(row, rows=len(self._layers))):
            shift = Op(
                kind=OpKind.SHIFT,
                place=f"the send after {layer.place}",
                after=self._latest,
                size=pipeline.size,
                buffer=pipeline.size,
                communicator=self._groups.communicator_named("pp"),
                message=len(self._ops),
                direction=direction,
            )
            self._latest = (self._add(shift),)

    def _bubble(self, pipeline: Pipeline) -> None:
        """It measures the chain, and so not the weight gradients' collectives that outlast that."""
        place = f"line {self._workload.header_line} (the pipeline's bubble)"
        chain_end = self._add(Op(kind=OpKind.DELAY, place=place, after=self._latest))
        followed = {earlier for op in self._ops for earlier in op.after}
        loose_ends = tuple(index for index in range(len(self._ops)) if index not in followed)
        share = pipeline.bubble_share
        self._add(Op(kind=OpKind.BUBBLE, place=place, after=loose_ends, share=share, measured=chain_end))

    def _compute(self, layer: Layer, stage: Stage) -> None:
        with option(f"{self._source.path}:{layer.line}"):
            duration = self._reading.duration(layer.work[stage].nanoseconds * NS)
        op = Op(kind=OpKind.COMPUTE, place=layer.place, after=self._latest, duration=duration)
        self._latest = (self._add(op),)

    def _start_call(self, layer: Layer, stage: Stage, *, has_update: bool = True) -> int | None:
        """Gives the operation with which it is over, or None if the layer has no collective there."""
        work = layer.work[stage]
        if not work.collective:
            return None
        reading = self._reading
        communicator = self._groups.communicator_of(layer, stage)
        ranks = self._groups.communicators[communicator].size
        with option(f"{self._source.path}:{layer.line}"):
            size = reading.size(work.size)
            update = reading.duration(layer.update_nanoseconds * NS)
        call = Op(
            kind=OpKind.COLLECTIVE,
            place=layer.place,
            after=self._latest,
            size=size,
            buffer=reading.buffer(work.collective, size, ranks=ranks, format=self._format, place=layer.place),
            collective=work.collective.name,
            communicator=communicator,
        )
        index = self._add(call)
        if not (has_update and update and size and ranks > 1):
            return index
        return self._add(Op(kind=OpKind.DELAY, place=layer.place, after=(index,), duration=update))
