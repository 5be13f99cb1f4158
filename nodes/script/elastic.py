"""A rank's `main`: runs the script, and runs it again with all the others when any of them has failed."""

from __future__ import annotations

import asyncio
import sys
from typing import Any

from fabriclab.core.errors import Aborted, FabricError
from fabriclab.core.failure import Failure
from fabriclab.model.job import ScriptProgram
from fabriclab.nodes.program.group import key_after
from fabriclab.nodes.program.xpu import Xpu
from fabriclab.nodes.script.attempt import Attempt


async def main(program: ScriptProgram, xpu: Xpu) -> dict[str, Any] | None:
    services = xpu._services
    regrouping = xpu._services.regrouping
    while (number := regrouping.count(xpu._lineage)) < program.max_restarts:
        account = None
        trouble = ""
        try:
            account = await Attempt(program, xpu, number).run(regrouping.recall)
        except Aborted:
            pass
        except FabricError as error:
            failure = Failure.of(error)
            trouble = f"{failure.kind} on rank {xpu.rank}"
            # The result will not have it, if the next attempt succeeds.
            sys.stderr.write(f"rank {xpu.rank}: {failure.kind}: {failure.message}\n")
        if account is None:
            _cancel_calls()
        answer = await regrouping.shrink(xpu._lineage, xpu._members, True, services.steps.count, trouble)
        if not answer.restarts:
            return account
        _cancel_calls()
        xpu._become(key_after(answer), answer.members)
    return await Attempt(program, xpu, number).run(services.waits.new_future())


def _cancel_calls() -> None:
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
