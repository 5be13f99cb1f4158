"""The job that is a PyTorch script: its options, and the restarts that torchrun would make."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import sys
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from fabriclab.core.errors import Aborted, ConfigError, FabricError
from fabriclab.core.failure import Failure
from fabriclab.core.parsing import whole_number
from fabriclab.core.units import HOUR, exact_time, parse_operation_rate, parse_time
from fabriclab.model.job import SourceFile
from fabriclab.model.management import Elasticity
from fabriclab.nodes.job_kinds.base import Main
from fabriclab.nodes.job_kinds.memory import MemoryNeeds
from fabriclab.nodes.job_kinds.reader import AlgorithmFinder, OptionReader
from fabriclab.nodes.job_kinds.user_code import UserProgram
from fabriclab.nodes.program.group import key_after
from fabriclab.nodes.program.sources import Modules
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script.attempt import Attempt
from fabriclab.nodes.script.launcher import Launcher, Nodes, parse_switch
from fabriclab.nodes.services.base.waits import pass_time

_MAX_RESTARTS = 1000
_FREE = "free"
# As many as are allowed, of this length, stay within the time limit that a script has by default.
_LONGEST_RESTART = HOUR
# Later, a float of seconds could no longer tell microseconds apart.
_YEARS = range(1971, 2200)
# A Python process that has imported PyTorch takes about this much.
_BYTES_PER_PROCESS = 200 * 2**20


class ScriptProgram(UserProgram, frozen=True, kw_only=True):
    """The script is `file`, or else `module`."""

    file: SourceFile | None
    module: str = ""
    # The script's path as the user wrote it, which is its `sys.argv[0]`.
    typed_path: str = ""
    args: list[str] = []  # noqa: RUF012
    nodes: Nodes = Nodes()
    launcher: Launcher = Launcher()
    max_restarts: int = 0
    restart_time: int = 0
    # Floating-point operations a second, or 0 if they take no time.
    compute_rate: int = 0
    algo: str | None = None
    as_gpu: bool = False
    host_clock: bool = False
    # The date at which the script's calendar starts, in whole seconds since 1970.
    epoch: int = 0
    # The topology's `xpu.memory`, or 0.
    xpu_memory: int = 0
    # The rest belong to the machine that it runs on, and are filled in as the run starts.
    folder: str = ""
    environment: dict[str, str] = {}  # noqa: RUF012
    # A path in the run's own folder. The ranks' files have names that start with it.
    store: str = ""
    # The folder of this run's logs.
    logs: str = ""
    stall_seconds: float = 0

    @classmethod
    def from_options(
        cls, given: OptionReader, *, file: SourceFile | None, algo: str | None, nodes: Nodes
    ) -> Self:
        """The orchestrator has found the script, and checked the algorithm."""
        args = given.option("args", _parse_arguments, [])
        max_restarts = given.option(
            "max_restarts", lambda value: whole_number(value or 0, 0, _MAX_RESTARTS), 0
        )
        restart_time = given.option("restart_time", parse_time, 0)
        if restart_time > _LONGEST_RESTART:
            raise given.error("restart_time", "the limit is an hour; write a time such as 30s")
        if restart_time and not max_restarts:
            raise given.error(
                "restart_time", f"nothing restarts without {given.spell('max_restarts')}; add it"
            )
        compute_rate = round((given.xpu.tflops or 0) * 10**12)
        if given.has_option("compute_rate"):
            compute_rate = given.option("compute_rate", _parse_compute_rate, None)
        host_clock = given.option("host_clock", parse_switch, False)
        # With a fixed default, a run would overwrite the folder that an earlier one has named by the date.
        epoch = int(time.time())
        if given.has_option("start_date"):
            if host_clock:
                raise given.error("start_date", f"{given.spell('host_clock')} has its own; give only one")
            epoch = given.option("start_date", _parse_date, None)
        return cls(
            file=file,
            module=given.option("module", str, ""),
            typed_path=given.option("script", str, ""),
            args=args,
            nodes=nodes,
            launcher=Launcher.from_options(given),
            max_restarts=max_restarts,
            restart_time=restart_time,
            compute_rate=compute_rate,
            host_clock=host_clock,
            epoch=epoch,
            algo=algo,
            as_gpu=given.option("as_gpu", parse_switch, False),
            xpu_memory=given.xpu.memory or 0,
        )

    @property
    def target(self) -> str:
        """The script's path, or the module's name."""
        return self.file.path if self.file else self.module

    @property
    def source_file(self) -> SourceFile | None:
        return self.file

    @property
    def has_free_computing(self) -> bool:
        return not self.compute_rate

    def options(self) -> dict[str, Any]:
        options = {name: value for name, value in self._fields_as_options().items() if value}
        options["compute_rate"] = f"{self.compute_rate}FLOPS" if self.compute_rate else _FREE
        if self.restart_time:
            options["restart_time"] = exact_time(self.restart_time)
        if not self.host_clock:
            options["start_date"] = datetime.fromtimestamp(self.epoch, UTC).isoformat()
        if self.file:
            options["script"] = self.file
        return options | self.nodes.options() | self.launcher.options()

    def describe(self) -> str:
        return Path(self.target).name

    def proof(self) -> str:
        return "every rank exited with 0"

    def memory(self, ranks: int, algorithms: AlgorithmFinder) -> MemoryNeeds:
        return MemoryNeeds(processes=ranks * _BYTES_PER_PROCESS)

    def load_main(self, modules: Modules) -> Main:
        return self.main

    async def main(self, xpu: Xpu) -> dict[str, Any] | None:
        """Runs the script, and runs it again with all the other ranks whenever any of them has failed."""
        services = xpu._services
        shrinks = services.shrinks
        nodes = self.nodes
        elasticity = Elasticity(nodes.ranks_each, nodes.least) if nodes.is_elastic else None
        # A spare joins in a restart, and is launched with the others.
        if xpu.joined:
            await pass_time(self.restart_time)
        # The count is the group's, so a spare that joins late knows which attempt this is.
        while (restarts := shrinks.count(xpu._lineage)) < self.max_restarts:
            account, trouble = await self._run_attempt(xpu, restarts)
            if account is None:
                _cancel_calls()
            # Even a rank that has succeeded waits to hear whether all have.
            answer = await shrinks.shrink(
                xpu._lineage,
                xpu._members,
                replace=True,
                steps=services.steps.count,
                trouble=trouble,
                elasticity=elasticity,
            )
            if not answer.restarts:
                return account
            _cancel_calls()
            if services.context.address not in answer.members:
                # Its node has lost a rank, and the job goes on without that node.
                return None
            xpu._become(key_after(answer), answer.members)
            await pass_time(self.restart_time)
        # No restart is left, so nothing recalls the last attempt, and its error is the rank's.
        return await Attempt(self, xpu, restarts).run(services.waits.new_future())

    async def _run_attempt(self, xpu: Xpu, restarts: int) -> tuple[dict[str, Any] | None, str]:
        """The attempt's account, or None if it did not finish; and its own failure, if it had one."""
        try:
            return await Attempt(self, xpu, restarts).run(xpu._services.shrinks.recall), ""
        except Aborted:
            return None, ""
        except FabricError as error:
            failure = Failure.of(error)
            # The result will not show this error if the next attempt succeeds.
            sys.stderr.write(f"rank {xpu.rank}: {failure.kind}: {failure.message}\n")
            return None, f"{failure.kind} on rank {xpu.rank}"


