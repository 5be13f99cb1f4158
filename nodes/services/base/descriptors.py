"""What one xPU tells another about a transfer. NICs carry these without reading them."""

from __future__ import annotations

import msgspec


class _Descriptor(msgspec.Struct, array_like=True, gc=False):
    pass


class SendHeader(_Descriptor, tag=0):
    """Starts a `send`."""

    # Counts the messages from one xPU to another. A multicast has no number, and so no order.
    number: int | None
    group: int
    tag: int
    dtype: str
    shape: tuple[int, ...]
    # False for a rendezvous, in which this is the request to send and the data waits for a `ClearToSend`.
    is_eager: bool = True
    # What it takes of the sender's allowance for unexpected messages.
    charge: int = 0


class FlaggedHeader(SendHeader, tag=13):
    """Starts a `send` whose payload is lines, each of so many bytes of data and then of a flag."""

    line_data: int = 0
    line_flag: int = 0


class ClearToSend(_Descriptor, tag=1):
    """Asks for the data of the message with this number."""

    number: int


class RendezvousData(_Descriptor, tag=2):
    number: int


class CreditReturn(_Descriptor, tag=3):
    """Gives back allowance for messages that have been received."""

    amount: int


class Signal(_Descriptor):
    """An element to which a put adds, once its data has landed."""

    window: int
    index: int
    addend: bytes


# The first element and the count.
Span = tuple[int, int]


class Request(_Descriptor):
    """A one-sided access to a window."""

    number: int
    window: int
    spans: list[Span]
    # How many of the sender's posted accesses must act first.
    after: int


class Put(Request, tag=4):
    signal: Signal | None = None
    fp8: bool = False
    # A posted put gets no reply, and is itself the posted access whose turn is `after`.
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


class FallbackRequest(_Descriptor, tag=9):
    """Asks for part of what a member retains of the collective `key`, or for that part's reduction."""

    key: int
    ticket: int
    part: int
    reduced: bool


class FallbackReply(_Descriptor, tag=10):
    ticket: int


class Finished(_Descriptor, tag=11):
    """The sender has the results of these collectives."""

    keys: list[int]


class Release(_Descriptor, tag=12):
    """Every member has the results of these collectives."""

    keys: list[int]


Descriptor = (
    SendHeader | ClearToSend | RendezvousData | CreditReturn | Put | Get | FetchAdd | CompareSwap | Reply
    | FallbackRequest | FallbackReply | Finished | Release | FlaggedHeader
)  # fmt: skip


class Envelope(_Descriptor):
    """Every burst of a transfer carries one, so bursts may land in any order."""

    transfer: int
    offset: int
    size: int
    descriptor: Descriptor
