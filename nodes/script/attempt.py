"""One life of a rank's process, from its launch to its exit.

The process and its xPU take turns. The process runs until it has to wait for a call, and then sends all the
calls that it has started, each stamped with its time. The xPU plays them out in virtual time, and wakes the
process when a call that it waits for has ended. So wall time decides nothing. Meanwhile, if a call ends that
a side stream waits for, the process gets an aside, in which that stream goes on and the script does not.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from fabriclab.core.errors import Aborted, FabricError, ProgramError, how_it_ended
from fabriclab.core.failure import Failure, Relayed
from fabriclab.core.rng import stable_hash
from fabriclab.core.units import SECOND, US
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script.calls import Calls
from fabriclab.nodes.script.checksums import CHECKSUMS
from fabriclab.nodes.script.environment import environment_of, local_rank_of
from fabriclab.nodes.script.found_races import FoundRaces
from fabriclab.nodes.script.gpus import gpus_of
from fabriclab.nodes.script.lateness import correction_from
from fabriclab.nodes.script.messages import HOST, REPEAT, Exit, Launch, Regrouping, Repeat, Turn, Wake, World
from fabriclab.nodes.script.output import RankOutput
from fabriclab.nodes.script.process import RankProcess
from fabriclab.nodes.script.worlds import regroup

if TYPE_CHECKING:
    from fabriclab.nodes.script.program import ScriptProgram

# A host takes this long to react to a completion. Ranks that are woken within it compute side by side.
_REACTION_PS = US
_STEPS_KEPT = 100_000
# A script whose attempt to bypass the fabric was refused gets this many polls to end with its own traceback.
_POLLS_TO_END_BY_ITSELF = 25


class Attempt:
    def __init__(self, program: ScriptProgram, xpu: Xpu, restarts: int) -> None:
        self._program = program
        self._xpu = xpu
        self._services = xpu._services
        self._clock = self._services.context.queue
        self._calls = Calls(xpu, program.algo)
        # These two are from the process's latest turn or aside.
        self._computing_until_ps = 0
        self._watched: set[int] = set()
        # The calls whose ends the process has heard of in asides, since it was last woken.
        self._told_aside: set[int] = set()
        # How long this step has waited on the fabric so far.
        self._waited_ps = 0
        self._step_start = self._clock.now
        # For each step, the share of it that was spent waiting on the fabric.
        self._waiting_shares: list[float] = []
        # The sends and collectives that may still be running. A clean exit waits for them.
        self._unawaited: set[int] = set()
        logs = Path(program.logs, f"attempt_{restarts}", str(xpu.rank))
        environment = environment_of(program, xpu, restarts, error_file=logs / "error.json")
        local_rank = local_rank_of(program, xpu)
        repeat = environment.pop(REPEAT, None)
        self._refusals = Path(f"{program.store}.refusals.{xpu.rank}.{restarts}")
        self._refusals.touch()
        self._polls_since_refusal = 0
        self._races = FoundRaces(
            self._services.findings, Path(f"{program.store}.races.{xpu.rank}.{restarts}")
        )
        self._process = RankProcess(
            xpu.rank,
            folder=program.folder,
            environment=environment,
            output=RankOutput(program.launcher, logs, environment, rank=xpu.rank, local_rank=local_rank),
            stall_seconds=program.stall_seconds,
            on_poll=self._on_poll,
        )
        self._launch = Launch(
            target=program.target,
            is_module=program.file is None,
            typed_path=program.typed_path,
            arguments=program.args,
            seed=stable_hash(xpu._seed, "script", xpu.rank) % 2**32,
            store=program.store,
            store_prefix=str(xpu._key),
            counts_operations=bool(program.compute_rate),
            has_host_clock=program.host_clock,
            epoch=program.epoch,
            stall_seconds=program.stall_seconds,
            compute_rate=program.compute_rate,
            start_ps=self._clock.now + _REACTION_PS,
            is_blank=xpu._is_blank,
            gpus=gpus_of(program, xpu) if program.as_gpu else None,
            rank=xpu.rank,
            size=xpu.size,
            refusals=str(self._refusals),
            races=self._races.file,
            outlook=self._outlook_at(self._clock.now + _REACTION_PS),
            repeat=msgspec.json.decode(repeat, type=Repeat) if repeat else None,
        )

    async def run(self, recall: asyncio.Future[Any]) -> dict[str, Any]:
        """Returns the account of the script's calls, or raises its error.

        `recall` ends when another rank has failed and all are to restart. This attempt then raises `Aborted`.
        """
        self._services.before_death = self._let_the_turn_end
        with contextlib.closing(self._process) as process:
            process.wake(self._launch)
            while True:
                await asyncio.sleep(_REACTION_PS / SECOND)
                turn = self._next_turn()
                self._fail_if_refused(turn.exit.traceback if turn.exit else "")
                await self._play(turn)
                if turn.exit:
                    await self._end(turn.exit, recall)
                    return self._account(turn.has_optimiser)
                await self._pass_time(self._clock.now + turn.sleep_ps - _REACTION_PS, recall=recall)
                world = await self._regroup(turn.regrouping, recall) if turn.regrouping else None
                await self._wait(turn.awaited, turn.timeout_ps, recall)
                self._told_aside.clear()
                woken_at = self._clock.now + _REACTION_PS
                outlook = self._outlook_at(woken_at)
                process.wake(Wake(woken_at, self._calls.take_done(), world=world, outlook=outlook))
                if self._services.host.has_floor:
                    self._services.host.has_floor = False
                    process.turn()

    def _outlook_at(self, woken_at: int) -> tuple[float, int]:
        """What to tell the process of its xPU's speed. The times of its next turn are corrected from that."""
        processor = self._services.processor
        outlook = processor.pace.outlook(woken_at)
        self._corrected = correction_from(processor, woken_at, outlook)
        return outlook

    async def _regroup(self, request: Regrouping, recall: asyncio.Future[Any]) -> World | None:
        """Side streams go on meanwhile, since a rank may need their calls before it comes to a meeting."""
        regrouping = asyncio.ensure_future(regroup(self._xpu, request, self._calls, recall))
        await self._pass_time(None, recall=regrouping)
        return regrouping.result()

    def _next_turn(self) -> Turn:
        try:
            return self._process.turn()
        finally:
            self._races.take()

    def _on_poll(self) -> None:
        self._services.context.runtime.running(self._xpu.rank)
        if self._refusals.stat().st_size:
            self._polls_since_refusal += 1
        # The script may be waiting for ever for a child that was refused.
        if self._polls_since_refusal > _POLLS_TO_END_BY_ITSELF:
            self._fail_if_refused("")

    def _fail_if_refused(self, traceback: str) -> None:
        """Fails the rank if it, or a child of it, has tried to bypass the fabric."""
        if refusals := self._refusals.read_text().splitlines():
            raise Relayed(Failure.of(ProgramError(min(refusals))), traceback)

    def _account(self, has_optimiser: bool) -> dict[str, Any]:
        """The rank's return value, which enters the digest. The result makes its own records from it."""
        calls = [[*key, *totals] for key, totals in self._calls.totals.items()]
        account: dict[str, Any] = {"calls": calls, "waiting": self._waiting_shares}
        account[CHECKSUMS] = [list(each) for each in self._calls.checksums]
        if not self._calls.has_called_others:
            account["alone"] = True
        if has_optimiser and not self._waiting_shares:
            account["untrained"] = True
        return account

    def _let_the_turn_end(self) -> None:
        """Called before a kill. Otherwise, which files the script had written would depend on wall time."""
        with contextlib.suppress(FabricError, ChildProcessError):
            self._next_turn()

    async def _play(self, turn: Turn) -> None:
        """Starts the turn's calls, and lets the time pass for which the default stream computes."""
        self._take(turn)
        await self._pass_time(turn.now_ps)
        while (end := self._corrected(turn.now_ps)) > self._clock.now:
            await self._pass_time(end)
        if turn.ends_step:
            if len(self._waiting_shares) < _STEPS_KEPT:
                self._waiting_shares.append(self._waited_ps / (self._clock.now - self._step_start))
            self._step_start = self._clock.now
            self._waited_ps = 0
            self._xpu.step()

    def _take(self, turn: Turn) -> None:
        for call in turn.calls:
            self._calls.start(call, self._corrected)
            if call.name not in ("recv", HOST):
                self._unawaited.add(call.number)
        self._unawaited.intersection_update(self._calls.running)
        self._computing_until_ps = turn.computing_until_ps
        self._watched = set(turn.watched)

    def _give_asides(self) -> None:
        while self._calls.has_news_of(self._watched):
            done = self._calls.take_done()
            self._told_aside.update(each.number for each in done)
            self._process.wake(Wake(self._clock.now, done, is_aside=True))
            self._take(self._next_turn())

    async def _pass_time(
        self, until_ps: int | None, awaited: Collection[int] = (), recall: asyncio.Future[Any] | None = None
    ) -> None:
        """Until that time, the recall or the end of an awaited call. Side streams go on meanwhile."""
        while True:
            self._give_asides()
            start = self._clock.now
            if self._calls.has_news_of(awaited) or self._told_aside.intersection(awaited):
                return
            if (until_ps is not None and start >= until_ps) or (recall and recall.done()):
                return
            # A call that a side stream holds back is not running yet.
            tasks = [self._calls.running.get(number) for number in sorted({*awaited, *self._watched})]
            timeout = None if until_ps is None else (until_ps - start) / SECOND
            if either := list(filter(None, [*tasks, recall])):
                ended, _ = await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                for task in ended - {recall}:
                    task.result()
            else:
                await asyncio.sleep(timeout or 0)
            if awaited:
                # Communication is exposed only while no stream computes.
                self._waited_ps += max(0, self._clock.now - max(start, self._computing_until_ps))

    async def _wait(
        self, numbers: Collection[int], timeout_ps: int | None, recall: asyncio.Future[Any]
    ) -> None:
        """Waits until the first of these calls has ended."""
        if numbers:
            until_ps = None if timeout_ps is None else self._clock.now + timeout_ps
            await self._pass_time(until_ps, set(numbers), recall)
        if recall.done():
            raise Aborted("another rank has failed")

    async def _end(self, end: Exit, recall: asyncio.Future[Any]) -> None:
        # Others may depend on a call that the script never waited for.
        if not end.kind:
            for number in sorted(self._unawaited):
                if number in self._calls.running:
                    await self._wait([number], timeout_ps=None, recall=recall)
        status = self._process.wait()
        self._fail_if_refused(end.traceback)
        if end.failed_call is not None:
            raise Relayed(Failure.of(self._calls.errors[end.failed_call]), end.traceback)
        if end.kind:
            raise Relayed(Failure(end.kind, end.message), end.traceback)
        errors = [error for number, error in self._calls.errors.items() if number not in self._calls.aborted]
        if errors and not end.has_heard_of_a_failure:
            raise errors[0]
        if status:
            raise ProgramError(f"the process of rank {self._xpu.rank} {how_it_ended(status)}")
