"""What one xPU tells another about a transfer. NICs carry these without reading them."""

from __future__ import annotations

import msgspec


class _Descriptor(msgspec.Struct, array_like=True, gc=False):
    pass


class Letter(_Descriptor, tag=0):
    """A `send`. `number` counts the letters from one xPU to another, and so gives their order."""

    number: int
    group: int
    tag: int
    dtype: str
    shape: tuple[int, ...]


class Signal(_Descriptor):
    window: int
    index: int
    addend: bytes


class Request(_Descriptor):
    number: int
    window: int
    index: int


class Put(Request, tag=1):
    signal: Signal | None


class Get(Request, tag=2):
    count: int


class FetchAdd(Request, tag=3):
    pass


class CompareSwap(Request, tag=4):
    pass


class Reply(_Descriptor, tag=5):
    request: int
    refusal: str | None = None


Descriptor = Letter | Put | Get | FetchAdd | CompareSwap | Reply


class Envelope(_Descriptor):
    """Every burst of a transfer carries one, so bursts may land in any order."""

    transfer: int
    offset: int
    size: int
    descriptor: Descriptor
