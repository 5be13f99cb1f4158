"""The job that repeats one collective. Every rank checks every element of every iteration."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from fabriclab.core.errors import WrongResult
from fabriclab.core.units import SECOND, format_size, format_time
from fabriclab.nodes.all_ranks.group import AllRanks
from fabriclab.nodes.checking.compare import difference
from fabriclab.nodes.collectives.choice import IN_SWITCH
from fabriclab.nodes.collectives.collective import MOE_TOP_K, Buffer, CallSpec, Collective, token_shape
from fabriclab.nodes.collectives.kinds import BARRIER, COLLECTIVES, parse_collective
from fabriclab.nodes.collectives.nccl.choice import CHOICES
from fabriclab.nodes.collectives.nccl.plan import LINES
from fabriclab.nodes.collectives.phases.tokens import checked_tokens, is_sampled
from fabriclab.nodes.job_kinds.base import SteppedProgram, untimed_barrier
from fabriclab.nodes.job_kinds.memory import (
    COPIES_OF_TENSORS,
    MemoryNeeds,
    route_bytes,
    token_bytes,
    traffic_bytes,
)
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.numerics.arithmetic import addend_type, parse_op
from fabriclab.numerics.dtypes import dtype_named, item_size

USUAL_DTYPE = "fp32"
_USUAL_OP = "sum"
USUAL_SIZE = 2**20
# To test a barrier, one rank comes late by this many RTTs for each rank, which outlasts any algorithm.
_RTTS_LATE_PER_RANK = 4


@dataclass
class Measurement:
    """What each rank of a benchmark returns: when each iteration started and ended, in picoseconds."""

    starts: list[int]
    ends: list[int]
    wrong: int


class CollectiveProgram(SteppedProgram, frozen=True):
    collective: str
    size: int
    dtype: str
    op: str
    root: int
    # The largest size that the `setup` of a user's algorithm must allow for.
    max_bytes: int
    # The last three are for `bench`. A measured job counts wrong elements, and any other stops at the first.
    measured: bool = False
    checked: bool = True
    # How many of `iters` are not timed.
    warmup: int = 0

    @property
    def kind(self) -> Collective:
        return parse_collective(self.collective)

    @property
    def algo_name(self) -> str:
        """A built-in algorithm's name, or the name of the user's file."""
        return Path(self.algo or "").name

    @classmethod
    def from_options(cls, given: OptionReader) -> Self:
        msccl = given.msccl
        usual_kind = msccl.schedule.collective.name if msccl else "allreduce"
        kind = given.option("collective", lambda value: parse_collective(str(value)), usual_kind)
        # An MSCCL file that does not fit the job is named before the options that follow from it.
        msccl_source = given.algorithm_file([kind]) if msccl else None
        dtype = given.dtype(USUAL_DTYPE)
        if dtype not in kind.dtypes:
            raise given.error("dtype", f"{kind.name} adds weighted floats; use {', '.join(kind.dtypes)}")
        usual_size = msccl.usual_size(USUAL_SIZE, item_size(dtype)) if msccl else USUAL_SIZE
        size = given.size(usual_size if kind.moves_data else 0, dtype, may_be_empty=True)
        op = given.option("op", parse_op, _USUAL_OP)
        iters = given.iters(default=1)
        root = given.root(msccl.root if msccl else 0)
        if msccl and kind.is_rooted and root != msccl.root:
            raise given.error("root", f"{msccl.wrong_root(root)}; leave it out")
        given.refuse_unread_options(kind.name, besides=["algo"])
        asked = cls(collective=kind.name, size=size, dtype=dtype, op=op, root=root, iters=iters, max_bytes=0)
        usable = replace(
            asked,
            size=kind.usable_size(size, dtype, given.ranks),
            dtype=dtype if kind.moves_data else USUAL_DTYPE,
            op=op if kind.reduces else _USUAL_OP,
            root=root if kind.is_rooted else 0,
        )
        # Version 0.1 wrote down options that had no effect. A record loses them, and a user's are refused.
        if not given.is_recorded:
            _refuse_what_is_lost(asked, usable, given)
        file = msccl_source or given.algorithm_file([kind.follows, kind] if kind.follows else [kind])
        algo = file.path if file else given.built_in_algorithm(kind, usable.size)
        widening = usable._bytes_per_addend() // item_size(usable.dtype)
        return replace(usable, algo=algo, file=file, max_bytes=usable.size * widening)

    def options(self) -> dict[str, Any]:
        options = super().options()
        if not self.kind.moves_data:
            del options["size"], options["dtype"]
        if not self.kind.reduces:
            del options["op"]
        if not self.kind.is_rooted:
            del options["root"]
        return options

    def describe(self) -> str:
        words = f"{self.algo_name} {self.collective}"
        if self.kind.reduces:
            words += f" ({self.op})"
        if self.kind.moves_data:
            words += f" of {format_size(self.size)} {self.dtype}"
        return words

    def warnings(self) -> list[str]:
        of_the_size = self.msccl.size_warnings(self.size, item_size(self.dtype)) if self.msccl else []
        return [*super().warnings(), *of_the_size]

    def proof(self) -> str:
        if not self.kind.moves_data:
            return "every rank passed"
        return "every element right" if self.size else "every rank passed, with no element to check"

    def payload_per_rank(self, ranks: int) -> float:
        return self.size

    def bus_factor(self, ranks: int) -> float:
        return self.kind.bus_factor(ranks)

    def received_per_step(self, ranks: int) -> float:
        kind = self.kind
        choice = CHOICES.get(self.algo or "")
        uses_engines = choice.algorithm.uses_engines if choice else self.algo == IN_SWITCH
        if uses_engines and kind.reduces:
            # Only results come back from the engines.
            return self.size if kind.is_rooted or kind.is_chunked else self.size * ranks
        is_between_root_and_chunks = kind.is_rooted and kind.is_chunked
        received = self.size if is_between_root_and_chunks else super().received_per_step(ranks)
        # The flags of LL and LL128 arrive too.
        line = LINES[choice.protocol] if choice else None
        return received * line.length / line.data if line else received

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        elements = self.size // item_size(self.dtype)
        if self.kind.buffer is Buffer.TOKENS:
            tokens, hidden = token_shape(elements)
            tensors = token_bytes(tokens=ranks * tokens, hidden=hidden, top_k=MOE_TOP_K, dtype=self.dtype)
            routes = route_bytes(tokens=ranks * tokens, top_k=MOE_TOP_K)
        else:
            routes = 0
            # An engine widens one frame at a time, which takes no memory to speak of.
            width = item_size(self.dtype) if self.algo == IN_SWITCH else self._bytes_per_addend()
            tensors = COPIES_OF_TENSORS * ranks * elements * width
        return MemoryNeeds(tensors, traffic_bytes(self.kind, self.algo, ranks), routes=routes)

    def _bytes_per_addend(self) -> int:
        """xPUs add up a mean in a wider type, and send it in that type."""
        return addend_type(dtype_named(self.dtype)).itemsize if self.op == "avg" else item_size(self.dtype)

    async def main(self, xpu: Xpu) -> Measurement | None:
        services = xpu._services
        measurement = Measurement(starts=[], ends=[], wrong=0)
        await self.prepare_algorithm(xpu, self.max_bytes)
        for step in self.steps():
            await self._run_step(xpu, step, measurement)
        # The result names only the timed collective's algorithm, not those of the calls around it.
        services.algorithms = {(name, algo) for name, algo in services.algorithms if name == self.collective}
        if self.kind is BARRIER and self.checked and self.file:
            await self._check_barrier(xpu, measurement)
        return measurement if self.measured else None

    def flow_count(self, ranks: int, algorithms: AlgorithmFinder) -> int:
        return algorithms.flow_count(self.kind, self.algo, self.size)

    async def flow_main(self, ranks: AllRanks) -> list[Measurement] | None:
        measurement = Measurement(starts=[], ends=[], wrong=0)
        for step in self.steps():
            await self._flow_step(ranks, step, measurement)
        ranks.algorithms = {(name, algo) for name, algo in ranks.algorithms if name == self.collective}
        return [measurement] * ranks.size if self.measured else None

    async def _flow_step(self, ranks: AllRanks, step: int, measurement: Measurement) -> None:
        kind = self.kind
        count = self.size // item_size(self.dtype)
        # Each step routes its tokens anew, unless they are so many that all steps are alike.
        has_own_routes = kind.buffer is Buffer.TOKENS and not is_sampled(ranks.size, count)
        routing_step = step if has_own_routes else 0

        async def call(collective: Collective) -> None:
            tokens = None
            if kind.buffer is Buffer.TOKENS:
                tokens = checked_tokens(
                    ranks.seed, routing_step, ranks=ranks.size, count=count, dtype=self.dtype
                )
            await ranks.collective(
                collective, self.size, self.algo, dtype=self.dtype, op=self.op, root=self.root, tokens=tokens
            )

        if kind.follows:
            await ranks.repeatable((kind.follows, routing_step), partial(call, kind.follows))
        if self._lines_up_before(step):
            await ranks.repeatable("line up", ranks.untimed_barrier)
        ranks.start_step()
        start = ranks.now
        await ranks.repeatable((kind, routing_step), partial(call, kind))
        if self.measured:
            measurement.starts.append(start)
            measurement.ends.append(ranks.now)
        ranks.step()

    def _lines_up_before(self, step: int) -> bool:
        """Ranks leave the call that it follows, or a rooted collective's warm-up, at different times."""
        has_just_warmed_up = self.warmup > 0 and step == self.warmup
        return bool(self.kind.follows) or (self.kind.is_rooted and has_just_warmed_up)

    async def _run_step(self, xpu: Xpu, step: int, measurement: Measurement) -> None:
        kind = self.kind
        clock = xpu._services.context.queue
        spec = CallSpec(
            group=xpu,
            seed=xpu._seed,
            step=step,
            count=self.size // item_size(self.dtype),
            dtype=self.dtype,
            op=self.op,
            root=self.root,
            algo=self.algo,
        )
        call = await kind.checked_call(spec)
        if self._lines_up_before(step):
            await untimed_barrier(xpu)
        xpu._services.steps.start()
        start = clock.now
        got = await call.start()
        if self.measured:
            measurement.starts.append(start)
            measurement.ends.append(clock.now)
        if self.checked and (found := difference(got, call.expected(), call.normalise)):
            if not self.measured:
                raise WrongResult(f"rank {xpu.rank}'s result in step {step} {found.problem}")
            measurement.wrong += found.wrong_elements
        xpu.step()

    async def _check_barrier(self, xpu: Xpu, measurement: Measurement) -> None:
        """A barrier returns no data, so in one more round a rank comes late, and none may leave before it."""
        is_late = xpu.rank == xpu._seed % xpu.size
        lateness = xpu._network.transport.rtt_ps * _RTTS_LATE_PER_RANK * xpu.size
        await asyncio.sleep(lateness / SECOND if is_late else 0)
        came = xpu.now
        await xpu.barrier(self.algo)
        left = xpu.now
        last = float(await xpu._collective("arrivals", lambda scope: scope.allreduce(came, "max", "tree")))
        if left >= last:
            return
        if not self.measured:
            early = format_time((last - left) * SECOND)
            raise WrongResult(f"rank {xpu.rank} left the barrier {early} too early")
        measurement.wrong += 1


def _refuse_what_is_lost(asked: CollectiveProgram, usable: CollectiveProgram, given: OptionReader) -> None:
    """An option that has its default value is let through, since giving it changes nothing."""
    name = asked.collective
    if asked.op != usable.op:
        reducing = ", ".join(each.name for each in COLLECTIVES.values() if each.reduces)
        raise given.error("op", f"{name} does not reduce; leave it out, or use one of {reducing}")
    if asked.root != usable.root:
        rooted = ", ".join(each.name for each in COLLECTIVES.values() if each.is_rooted)
        raise given.error("root", f"{name} has no root; leave it out, or use one of {rooted}")
    if not asked.kind.moves_data and (asked.size or asked.dtype != usable.dtype):
        raise given.error("size" if asked.size else "dtype", f"a {name} moves no data; leave it out")
    if asked.size and not usable.size:
        raise given.error(
            "size",
            f"{asked.size} bytes round to nothing, since {name} needs an element of {asked.dtype} for each "
            f"of {given.ranks} ranks; use {given.ranks * item_size(asked.dtype)} or more",
        )
