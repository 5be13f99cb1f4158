"""The header and the layers of a text workload of SimAI or ASTRA-sim, as they are written."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from fabriclab.core.errors import suggest
from fabriclab.core.wording import count
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLGATHER, ALLREDUCE, ALLTOALL, REDUCE_SCATTER
from fabriclab.orchestrator.files.words import ANY_COUNT, ImportFile, Word, is_number, may_have_thousands
from fabriclab.orchestrator.traces.reading import Reading, quoted

MAX_LAYERS = 100_000
_FIELDS = 12
_MOST_TITLE_LINES = 5
_MOST_RANKS = 10**7
_COLLECTIVES = {
    "ALLREDUCE": ALLREDUCE,
    "ALLGATHER": ALLGATHER,
    "REDUCESCATTER": REDUCE_SCATTER,
    "ALLTOALL": ALLTOALL,
}
_CALL = re.compile(rf"({'|'.join(_COLLECTIVES)})(?:_(EP|DP_EP))?")
# The header's keys that hold one count, by the names that they have here.
_COUNTS = {"model_parallel_npu_group": "tp", **{key: key for key in ("ep", "pp", "vpp", "ga", "all_gpus")}}
_LISTS = ("checkpoints", "checkpoint_initiates")


class Policy(enum.StrEnum):
    MICRO = "MICRO"
    DATA = "DATA"
    MODEL = "MODEL"
    INFERENCE = "DISTRIBUTED_INFERENCE"
    DATA_MODEL = "HYBRID_DATA_MODEL"
    MODEL_DATA = "HYBRID_MODEL_DATA"
    TRANSFORMER = "HYBRID_TRANSFORMER"
    RECOMPUTING = "HYBRID_TRANSFORMER_FWD_IN_BCKWD"
    DLRM = "HYBRID_DLRM"
    DLRM_ENHANCED = "HYBRID_DLRM_ENHANCED"
    CUSTOMIZED = "HYBRID_CUSTOMIZED"

    @property
    def is_dlrm(self) -> bool:
        return self in (Policy.DLRM, Policy.DLRM_ENHANCED)

    @property
    def is_transformer(self) -> bool:
        return self in (Policy.TRANSFORMER, Policy.RECOMPUTING)


_POLICIES = [policy.value for policy in Policy]
_POLICIES_OF_A_LAYER = [Policy.DATA, Policy.MODEL, Policy.DATA_MODEL, Policy.MODEL_DATA]


class Stage(enum.Enum):
    FORWARD = "forward"
    INPUT_GRADIENT = "input gradient"
    WEIGHT_GRADIENT = "weight gradient"


class Work(NamedTuple):
    """A layer's three columns for one stage."""

    nanoseconds: Fraction
    collective: Collective | None
    # "ep" or "dp_ep", where the collective's suffix names its group.
    group: str | None
    size: int


class Layer(NamedTuple):
    place: str
    line: int
    work: dict[Stage, Work]
    update_nanoseconds: Fraction
    policy: Policy


@dataclass
class TextWorkload:
    policy: Policy
    header_line: int
    counts: dict[str, int] = field(default_factory=dict)
    # The layers that keep their input, and those at which the backward pass computes again from there.
    checkpoints: list[int] = field(default_factory=list)
    checkpoint_initiates: list[int] = field(default_factory=list)
    pp_comm: Fraction | None = None
    last_bottom_layer: int | None = None
    layers: list[Layer] = field(default_factory=list)


def read_workload(source: ImportFile, reading: Reading) -> TextWorkload:
    header, *rest = _from_the_header_on(source)
    workload = _read_header(source, header, reading)
    if not rest or len(rest[0]) != 1:
        line = rest[0][0].line if rest else workload.header_line + 1
        raise source.error(line, "expected the number of layers, alone on the line after the policy")
    declared = source.whole(rest[0][0], "the number of layers", least=1, most=MAX_LAYERS)
    rows = rest[1:]
    has_headings = rows and not any(is_number(word) for word in rows[0])
    if has_headings:
        rows = rows[1:]
    if len(rows) < declared:
        problem = f"it declares {count(declared, 'layer')} and has only {len(rows):,}"
        raise source.error(rest[0][0].line, f"{problem}; mend the count, or the file")
    if surplus := rows[declared:]:
        reading.warnings.append(
            f"it declares {count(declared, 'layer')}, so the {count(len(surplus), 'line')} from line "
            f"{surplus[0][0].line} on are left out; raise the count to keep them"
        )
    workload.layers = [_read_layer(source, row, workload.policy, reading) for row in rows[:declared]]
    _require_known_layers(source, workload)
    return workload


def _from_the_header_on(source: ImportFile) -> list[list[Word]]:
    if not source.lines:
        raise source.error(1, "the file is empty; name a workload of SimAI or ASTRA-sim, or a Chakra trace")
    first_lines = source.lines[: _MOST_TITLE_LINES + 1]
    # A title may start with a policy's name, so the last such line before the count of layers is the header.
    header = None
    for index, words in enumerate(first_lines):
        if header is not None and is_number(words[0]):
            break
        if words[0].text.upper() in _POLICIES:
            header = index
    if header is None:
        word = source.lines[0][0]
        raise source.error(word.line, f"{quoted(word.text)} is no policy of a workload; {_advice(word)}")
    return source.lines[header:]


def _advice(word: Word, choices: list[Policy] | None = None) -> str:
    names = [policy.lower() for policy in choices or Policy]
    advice = suggest(word.text[:100], names)
    return re.sub("|".join(sorted(names, key=len, reverse=True)), lambda name: name[0].upper(), advice)


