"""Makes a script's calls on the fabric, and totals their number, bytes and time."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from fabriclab.core.errors import CollectiveMismatch, FabricError, ProgramError
from fabriclab.core.rng import stable_hash
from fabriclab.core.units import SECOND
from fabriclab.nodes.collectives.choice import algorithms_of
from fabriclab.nodes.collectives.kinds import ALLTOALL, COLLECTIVES, REDUCE_SCATTER, SCATTER
from fabriclab.nodes.collectives.nccl.choice import names_for
from fabriclab.nodes.program.group import Group
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script.checksums import MOST_CALLS, CallChecksums, checksums_of
from fabriclab.nodes.script.host_calls import HostCalls
from fabriclab.nodes.script.lateness import Correction
from fabriclab.nodes.script.messages import HOST, POINT_TO_POINT, Done, TorchCall
from fabriclab.nodes.script.parts import array_of, part_of, suggest_bursts
from fabriclab.numerics.dtypes import REDUCIBLE, Array, DType, dtype_named, name_of

T = TypeVar("T")


class _DetailedGroup(Group):
    """Adds to a collective's signature what only PyTorch knows, so ranks that differ in it never meet."""

    detail = ""

    async def _collective(
        self, signature: str, body: Callable[[Self], Awaitable[T]], *, waits_for_all: bool = True
    ) -> T:
        if self.detail and not self._in_collective:
            signature = f"{signature} {self.detail}"
        return await super()._collective(signature, body, waits_for_all=waits_for_all)


class CallTotals(NamedTuple):
    calls: int = 0
    size: int = 0
    time_ps: int = 0


def _wire_type(name: str) -> DType:
    """A type that the fabric does not know travels as bytes, under its own name."""
    return dtype_named(name) if name in REDUCIBLE else np.dtype([(name, np.uint8)])


def _require_as_expected(call: TorchCall, arrived: Sequence[Array], senders: Sequence[int]) -> None:
    for part, size, sender in zip(arrived, call.expected, senders, strict=True):
        dtype = part.dtype.names[0] if part.dtype.names else name_of(part.dtype)
        what = f"the {call.name} from rank {call.ranks[sender]}"
        if part.size and dtype != call.dtype:
            raise CollectiveMismatch(f"{what} has {dtype}, and its output takes {call.dtype}")
        if part.nbytes > size or (part.nbytes < size and not call.may_be_shorter):
            raise CollectiveMismatch(f"{what} has {part.nbytes:,} bytes, and its output takes {size:,}")


