"""Checksums of what a script's calls gave and got, by which a run with faults is held to one without."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from fabriclab.nodes.script.messages import POINT_TO_POINT, Done, Part, TorchCall

# The key of these in a rank's account.
CHECKSUMS = "checksums"
# For each rank. They are the first of its calls.
MOST_CALLS = 10_000


class CallChecksums(NamedTuple):
    name: str
    # The group's name; or for a send or a recv, the sender's and the receiver's ranks in the job.
    among: str
    given: int
    got: int


def _checksum(parts: Sequence[Part]) -> int:
    data = (part for part in parts if isinstance(part, bytes))
    return functools.reduce(lambda so_far, part: zlib.crc32(part, so_far), data, 0)


def checksums_of(call: TorchCall, done: Done, rank: int) -> CallChecksums:
    among = f"{call.group} of {','.join(map(str, call.ranks))}"
    if call.name in POINT_TO_POINT:
        peer = call.ranks[(call.peer if done.source is None else done.source) or 0]
        among = f"{rank} to {peer}" if call.name == "send" else f"{peer} to {rank}"
    # A broadcast's other ranks pass whatever their buffers happen to hold.
    is_ignored = call.name == "broadcast" and call.ranks[call.peer or 0] != rank
    return CallChecksums(call.name, among, 0 if is_ignored else _checksum(call.parts), _checksum(done.parts))
