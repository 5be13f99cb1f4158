"""What a rank's process and its xPU say to each other. They take turns, so nothing depends on wall time."""

from __future__ import annotations

import struct

import msgspec

from fabriclab.core.payload import Blank
from fabriclab.core.units import NEVER

# Each message on the socket starts with its length.
LENGTH = struct.Struct("<Q")
POINT_TO_POINT = "send", "recv"
# The name of a call that stays off the fabric, such as a request to a store. Its `op` says what it is.
HOST = "host"
# Where an error is known by the number of its call, this stands for the latest `Meeting`.
MEETING_CALL = -1
# What a call sends or gets. At `--fidelity timing` it may have only a length.
Part = bytes | Blank

# This variable of a script's environment names a fresh folder that lasts for the run.
CHECKPOINTS = "FABRICLAB_CHECKPOINTS"
# This one carries a `Repeat` in JSON as far as the xPU, which takes it out.
REPEAT = "_FABRICLAB_REPEAT"


class Repeat(msgspec.Struct):
    """The run is a replay, or a drill's second. Times are the wall clock's, in ns."""

    # None in a replay.
    first_run_started: int | None
    started: int = 0
    # A folder for what a replay writes in place of the user's files.
    copies: str = ""


class Gpus(msgspec.Struct):
    """With `--as-gpu`, the GPUs of the rank's node."""

    count: int
    # The bytes that each has, or 0 if the topology does not say.
    memory: int


class Launch(msgspec.Struct):
    """The first message from the xPU, which tells the process what to run."""

    # A path, or with `is_module` a module's name.
    target: str
    is_module: bool
    typed_path: str
    arguments: list[str]
    seed: int
    # A path in a folder that all ranks share, and the name of this attempt's stores.
    store: str
    store_prefix: str
    counts_operations: bool
    has_host_clock: bool
    # What `time.time()` gives as the run starts.
    epoch: int
    stall_seconds: float
    # Whether the run is at `--fidelity timing`.
    is_blank: bool
    # Floating-point operations a second, or 0 if they take no time.
    compute_rate: int
    # The virtual time at which the script starts.
    start_ps: int
    rank: int
    size: int
    # A file in which the rank and its children note each attempt to bypass the fabric.
    refusals: str
    repeat: Repeat | None
    gpus: Gpus | None
    # A file in which the rank notes each race that it finds. Empty unless it is to look for them.
    races: str
    # The xPU's speed from `start_ps` on, and when full speed is expected again.
    outlook: tuple[float, int]


class TorchCall(msgspec.Struct, tag=True):
    """One call of `torch.distributed`. Its `name` is that of a collective, or in `POINT_TO_POINT`."""

    number: int
    # When it starts, unless an earlier call of its group is still running.
    start_ps: int
    name: str
    group: str
    # The job's ranks that are in the group.
    ranks: tuple[int, ...]
    # Our name for the type of `parts`, or else PyTorch's.
    dtype: str = "uint8"
    parts: list[Part] = []
    op: str = "sum"
    # A root or a peer, as a rank of the group. None in a `recv` from anyone.
    peer: int | None = None
    tag: int = 0
    # What all ranks must agree on, beyond what the fabric sees in the call.
    detail: str = ""
    # The bytes that each arriving part must have, in a call where only the receiver can check that.
    expected: list[int] = []
    may_be_shorter: bool = False
    # A call that followed a failed one on its stream is not made, and ends at once.
    is_void: bool = False
    timeout_ps: int | None = None


class Exit(msgspec.Struct):
    """`kind` is that of the exception which ended the script, if one did."""

    kind: str | None = None
    message: str = ""
    traceback: str = ""
    # The call whose failure that exception came from.
    failed_call: int | None = None
    has_heard_of_a_failure: bool = False


class Meeting(msgspec.Struct, tag=True):
    """The script starts a world, as `rank` of `size`, with those who name the same place."""

    place: str
    # The call as errors show it.
    what: str
    rank: int
    size: int
    timeout_ps: int


class LeftBehind(msgspec.Struct, tag=True):
    """The script goes on, in a group of `size`, without these ranks of the job."""

    ranks: list[int]
    size: int
    # If not, this may be any subgroup, and it counts only if all that it leaves out are dead.
    is_certain: bool = True


class Abort(msgspec.Struct, tag=True):
    """The script gives up the calls of this group that have not ended."""

    group: str


Regrouping = Meeting | LeftBehind | Abort


class World(msgspec.Struct):
    """The answer to a `Meeting`: the job's ranks that have met, in their new order."""

    ranks: tuple[int, ...] = ()
    number: int = 0
    error: str | None = None


class Turn(msgspec.Struct):
    """All that the process has started since it was woken, and what it now waits for."""

    # The default stream's time. The waiting begins then.
    now_ps: int
    calls: list[TorchCall]
    # Until then the xPU computes, for any of the streams.
    computing_until_ps: int = 0
    # The calls that side streams wait for. When one ends, the process gets an aside.
    watched: list[int] = []
    # It is woken when one of these calls has ended, or else after the timeout.
    awaited: list[int] = []
    timeout_ps: int | None = None
    # Or it sleeps, which is not waiting on the fabric.
    sleep_ps: int = 0
    regrouping: Regrouping | None = None
    ends_step: bool = False
    has_optimiser: bool = False
    exit: Exit | None = None


class Done(msgspec.Struct):
    """The end of the call with this number."""

    number: int
    parts: list[Part] = []
    # The rank of the group that a `recv` heard from.
    source: int | None = None
    error: str | None = None


class Wake(msgspec.Struct):
    """The xPU's answer to a turn."""

    # The virtual time at which the process goes on.
    now_ps: int
    done: list[Done]
    # In an aside only side streams go on. The process answers with the calls that they start, in no time.
    is_aside: bool = False
    world: World | None = None
    # As in `Launch`, from `now_ps` on.
    outlook: tuple[float, int] = (1.0, NEVER)


def framed(message: Launch | Turn | Wake) -> bytearray:
    buffer = bytearray(LENGTH.size)
    msgspec.msgpack.Encoder().encode_into(message, buffer, LENGTH.size)
    LENGTH.pack_into(buffer, 0, len(buffer) - LENGTH.size)
    return buffer