class Calls:
    """A group's collectives run one after another, as on NCCL's stream. All else overlaps."""

    def __init__(self, xpu: Xpu, algo: str | None) -> None:
        self.running: dict[int, asyncio.Task[None]] = {}
        self.errors: dict[int, FabricError] = {}
        # By the group's ranks and the call's name.
        self.totals: dict[tuple[tuple[int, ...], str], CallTotals] = defaultdict(CallTotals)
        self.checksums: list[CallChecksums] = []
        self._xpu = xpu
        self._algo = algo
        self._clock = xpu._services.context.queue
        self._groups: dict[tuple[str, tuple[int, ...]], tuple[_DetailedGroup, asyncio.Lock]] = {}
        self._host = HostCalls(xpu._services)
        self.has_called_others = False
        self._under_way: dict[int, TorchCall] = {}
        self._aborted_groups: set[str] = set()
        # The calls that an abort has ended. The script need not ask for their errors.
        self.aborted: set[int] = set()
        self._done: list[Done] = []
        # By group, name and peer: keeps sends, and recvs, in their order while they wait to start.
        self._queues: dict[tuple[str, str, int | None], asyncio.Lock] = defaultdict(asyncio.Lock)

    def start(self, call: TorchCall, corrected: Correction) -> None:
        if call.is_void:
            self._done.append(Done(call.number))
            return
        if call.group in self._aborted_groups:
            self._end_as_aborted(call)
            return
        self._under_way[call.number] = call
        if len(call.ranks) > 1:
            self.has_called_others = True
        serve = self._serve_on_host if call.name == HOST else self._serve
        self.running[call.number] = asyncio.ensure_future(serve(call, corrected))

    def abort(self, group: str) -> None:
        """Its calls end now for the script. On the fabric they run on, since peers may depend on them."""
        self._aborted_groups.add(group)
        for call in [each for each in self._under_way.values() if each.group == group]:
            del self._under_way[call.number], self.running[call.number]
            self._end_as_aborted(call)

    def _end_as_aborted(self, call: TorchCall) -> None:
        error = ProgramError(f"the {call.name} did not end, since its group was aborted")
        self.aborted.add(call.number)
        self.errors[call.number] = error
        self._done.append(Done(call.number, error=f"{type(error).__name__}: {error}"))

    def has_news_of(self, numbers: Collection[int]) -> bool:
        """Whether one of these has ended since `take_done`."""
        return any(done.number in numbers for done in self._done)

    def take_done(self) -> list[Done]:
        done = self._done
        self._done = []
        return done

    def _group_of(self, call: TorchCall) -> tuple[_DetailedGroup, asyncio.Lock]:
        """PyTorch gives a group the same name on every rank, so making one takes no message."""
        xpu = self._xpu
        name = (call.group, call.ranks)
        if name not in self._groups:
            members = tuple(xpu._members[rank] for rank in call.ranks)
            key = stable_hash(xpu._key, call.group, *call.ranks)
            self._groups[name] = _DetailedGroup(xpu._services, xpu._modules, key, members), asyncio.Lock()
        return self._groups[name]

    async def _serve_on_host(self, call: TorchCall, corrected: Correction) -> None:
        await self._reach(call.start_ps, corrected)
        done = await self._host.serve(call)
        self._done.append(done)
        del self._under_way[call.number], self.running[call.number]

    async def _serve(self, call: TorchCall, corrected: Correction) -> None:
        group, stream = self._group_of(call)
        try:
            if call.name in POINT_TO_POINT:
                async with self._queues[call.group, call.name, call.peer]:
                    start = await self._reach(call.start_ps, corrected)
                async with self._host.within_timeout(call):
                    done = await self._perform(group, call)
            else:
                async with stream:
                    start = await self._reach(call.start_ps, corrected)
                    async with self._host.within_timeout(call):
                        done = await self._perform(group, call)
        except FabricError as error:
            self.errors.setdefault(call.number, error)
            done = Done(call.number, error=f"{type(error).__name__}: {error}")
        else:
            if len(self.checksums) < MOST_CALLS:
                self.checksums.append(checksums_of(call, done, self._xpu.rank))
            if findings := self._xpu._services.findings:
                findings.remote_accesses += 1
            # The size is that of the whole buffer, as nccl-tests counts it.
            size = max(sum(map(len, parts)) for parts in (call.parts, done.parts))
            before = self.totals[call.ranks, call.name]
            self.totals[call.ranks, call.name] = CallTotals(
                calls=before.calls + 1,
                size=before.size + size,
                time_ps=before.time_ps + self._clock.now - start,
            )
        if call.number not in self.aborted:
            self._done.append(done)
            del self._under_way[call.number], self.running[call.number]

    async def _reach(self, time_ps: int, corrected: Correction) -> int:
        """Waits until then, and gives the time, which may be later already."""
        while (left := corrected(time_ps) - self._clock.now) > 0:
            await asyncio.sleep(left / SECOND)
        return self._clock.now

    async def _perform(self, group: _DetailedGroup, call: TorchCall) -> Done:
        xs = [array_of(part, _wire_type(call.dtype)) for part in call.parts]
        suggest_bursts(call.parts, self._xpu._services.context.fabric)
        if call.name == "send":
            await group.send(call.peer or 0, xs[0], call.tag)
            return Done(call.number)
        if call.name == "recv":
            return await _receive(group, call)
        group.detail = call.detail
        collective = COLLECTIVES[call.name]
        options: dict[str, Any] = {}
        if call.peer is not None:
            options["root"] = call.peer
        if collective.reduces:
            options["op"] = call.op
        if self._algo in (*algorithms_of(collective), *names_for(collective)):
            options["algo"] = self._algo
        if collective is ALLTOALL:
            parts = await group.alltoall(xs, **options)
            _require_as_expected(call, parts, range(group.size))
            return Done(call.number, [part_of(each) for each in parts])
        # A barrier passes no tensor, and neither do the ranks of a scatter other than its root.
        tensors = xs[:1]
        if collective in (SCATTER, REDUCE_SCATTER):
            tensors = [x.reshape(group.size, -1) for x in tensors]
        result = await getattr(group, collective.name)(*tensors, **options)
        if call.expected:
            _require_as_expected(call, [result], [call.peer or 0])
        return Done(call.number, [] if result is None else [part_of(result)])


async def _receive(group: Group, call: TorchCall) -> Done:
    if call.peer is None:
        source, arrived = await group.recv_any(call.tag)
    else:
        source = call.peer
        arrived = await group.recv(source, call.tag)
    if call.expected:
        _require_as_expected(call, [arrived], [source])
    return Done(call.number, [part_of(arrived)], source)
