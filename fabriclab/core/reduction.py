"""What a NIC and a switch's reduction engine say to each other, over the reliable transport.

Every member joins. Only then does the engine hand out credit, so a slot is never held for a rank
that has not arrived. Members send the chunks below their credit, and each result brings more credit.
A reduction's `key` covers its group, call number and signature: calls that differ never meet.
"""

from __future__ import annotations

import msgspec


class _Message(msgspec.Struct, array_like=True, gc=False):
    key: int


class Join(_Message, tag=0):
    # The member's place in the order of additions.
    position: int
    members: int
    chunks: int
    dtype: str
    op: str


class Contribution(_Message, tag=1):
    chunk: int


class Withdraw(_Message, tag=2):
    pass


class Credit(_Message, tag=3):
    # Chunks below this number have a slot.
    limit: int


class Outcome(_Message, tag=4):
    chunk: int
    limit: int


encode = msgspec.msgpack.Encoder().encode
decode_for_engine = msgspec.msgpack.Decoder(Join | Contribution | Withdraw).decode
decode_for_member = msgspec.msgpack.Decoder(Credit | Outcome).decode