def _cancel_calls() -> None:
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


def _parse_date(value: object) -> int:
    try:
        date = datetime.fromisoformat(str(value))
    except ValueError:
        date = None
    if date is None or date.year not in _YEARS:
        raise ConfigError(
            f"'{value}' is not a date from {_YEARS[0]} to {_YEARS[-1]}; "
            "write it like 2025-01-01 or 2025-01-01T09:30"
        )
    return int(date.replace(tzinfo=date.tzinfo or UTC).timestamp())


def _parse_compute_rate(given: object) -> int:
    if str(given).strip().lower() == _FREE:
        return 0
    try:
        return parse_operation_rate(given)
    except ConfigError as error:
        raise ConfigError(f"{error}; or write {_FREE}") from None


def _parse_arguments(given: object) -> list[str]:
    try:
        words = shlex.split(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ConfigError(f"{error}; quote them as a shell would, or give a list") from None
    if not isinstance(words, list | tuple) or not all(
        isinstance(each, str | int | float | os.PathLike) for each in words
    ):
        raise ConfigError("expected a list of words, such as [--steps, 20]")
    if not all(re.fullmatch(r"[^\0\ud800-\udfff]*", str(each)) for each in words):
        raise ConfigError("an argument is not text in UTF-8; pass it in a file")
    return list(map(str, words))
