"""What clients ask of a cluster, and what it answers. Nothing here names a file on the cluster's side."""

from __future__ import annotations

from typing import Any

import msgspec

from fabriclab.model.settings import UserController
from fabriclab.nodes.job import JobSet
from fabriclab.orchestrator.control.crashes import Death
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.runtime.ipc.handshake import Versioned

MAX_REQUEST_BYTES = 32 * 2**20


class _Question(msgspec.Struct, tag=True):
    pass


class GetStatus(_Question):
    pass


class GetTopology(_Question):
    pass


class GetLogs(_Question):
    # The number of the last line that the client has.
    after: int


class GetObservation(_Question):
    """Asks for the observation of the job that is running, or else of the latest."""


class GetJob(_Question):
    """A `job` of None means the latest. Without `whole`, the answer has only its state and progress."""

    job: int | None
    whole: bool


class Submit(_Question):
    # The cluster's own topology, with this job's changes and faults.
    topology: dict[str, Any]
    job_set: JobSet
    seed: int
    time_limit: str | None
    # A drill's name and `expect`, as written.
    drill: tuple[str, dict[str, Any]] | None = None
    deaths: list[Death] = []
    # The text of the controller that `topology` names. Without it, that has to be the cluster's own.
    controller: UserController | None = None


class Cancel(_Question):
    """A `job` of None means the one that is running."""

    job: int | None


class Inject(_Question):
    fault: dict[str, Any]
    wall_seconds: float | None


class ClearFaults(_Question):
    pass


class Down(_Question):
    pass


Question = (
    GetObservation
    | GetStatus
    | GetTopology
    | GetLogs
    | GetJob
    | Submit
    | Cancel
    | Inject
    | ClearFaults
    | Down
)


class ControlRequest(Versioned):
    question: Question


class ControlReply(msgspec.Struct):
    # With `refused`, it is the request that was at fault, and nothing was done.
    error: str | None = None
    refused: bool = False
    # The answer, as msgpack. The default is None.
    body: msgspec.Raw = msgspec.Raw(b"\xc0")


class ClusterTopology(msgspec.Struct):
    name: str
    written: dict[str, Any]
    # The part of that which no profile supplied.
    above_profile: dict[str, Any]
    # None if `written` names none, or if the key that asked may not see code.
    controller: UserController | None = None


class LogEntry(msgspec.Struct):
    number: int
    wall: str
    # The cluster's virtual time.
    time_us: float
    job: int | None
    event: str
    what: str


class EventLine(msgspec.Struct):
    entry: LogEntry
    # What a role that may not see code gets in place of the entry's `what`, if that could quote some.
    public: str | None = None


class Observed(msgspec.Struct):
    job: int
    observation: Observation
    # None while the job runs.
    result: bytes | None
    # For each start or end of a fault: its time, which of the two it is, and the fault.
    faults: list[tuple[int, str, str]]
    # The names of the cables and devices that faults have hit.
    struck: list[str]
    # Whether `result` has what a user's code returned or raised.
    is_private: bool = False


class JobView(msgspec.Struct):
    number: int
    state: str
    # Why it could not be run, or why it failed.
    error: str | None = None
    error_type: str | None = None
    # The type of the error that its ranks had. A drill can fail without one, or pass with one.
    raised: str | None = None
    # False while it runs, and if a cancel cut it short.
    ran_to_its_end: bool = False
    steps: int = 0
    time: int = 0
    digest: str | None = None
    # As it ran: with the live faults, and the deaths that nobody scheduled.
    ran: Submit | None = None
    all_faults_fired: bool = False
    # These two are each an `Outcome`, as `packing.pack` makes it.
    outcome: bytes | None = None
    without_faults: bytes | None = None
    # The types of all the errors that its ranks had.
    failure_kinds: list[str] = []
    runs_user_code: bool = False
    # The version of fabriclab that ran it.
    made_by: str = ""
    # True if code was left out of this view, since the key that asked may not see it.
    is_withheld: bool = False
