"""A window: one array on each rank of a group, open to remote reads, writes and atomics."""

from __future__ import annotations

import asyncio
import operator
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fabriclab.core.errors import AccessError, ConfigError, PeerUnreachable, suggest
from fabriclab.core.payload import Payload, real_bytes
from fabriclab.core.rng import stable_hash
from fabriclab.model.frames import NO_BYTES
from fabriclab.nodes.collectives import halving_doubling
from fabriclab.nodes.program.arguments import addend, as_elements, one_element, pairs, rank_in, whole_number
from fabriclab.nodes.program.handle import Handle
from fabriclab.nodes.services.base.descriptors import CompareSwap, FetchAdd, Get, Put, Request, Signal, Span
from fabriclab.nodes.services.base.memory import check_access
from fabriclab.nodes.services.rma import tensors
from fabriclab.nodes.services.rma.loadstore import MAX_ELEMENT_BYTES
from fabriclab.numerics import fp8
from fabriclab.numerics.blank_array import is_writable
from fabriclab.numerics.dtypes import Array, elements_of

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# A window of flags, an index in it, and what to add there.
SignalSpec = tuple["Window", int, Any]

_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
# Once this many stores to one peer are unconfirmed, the next waits for them.
_MAX_POSTED = 4096


class _Extent(NamedTuple):
    """What each rank tells the others of its array, as the window is opened."""

    size: int
    is_writable: int
    # That of the rank's network at that moment.
    trees_version: int


