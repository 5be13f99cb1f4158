"""The result of a run, for Python and as JSON."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.core.wording import count

VERSION = 1


class _Record(dict[str, Any]):
    """A dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"no field '{name}'; there are {', '.join(self)}") from None


class Counts(_Record):
    pass


class ErrorRecord(_Record):
    type: str
    message: str


class RankRecord(_Record):
    rank: int
    device: str
    ok: bool
    time_us: float
    result: Any
    error: ErrorRecord | None


def of_job(rank: RankRecord) -> str:
    """What follows a rank's number where there are several jobs."""
    return f" of {rank.job}" if "job" in rank else ""


class CallRecord(_Record):
    collective: str
    group: list[int]
    calls: int
    bytes: int
    time_us: float


class TraceCallRecord(_Record):
    """The calls of one collective in one pass. Bytes are counted as the trace's format counts them."""

    collective: str
    # These four are rank 0's. The buffers are whole and padded, as they ran.
    calls: int
    bytes: int
    buffer_bytes: int
    by_group: dict[str, dict[str, int]]
    calls_of_all_ranks: int
    bytes_of_all_ranks: int


class TraceRecord(_Record):
    name: str
    format: str
    ranks: int
    # These five are None unless every rank ran to its end. The times are of one pass, and three are means.
    passes: int | None
    compute_us: float | None
    exposed_communication_us: float | None
    most_exposed_us: float | None
    bubble_us: float | None
    collectives: list[TraceCallRecord]
    changes: list[str]
    notes: list[str]
    warnings: list[str]


class LlmRecord(_Record):
    """A training step. Its times are means of the last steps, and its parts add up to `step_us`."""

    model: str
    parameters: int
    layout: Counts
    tflops: float
    step_us: float
    tokens_per_s: float
    compute_us: float
    imbalance_us: float
    bubble_us: float
    # These two are by kind of parallelism. The bytes are those that the mean rank sends.
    exposed_us: Counts
    bytes: Counts
    paused_us: float
    memory_bytes: int
    # None if the topology does not say what memory an xPU has.
    fits: bool | None


class JobRecord(_Record):
    name: str
    work: str
    # None if it was stopped before anything of it was checked.
    ok: bool | None
    background: bool
    xpus: list[str]
    partition_key: int | None
    time_us: float
    steps_us: list[float]
    p50_us: float | None
    p95_us: float | None
    p99_us: float | None
    # Of a script only.
    collectives: list[CallRecord]
    waiting: list[float]
    # If so, `steps_us` and `waiting` are of communication alone.
    computing_is_free: bool
    # Of a trace only.
    trace: TraceRecord
    # Of the `llm` workload only. None unless every rank ran to its end.
    llm: LlmRecord | None


class FlowRecord(_Record):
    src: int
    dst: int
    size: int
    start_us: float
    end_us: float | None
    # The bytes that have landed at its receiver.
    delivered: int


class FaultRecord(_Record):
    fired_us: float | None


class RolloutDeviceRecord(_Record):
    name: str
    state: str
    # The version before the rollout, and that at the job's end. Each is None if the device stated none.
    before: str | None
    firmware: str | None


class RolloutCheckRecord(_Record):
    """One percentile of one job's steps, after the batch of these devices."""

    devices: list[str]
    time_us: float
    job: str
    steps: int
    percentile: int
    measured_us: float
    target_us: float
    met: bool


class RolloutRecord(_Record):
    upgrade: str | list[str]
    firmware: str
    outcome: str
    reason: str
    ended_us: float | None
    devices: list[RolloutDeviceRecord]
    checks: list[RolloutCheckRecord]


class EventRecord(_Record):
    time_us: float
    event: str
    what: str


class AccessRecord(_Record):
    rank: int
    access: str
    file: str
    line: int
    elements: str


class RaceRecord(_Record):
    """`model.races.Race` explains the fields."""

    seed: int
    first: AccessRecord
    second: AccessRecord
    memory: str
    elements: str
    why: str
    cure: str
    # None where the run was not asked for by `run`.
    command: str | None


class Result(_Record):
    """What a run came to. Fields read as attributes or as keys, and arrays stay arrays."""

    version: int
    ok: bool
    seed: int
    digest: str | None
    time_us: float
    wall_s: float
    processes: int
    steps_us: list[float]
    ranks: list[RankRecord]
    jobs: list[JobRecord]
    flows: list[FlowRecord]
    faults: list[FaultRecord]
    rollouts: list[RolloutRecord]
    counters: Counts
    algorithms: dict[str, list[str]]
    timeline: list[EventRecord]
    warnings: list[str]
    fidelity: str
    # What that fidelity did not check or model.
    caveats: list[str]
    burst: int | str
    library: str
    # Under a hostile one, times mean nothing.
    schedule: str
    # None unless they were looked for.
    races: list[RaceRecord] | None

    def to_json(self) -> dict[str, Any]:
        """The document that `fabriclab run --json` prints, as dicts and lists."""
        return {name: as_json(value) for name, value in self.items()}

    def records(self, table: str = "ranks") -> list[dict[str, Any]]:
        """One of its tables as a dict for each row, which `pandas.DataFrame` takes."""
        return records_in(self, table)

    def __repr__(self) -> str:
        return short_repr(type(self).__name__, self)


def records_in(document: dict[str, Any], table: str) -> list[dict[str, Any]]:
    """The rows of the field `table`, which has to be a list of dicts."""
    tables = [
        name
        for name, value in document.items()
        if isinstance(value, list) and all(isinstance(row, dict) for row in value)
    ]
    if table not in tables:
        remedy = suggest(str(table), tables) if tables else "this result has none"
        raise ConfigError(f"'{table}' is not a table; {remedy}")
    return [dict(row) for row in document[table]]


def short_repr(kind: str, fields: dict[str, Any]) -> str:
    """A result's single values, and only the lengths of its lists, so that it fits a notebook's cell."""
    shown = []
    for name, value in fields.items():
        if isinstance(value, list | dict) and value:
            shown.append(f"{name}=<{count(len(value), 'item')}>")
        elif isinstance(value, float):
            shown.append(f"{name}={value:.6g}")
        elif isinstance(value, str | int) and name != "version":
            shown.append(f"{name}={value!r}")
    return f"{kind}({', '.join(shown)})"


def as_json(value: Any) -> Any:
    """The same value in the types of strict JSON."""
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else str(as_json(key)): as_json(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, np.ndarray):
        return as_json(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        if math.isnan(value):
            return "NaN"
        return "Infinity" if value > 0 else "-Infinity"
    # Python refuses to write an integer of thousands of digits in decimal.
    if isinstance(value, int) and value.bit_length() > 4096:
        return hex(value)
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | float | None) else str(value)


def percentiles(times: Any, *shares: float) -> dict[str, Any]:
    """Nearest-rank percentiles: each is a time that was measured, and is never interpolated."""
    figures = np.percentile(times, shares, method="inverted_cdf")
    return {
        f"p{share}_us".replace(".", ""): float(figure) for share, figure in zip(shares, figures, strict=True)
    }
