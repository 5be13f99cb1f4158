"""What nodes and switch engines say to each other, over the reliable transport.

A reduction (as in SHARP): every member joins, and only then does the engine hand out slots as credit, so no
slot waits for a rank that has not arrived. Its `key` covers the group, call number and signature, so calls
that differ never meet. An engine with a parent is itself one member of that parent.

A multicast: a frame goes up once with the tree that it is to follow, and each engine on the tree returns
credit to the sender as its copies are acknowledged.

A pull (as in NVLS): the engine takes a slot, fetches from the members' memory, and answers with the
reduction.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec

# An engine returns a sender's multicast credit in lots of this many frames.
CREDIT_LOT = 16


class Tree(msgspec.Struct, array_like=True, frozen=True):
    """An engine and what hangs below it: NICs' addresses or further engines, in order of addition."""

    engine: int
    children: tuple[int | Tree, ...]


# A tree spelt out, or a group's address that was registered with the engine.
Route = Tree | int


class _Message(msgspec.Struct, array_like=True, gc=False):
    pass


class TreePosition(_Message):
    """A member's place in one engine's order of additions."""

    engine: int
    position: int
    members: int


class Join(_Message, tag=0):
    """A member's terms for a reduction."""

    key: int
    place: TreePosition
    # The place of that engine under its own parent, unless it is the root.
    above: TreePosition | None
    # The ranks under the whole tree, by which an average is divided.
    ranks: int
    # The bytes of each member's input.
    size: int
    chunk_bytes: int
    dtype: str
    op: str
    # The bytes of the result that this member wants, from and to.
    wants: tuple[int, int]
    # The frames in a chunk, which move as one.
    burst: int = 1

    @property
    def chunks(self) -> int:
        return -(-self.size // self.chunk_bytes)


class Contribution(_Message, tag=1):
    """Its payload is a member's operand for this chunk."""

    key: int
    chunk: int


class Withdraw(_Message, tag=2):
    """A member has left, so the reduction is abandoned."""

    key: int


class Credit(_Message, tag=3):
    """All have joined, and the chunks below `limit` have a slot."""

    key: int
    limit: int


class ReducedChunk(Credit, tag=4):
    """Its payload is the result from this byte on. It carries credit too."""

    offset: int


class Copy(_Message, tag=5):
    """One frame of a multicast burst. The first carries the burst's descriptor."""

    origin: int
    burst: int
    index: int
    frames: int
    descriptor: bytes


class MulticastFrame(_Message, tag=6):
    """Asks an engine to send a copy down each branch of the route."""

    route: Route
    copy: Copy


class MulticastCredit(_Message, tag=7):
    """Returns `CREDIT_LOT` frames of multicast credit."""


class Register(_Message, tag=8):
    """Gives a group's tree an address, or with None takes it away."""

    address: int
    tree: Tree | None


class Fetch(_Message, tag=9):
    """Asks for `count` elements. The answer is a `Fetched` with the same `ticket` and `position`."""

    ticket: int
    position: int
    window: int
    index: int
    count: int


class Pull(_Message, tag=10):
    """Asks for the reduction of the same elements on every member."""

    fetch: Fetch
    route: Route
    dtype: str
    op: str


class Weighted(_Message):
    """One term of a `Combine`."""

    member: int
    window: int
    index: int
    weight: float


class Combine(_Message, tag=11):
    """Asks for a weighted sum of elements from different places."""

    ticket: int
    count: int
    dtype: str
    terms: list[Weighted]


class Fetched(_Message, tag=12):
    """Answers a `Fetch`, `Pull` or `Combine`. With no payload, it says that there will be no data."""

    ticket: int
    position: int


ReductionMessage = Contribution | ReducedChunk | Credit | Join | Withdraw
ForEngine = ReductionMessage | MulticastFrame | Register | Pull | Combine | Fetched
ForNic = ReducedChunk | Credit | Copy | MulticastCredit | Fetch | Fetched

encode = msgspec.msgpack.Encoder().encode
decode_for_engine: Callable[[bytes], ForEngine] = msgspec.msgpack.Decoder(ForEngine).decode
decode_for_nic: Callable[[bytes], ForNic] = msgspec.msgpack.Decoder(ForNic).decode