def _read_header(source: ImportFile, header: list[Word], reading: Reading) -> TextWorkload:
    line = header[0].line
    workload = TextWorkload(Policy(header[0].text.upper()), line)
    # Keys come with a colon and without, and a blank may be missing after it.
    words = [Word(text, line) for word in header[1:] for text in re.split("[:=]", word.text) if text]
    values_by_key: dict[str, list[Word]] = {"": []}
    key = ""
    for word in words:
        if not word.text[0].isalpha():
            values_by_key[key].append(word)
        elif (key := word.text.lower()) in values_by_key:
            raise source.error(line, f"{quoted(word.text)} is given twice; keep one")
        else:
            values_by_key[key] = []
    bare = values_by_key.pop("")
    if workload.policy.is_dlrm:
        index = _only(source, line, "the last layer of the bottom MLP", bare)
        workload.last_bottom_layer = source.whole(index, "the last layer of the bottom MLP", most=MAX_LAYERS)
    elif bare:
        reading.warnings.append(f"{quoted(bare[0].text)} after the policy is not understood, and is left out")
    for key, values in values_by_key.items():
        if key in _COUNTS:
            value = _only(source, line, key, values)
            workload.counts[_COUNTS[key]] = source.whole(value, key, least=1, most=_MOST_RANKS)
        elif key in _LISTS:
            setattr(workload, key, _counted_list(source, line, key, values))
        elif key == "pp_comm":
            workload.pp_comm = source.number(_only(source, line, key, values), key)
        else:
            reading.tally(f"the header's key {quoted(key)}, which is not understood", f"line {line}")
    return workload


def _only(source: ImportFile, line: int, what: str, values: list[Word]) -> Word:
    if len(values) != 1:
        raise source.error(line, f"{what}: expected one number, and there are {len(values)}; mend the header")
    return values[0]


def _counted_list(source: ImportFile, line: int, key: str, values: list[Word]) -> list[int]:
    numbers = [source.whole(value, key, most=MAX_LAYERS) for value in values]
    if not numbers or numbers[0] != len(numbers) - 1:
        raise source.error(line, f"{key}: expected a count and then that many layers, as in '{key}: 2 0 11'")
    return numbers[1:]


def _read_layer(source: ImportFile, words: list[Word], policy: Policy, reading: Reading) -> Layer:
    line = words[0].line
    width = _FIELDS + 1 if policy is Policy.CUSTOMIZED else _FIELDS
    # A name with blanks shows by the reserved field, which then comes later.
    name_length = len(words) - width + 1
    if name_length != 1 and not (name_length > 1 and words[name_length].text == "-1"):
        fields = "a name, -1, three times 'time collective bytes', and the update's time"
        if policy is Policy.CUSTOMIZED:
            fields += ", then the layer's policy"
        raise source.error(line, f"a layer has {width} fields, and this has {len(words)}; write {fields}")
    name = " ".join(word.text for word in words[:name_length])
    place = f"line {line} ({quoted(name)})"
    reserved, *columns = words[name_length:]
    if reserved.text not in ("-1", "-1.0"):
        reading.tally("layers whose reserved field is not -1, which is not read", place)
    if policy is Policy.CUSTOMIZED:
        policy = _policy_of_a_layer(source, columns.pop())
    *triples, update = columns
    work = {}
    for stage, start in zip(Stage, range(0, len(triples), 3), strict=True):
        work[stage] = _read_work(source, stage, *triples[start : start + 3])
        if work[stage].size and not work[stage].collective:
            reading.tally("sizes beside NONE, which are left out", place)
    return Layer(place, line, work, _time(source, update, "the update's time"), policy)


def _policy_of_a_layer(source: ImportFile, word: Word) -> Policy:
    if word.text.upper() not in _POLICIES_OF_A_LAYER:
        advice = _advice(word, _POLICIES_OF_A_LAYER)
        raise source.error(word.line, f"{quoted(word.text)} is no policy of a layer; {advice}")
    return Policy(word.text.upper())


def _read_work(source: ImportFile, stage: Stage, time: Word, call: Word, size: Word) -> Work:
    nanoseconds = _time(source, time, f"the {stage.value} time")
    written = source.whole(size, f"the {stage.value} size", most=ANY_COUNT)
    if call.text.upper() == "NONE":
        return Work(nanoseconds, None, None, written)
    found = _CALL.fullmatch(call.text.upper())
    if not found:
        remedy = f"use NONE, or one of {', '.join(_COLLECTIVES)}, which may end in _EP or _DP_EP"
        raise source.error(
            call.line, f"the {stage.value} collective: {quoted(call.text)} is unknown; {remedy}"
        )
    return Work(nanoseconds, _COLLECTIVES[found[1]], found[2] and found[2].lower(), written)


def _time(source: ImportFile, word: Word, what: str) -> Fraction:
    if may_have_thousands(word):
        raise source.thousands_error(word, what)
    return source.number(word, what)


def _require_known_layers(source: ImportFile, workload: TextWorkload) -> None:
    last = len(workload.layers) - 1
    named = {
        "checkpoints": workload.checkpoints,
        "checkpoint_initiates": workload.checkpoint_initiates,
        "the last layer of the bottom MLP": [workload.last_bottom_layer or 0],
    }
    for what, indexes in named.items():
        if max(indexes, default=0) > last:
            problem = f"{what}: there is no layer {max(indexes)}; layers count from 0 to {last}"
            raise source.error(workload.header_line, problem)
    first_checkpoint = min(workload.checkpoints, default=last + 1)
    if too_early := [index for index in workload.checkpoint_initiates if index < first_checkpoint]:
        problem = f"checkpoint_initiates: layer {too_early[0]} has no checkpoint before it"
        raise source.error(workload.header_line, f"{problem}; add one to 'checkpoints:'")
