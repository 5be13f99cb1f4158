"""What one xPU tells another about a transfer. NICs carry these without reading them."""

from __future__ import annotations

import msgspec


class _Descriptor(msgspec.Struct, array_like=True, gc=False):
    pass


class SendHeader(_Descriptor, tag=0):
    """A `send`. `number` counts the letters from one xPU to another; a multicast has none, and no order."""

    number: int | None
    group: int
    tag: int
    dtype: str
    shape: tuple[int, ...]
    # False if the data stays with the sender until it is asked for.
    enclosed: bool = True
    # What it takes of the sender's allowance for unexpected messages.
    charge: int = 0


class ClearToSend(_Descriptor, tag=1):
    """Asks for a letter's data."""

    letter: int


class RendezvousData(_Descriptor, tag=2):
    letter: int


class CreditReturn(_Descriptor, tag=3):
    """Gives back allowance for letters that have been received."""

    amount: int


class Signal(_Descriptor):
    window: int
    index: int
    addend: bytes


# The first element and the count.
Span = tuple[int, int]


class Request(_Descriptor):
    number: int
    window: int
    spans: list[Span]
    # How many of the sender's posted accesses must act first.
    after: int


class Put(Request, tag=4):
    signal: Signal | None = None
    fp8: bool = False
    # It gets no reply, and itself counts as the posted access with the number `after`.
    posted: bool = False
    # For a put to a group's address, which may come twice: the sender's oldest request that is not over.
    oldest: int | None = None


class Get(Request, tag=5):
    fp8: bool = False


class FetchAdd(Request, tag=6):
    pass


class CompareSwap(Request, tag=7):
    pass


class Reply(_Descriptor, tag=8):
    request: int
    refusal: str | None = None


class Ask(_Descriptor, tag=9):
    """Asks for part of what a member keeps of the collective `key`, or for that part's reduction."""

    key: int
    ticket: int
    part: int
    reduced: bool


class Answer(_Descriptor, tag=10):
    ticket: int


class Finished(_Descriptor, tag=11):
    """The sender has the results of these collectives."""

    keys: list[int]


class Release(_Descriptor, tag=12):
    """Every member has the results of these collectives."""

    keys: list[int]


Descriptor = (
    SendHeader | ClearToSend | RendezvousData | CreditReturn | Put | Get | FetchAdd | CompareSwap | Reply
    | Ask | Answer | Finished | Release
)  # fmt: skip


class Envelope(_Descriptor):
    """Every burst of a transfer carries one, so bursts may land in any order."""

    transfer: int
    offset: int
    size: int
    descriptor: Descriptor
