"""The life of one rank's program: start, steps, and the report of how it ended."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from fabriclab.core.errors import PeerUnreachable, TimeLimit
from fabriclab.core.failure import Failure, is_user_code
from fabriclab.core.units import US
from fabriclab.model.management import RankEnded, RankState, Regrouped
from fabriclab.nodes.job import Job
from fabriclab.nodes.program.loop import VirtualLoop
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.program.unawaited import Unawaited
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.races import hooks
from fabriclab.nodes.races.rewriting import CheckedCode
from fabriclab.nodes.services.services import Services
from fabriclab.numerics import values
from fabriclab.numerics.miscomputing import faulty_adder

# A program that polls with `sleep(0)` never lets the clock move, so only its own loop can catch it.
_ROUNDS_PER_MICROSECOND = 100_000
_CALLBACKS_PER_MICROSECOND = 2_000_000
# A rank that is stopped gets this many rounds for its `finally` blocks.
_ROUNDS_TO_UNWIND = 100
_SOUND_ADDER = contextlib.nullcontext()


def _is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and not error.code


class Rank:
    def __init__(self, services: Services, loop: VirtualLoop, job: Job) -> None:
        self._services = services
        self._context = services.context
        self._number = services.waits.rank_of(services.context.address)
        self._loop = loop
        self._job = job
        # Only then does the rank need its own modules, and a watch for forgotten awaits. A script has a
        # process of its own, and a built-in job can be trusted.
        self._has_user_code_here = job.program.runs_user_code and not job.runs_script
        self._modules = Modules(job.program.source_file if self._has_user_code_here else None)
        self._races = services.races
        if self._races:
            self._modules.checked = CheckedCode(self._races)
        self._unawaited = Unawaited(loop)
        self._coroutine: Any = None
        # What `main` returned, packed.
        self._value: bytes | None = None
        self.error: BaseException | None = None
        # The virtual microsecond that it is in, and how much its loop has run in that.
        self._microsecond = 0
        self._rounds = 0
        self._callbacks = 0

    def start(self, joining: Regrouped | None) -> None:
        self._context.debug("rank started", rank=self._number)
        self._loop.create_task(self._run(joining))
        self.step()

    async def _run(self, joining: Regrouped | None) -> None:
        try:
            job = self._job
            main = job.program.load_main(self._modules)
            xpu = Xpu(
                self._services,
                self._modules,
                job_name=job.name,
                members=job.members,
                params=job.params,
                joining=joining,
            )
            self._coroutine = main(xpu)
            value = await self._coroutine
            hooks.result_taken(value)
            self._value = values.pack(value)
            if self._has_user_code_here:
                self._unawaited.look_for_unstarted_tasks()
                self._unawaited.look_for_kept_calls(main, self._modules.own())
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            self.error = error

    def step(self) -> None:
        """Runs the program until it waits for something that takes time."""
        if self._loop.is_closed() or not self._can_run():
            return
        runtime = self._context.runtime
        self._services.activity.wakeups += 1
        runtime.activity.all_wakeups += 1
        runtime.running(self._number)
        processor = self._services.processor
        with self._turn(), faulty_adder(processor.gets_it_wrong) if processor.armed else _SOUND_ADDER:
            self._run_round()
            while not self._has_ended() and self._can_run():
                self._run_round()
        if self._has_ended():
            self._report_end()
            self.stop()
        runtime.running(None)

    def _turn(self) -> contextlib.AbstractContextManager[None]:
        return self._guarded_turn() if self._has_user_code_here else self._loop.as_running_loop()

    @contextlib.contextmanager
    def _guarded_turn(self) -> Iterator[None]:
        with self._modules.in_place(), self._unawaited.watching(), self._loop.as_running_loop():
            if self._races is None or self._races.local.is_over:
                yield
                return
            with hooks.watching(self._races.local):
                yield

    def _can_run(self) -> bool:
        self._services.memory.check_watches()
        return self._loop.has_ready()

    def _has_ended(self) -> bool:
        return self._value is not None or self.error is not None

    def _run_round(self) -> None:
        microsecond = self._context.queue.now // US
        if microsecond != self._microsecond:
            self._microsecond = microsecond
            self._rounds = 0
            self._callbacks = 0
        self._rounds += 1
        try:
            self._callbacks += self._loop.run_round()
        except SystemExit as error:
            self.error = error
        if self._unawaited.error and (self.error is None or _is_clean_exit(self.error)):
            self.error = self._unawaited.error
        elif self._loop.callback_error is not None:
            self.error = self._loop.callback_error
        elif self._rounds > _ROUNDS_PER_MICROSECOND or self._callbacks > _CALLBACKS_PER_MICROSECOND:
            self.error = TimeLimit(
                f"rank {self._number} polls without letting virtual time pass{self._where()}; "
                "wait with wait_until or recv, or sleep for longer than 0"
            )

    def _report_end(self) -> None:
        if self.error is None or _is_clean_exit(self.error):
            failure = self._unnoticed()
        else:
            failure = Failure.of(self.error)
        self._context.info("rank ended", rank=self._number, error=failure and failure.kind)
        self._services.activity.news += 1
        value = self._value if self._value and not failure else values.pack(None)
        self._context.runtime.report(
            RankEnded(self._context.queue.now, self._context.address, value, failure)
        )

    def _unnoticed(self) -> Failure | None:
        """The error of a task that failed and was never awaited."""
        # One lost peer fails many tasks at once; a program that handles it once has noticed.
        errors = [error for error in self._loop.unnoticed_errors() if not isinstance(error, PeerUnreachable)]
        return Failure.of(errors[0]) if errors else None

    def state(self) -> RankState:
        waits = self._services.waits
        return RankState(
            address=self._context.address,
            waits=waits.states(),
            blames=tuple(sorted(waits.blames)),
            new_calls=waits.take_new_calls(),
            where=self._where(),
            unnoticed=self._unnoticed(),
            wakes_at=self._loop.wakes_at,
            times_out_at=self._services.host.first_wanted_timeout,
        )

    def _where(self) -> str:
        """The innermost line of the user's at which `main` waits, as in " at job.py:4"."""
        where = ""
        coroutine = self._coroutine
        while frame := getattr(coroutine, "cr_frame", None):
            if is_user_code(frame.f_code.co_filename):
                where = f" at {frame.f_code.co_filename}:{frame.f_lineno}"
            coroutine = coroutine.cr_await
        return where

    def stop(self) -> None:
        """Cancels what still runs, as `asyncio.run` does, but gives it no more virtual time."""
        loop = self._loop
        if loop.is_closed():
            return
        self._context.runtime.running(self._number)
        loop.was_interrupted = True
        if self._races:
            self._races.end()
        with self._turn():
            loop.cancel_tasks()
            self._unwind()
            loop.close_generators()
            self._unwind()
            for task in list(loop.tasks):
                with contextlib.suppress(Exception):
                    task.get_coro().close()
        loop.close()
        self._modules.forget()
        self._context.runtime.running(None)

    def kill(self) -> None:
        """As with SIGKILL, no `finally` of the user's runs."""
        if self._races:
            self._races.end(has_died=True)
        if self._services.before_death and not self._loop.is_closed():
            self._services.before_death()
        if self._services.before_death or not self._job.program.runs_user_code:
            self.stop()
            return
        # Python would run those blocks on freeing a coroutine, so each is given a reference that never goes.
        for task in self._loop.tasks:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(task.get_coro()))
        self._loop.close()
        self._modules.forget()

    def _unwind(self) -> None:
        for _ in range(_ROUNDS_TO_UNWIND):
            with contextlib.suppress(SystemExit):
                if not self._loop.run_round():
                    return