class Window:
    """Made by `await xpu.window(array)`. Indexes count elements, flat; a peer may be oneself."""

    def __init__(self, group: Group, name: str, array: Array) -> None:
        self._group = group
        # The window keeps these itself, since a shrink can give the group other members.
        self._members = group._members
        self._network = group._network
        self._group_trees = group._group_trees
        self._services = group._services
        self._name = name
        self._key = stable_hash(group._key, name)
        self._dtype = array.dtype
        self._extent = _Extent(array.size, is_writable(array), group._network.trees_version)
        # By rank. A built-in job opens its windows with no handshake, and has none.
        self._extents: list[_Extent] = []
        self._freed = False
        self._services.memory.expose(self._key, array)
        self._races = self._services.races
        if self._races:
            self._races.open_window(self._key, array)

    async def _open(self, scope: Group) -> None:
        try:
            extents = await halving_doubling.allgather(scope, np.array(self._extent, np.int64), state=None)
        except PeerUnreachable:
            # Other ranks may have opened the window. If this one withdrew its array, their accesses would
            # fail with an AccessError that hides the loss of the peer.
            raise
        except BaseException:
            self._withdraw()
            raise
        self._extents = [_Extent(*each) for each in extents.tolist()]

    def _withdraw(self) -> None:
        self._services.memory.withdraw(self._key)
        if self._races:
            self._races.close_window(self._key)

    async def put(self, peer: int, index: int, x: Any, signal: SignalSpec | None = None) -> None:
        """Writes `x` from `index` on, and returns once it is in the peer's memory.

        `signal=(flags, i, n)` then adds n to `flags[i]` on that peer, never before the data is there.
        """
        await self.push(peer, [(index, x)], signal=signal)

    async def get(self, peer: int, index: int, count: int) -> Array:
        """A new array of `count` elements from `index` on."""
        return (await self.pull(peer, [(index, count)]))[0]

    async def fetch_add(self, peer: int, index: int, value: Any) -> Any:
        """Adds `value` to one element, exactly once, and returns what it held before."""
        return await self._atomic(FetchAdd, "fetch_add", peer, index, addend(value, self._dtype))

    async def compare_swap(self, peer: int, index: int, expected: Any, new: Any) -> Any:
        """Stores `new` if the element has the bits of `expected`, and returns what it held before."""
        operands = one_element(expected, self._dtype) + one_element(new, self._dtype)
        return await self._atomic(CompareSwap, "compare_swap", peer, index, operands)

    async def load(self, peer: int, index: int) -> Any:
        """One element, by the short path that skips the DMA engine."""
        member, index = self._checked_element(peer, index, write=False)
        loaded = self._services.loadstore.load(member, self._key, index)
        return self._scalar(await self._wait_on(member, "load", loaded))

    async def store(self, peer: int, index: int, value: Any) -> None:
        """Writes one element, and returns at once. No later access to that peer passes it."""
        member, index = self._checked_element(peer, index, write=True)
        loadstore = self._services.loadstore
        loadstore.store(member, self._key, index, one_element(value, self._dtype))
        if loadstore.posted[member] - loadstore.fenced[member] >= _MAX_POSTED:
            await self._wait_on(member, "store", loadstore.fence(member))
        elif linger := self._services.waits.linger:
            await linger()

    def push(
        self,
        peer: int,
        batch: Iterable[tuple[int, Any]],
        *,
        signal: SignalSpec | None = None,
        ack: str = "explicit",
        compress: str | None = None,
    ) -> Handle[None]:
        """Starts to write each (index, tensor) of `batch`, with one signal and one completion for all.

        With `ack="implicit"` the peer sends no reply: the handle ends when its NIC has the data.
        """
        if ack not in ("explicit", "implicit"):
            raise ConfigError(f"'{ack}' is not an acknowledgement; use 'explicit' or 'implicit'")
        member = self._member(peer)
        services = self._services
        parts = [
            (checked_index(index), as_elements(x, self._dtype))
            for index, x in pairs(batch, "(index, tensor)")
        ]
        spans = [(index, x.size) for index, x in parts]
        compressed = fp8.wants_fp8(compress, self._dtype)
        flag = checked_signal(signal)
        data = tensors.pack((x for _, x in parts), compressed)
        # The target checks the bounds too, but its refusal goes to a handle that may never be awaited.
        for span in spans:
            self._check(member, *span, write=True)
        if signal and flag:
            signal[0]._check(member, flag.index, 1, write=True)
        if ack == "explicit":
            done = self._request(Put, member, spans, data, signal=flag, fp8=compressed)
            return Handle(services.waits, done, f"put on {self._name_of(member)}", (member,))
        # With no reply to wait for, the put is posted like a store, and takes its turn among the stores.
        turn = services.loadstore.next_turn(member)
        put = Put(
            number=0, window=self._key, spans=spans, after=turn, signal=flag, fp8=compressed, posted=True
        )
        done = services.waits.new_future()
        self._tell_checker(put, [member], done)
        services.transfers.send(member, put, data, partial(services.waits.settle, done, member))
        return Handle(services.waits, done, f"push to {self._name_of(member)}", (member,))

    def push_stream(
        self,
        peer: int,
        batch: Iterable[tuple[int, Any]],
        *,
        signal: SignalSpec | None = None,
        ack: str = "explicit",
        compress: str | None = None,
    ) -> list[Handle[None]]:
        """`push` with a handle for each tensor. Tensor j signals `flags[i + j]` as soon as it has landed."""
        checked_signal(signal)
        handles = []
        for position, item in enumerate(batch):
            own_signal = None
            if signal is not None:
                flags, first_index, value = signal
                own_signal = (flags, first_index + position, value)
            handles.append(self.push(peer, [item], signal=own_signal, ack=ack, compress=compress))
        return handles

    def pull(
        self, peer: int, batch: Iterable[tuple[int, int]], *, compress: str | None = None
    ) -> Handle[list[Array]]:
        """Starts to read each (index, count) of `batch`, all at one instant. The handle gives the arrays."""
        return self._pull(peer, batch, compress, lambda arrays: arrays)

    def pull_stream(
        self, peer: int, batch: Iterable[tuple[int, int]], *, compress: str | None = None
    ) -> list[Handle[Array]]:
        """`pull` with a handle for each tensor, which gives it as soon as it has landed."""
        return [self._pull(peer, [span], compress, operator.itemgetter(0)) for span in batch]

    async def wait_until(self, index: int, comparison: str, value: Any) -> None:
        """Returns once this rank's own element compares so with `value`; at once if it already does."""
        if comparison not in _COMPARISONS:
            raise ConfigError(f"'{comparison}' is not a comparison; {suggest(str(comparison), _COMPARISONS)}")
        memory = self._services.memory
        compare = _COMPARISONS[comparison]
        cell = memory.span(self._live_key(), checked_index(index), 1, write=False)
        what = f"wait_until({index}, '{comparison}', {value})"
        await memory.wait_for(self._key, lambda: bool(compare(cell[0], value)), what)
        if self._races:
            self._races.waited(self._key, checked_index(index), cell[0], comparison, value)

    async def flush(self) -> None:
        """Returns once every access that this rank has started on the group's ranks has landed."""
        self._live_key()
        await self._flush("flush")

    async def free(self) -> None:
        """Collective. Returns once no rank can touch this rank's array any more."""
        self._live_key()
        self._freed = True
        # After a shrink, the ranks that opened the window can no longer all be asked.
        if self._members is not self._group._members:
            self._withdraw()
            return
        await self._group._collective(f"free({self._name})", self._close)

    async def _close(self, scope: Group) -> None:
        await self._flush("free")
        # This is a second meeting, since what the flushes have completed is passed on too.
        with scope._scope("flushed")._meeting():
            await halving_doubling.barrier(scope, state=None)
        self._withdraw()

    async def _flush(self, what: str) -> None:
        # This waits for the accesses to every window, since a put to another may carry a signal for this one.
        fences = self._fences()
        under_way = self._races.remote.unflushed(self._members) if self._races else {}
        await self._services.accesses.settle(set(self._members), what)
        await asyncio.gather(*fences)
        if self._races:
            self._races.remote.flushed(under_way)

    def _fences(self) -> list[asyncio.Future[Payload]]:
        """One for each member that has stores from this rank which are not known to have landed."""
        loadstore = self._services.loadstore
        return [loadstore.fence(peer) for peer in loadstore.unconfirmed() if peer in self._members]

    async def _put_flow(self, flow: int, peer: int, index: int, x: Array, signal: SignalSpec) -> None:
        """A put with queue pairs of its own, for a row of a flow file. `flow` is above 0."""
        member = self._member(peer)
        data = tensors.pack([x], False)
        done = self._request(Put, member, [(index, x.size)], data, flow=flow, signal=checked_signal(signal))
        await self._wait_on(member, "put", done)

    def _pull(
        self, peer: int, batch: Any, compress: str | None, choose: Callable[[list[Array]], Any]
    ) -> Handle[Any]:
        member = self._member(peer)
        compressed = fp8.wants_fp8(compress, self._dtype)
        spans = [
            (checked_index(index), whole_number(count, "a count", AccessError))
            for index, count in pairs(batch, "(index, count)")
        ]
        done = self._request(Get, member, spans, NO_BYTES, fp8=compressed)

        def finish(data: Payload) -> Any:
            return choose(tensors.unpack(data, (count for _, count in spans), self._dtype, compressed))

        return Handle(self._services.waits, done, f"get on {self._name_of(member)}", (member,), finish)

    async def _atomic(
        self, kind: type[FetchAdd | CompareSwap], what: str, peer: int, index: int, operands: bytes
    ) -> Any:
        member = self._member(peer)
        done = self._request(kind, member, [(checked_index(index), 1)], memoryview(operands))
        return self._scalar(await self._wait_on(member, what, done))

    def _wait_on(self, member: int, what: str, done: asyncio.Future[Payload]) -> Awaitable[Payload]:
        return self._services.waits.on(done, f"{what} on {self._name_of(member)}", (member,))

    def _request(
        self, kind: Any, member: int, spans: list[Span], data: Payload, flow: int = 0, **fields: Any
    ) -> asyncio.Future[Payload]:
        services = self._services
        first_index = spans[0][0] if spans else 0
        number, done = services.accesses.expect([member], self._key, first_index)
        # The target holds the request back until it has applied this many of our stores.
        earlier_stores = services.loadstore.posted[member]
        request = kind(number, self._key, spans, earlier_stores, **fields)
        self._tell_checker(request, [member], done, data)
        services.transfers.send(member, request, data, flow=flow)
        return done

    def _tell_checker(
        self, request: Request, members: Sequence[int], done: asyncio.Future[Any], data: Payload = NO_BYTES
    ) -> None:
        if self._races is None:
            return
        remote = self._races.remote
        if isinstance(request, Put):
            signal = request.signal
            remote.put(
                members,
                self._key,
                request.spans,
                (signal.window, signal.index, signal.addend) if signal else None,
                number=request.after if request.posted else request.number,
                is_posted=request.posted,
                done=done,
            )
        elif isinstance(request, Get):
            remote.get(members[0], self._key, request.spans, request.number, done)
        else:
            added = bytes(real_bytes(data)) if isinstance(request, FetchAdd) else None
            remote.atomic(members[0], self._key, request.spans[0][0], added, number=request.number, done=done)

    def _name_of(self, member: int) -> str:
        return f"rank {self._services.waits.rank_of(member)}"

    def _scalar(self, data: Payload) -> Any:
        return elements_of(data, self._dtype).item()

    def _live_key(self) -> int:
        """The window's key, unless it has been freed."""
        if self._freed:
            raise AccessError("the window has been freed")
        return self._key

    def _member(self, peer: int) -> int:
        self._live_key()
        return self._members[rank_in(len(self._members), peer, AccessError)]

    def _checked_element(self, peer: int, index: int, *, write: bool) -> tuple[int, int]:
        if self._dtype.itemsize > MAX_ELEMENT_BYTES:
            raise AccessError(f"load and store move up to {MAX_ELEMENT_BYTES} bytes; use get and put")
        member = self._member(peer)
        index = checked_index(index)
        self._check(member, index, 1, write=write)
        return member, index

    def _check(self, member: int, index: int, count: int, *, write: bool) -> None:
        if member not in self._members:
            raise AccessError(f"the window is not open on {self._name_of(member)}")
        if not self._extents:
            return
        extent = self._extents[self._members.index(member)]
        rank = self._services.waits.rank_of(member)
        check_access(rank, extent.size, bool(extent.is_writable), index=index, count=count, write=write)


def checked_index(index: Any) -> int:
    return whole_number(index, "an index", AccessError)


def checked_signal(signal: SignalSpec | None) -> Signal | None:
    if signal is None:
        return None
    if not isinstance(signal, tuple | list) or len(signal) != 3 or not isinstance(signal[0], Window):
        raise ConfigError("a signal is (window, index, value), with a window made by xpu.window")
    flags, index, value = signal
    return Signal(flags._live_key(), checked_index(index), addend(value, flags._dtype))
