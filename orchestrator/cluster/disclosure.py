"""What a role that may not submit code is shown of a job that has some.

Code and its parameters show through in more than the job itself: a traceback quotes the code, and what a
program prints, raises or returns can quote a parameter. Lesser roles get the fabric's side of such a job:
its times, counters and faults, and the types of its errors.
"""

from __future__ import annotations

from msgspec.structs import replace

from fabriclab.core.errors import ProgramError
from fabriclab.numerics import values
from fabriclab.orchestrator.cluster.messages import EventLine, JobView, LogEntry, Observed

WITHHELD = "(only the admin key is shown this, since it comes from a user's code)"


def may_see_code(role: str) -> bool:
    return role == "admin"


def is_private(view: JobView) -> bool:
    """A built-in job's errors are ours, unless the cluster's own controller has raised them."""
    return view.runs_user_code or ProgramError.__name__ in {view.raised, *view.failure_kinds}


def error_for(role: str, view: JobView) -> str | None:
    if view.error and is_private(view) and not may_see_code(role):
        return WITHHELD
    return view.error


def entry_for(role: str, line: EventLine) -> LogEntry:
    if may_see_code(role) or line.public is None:
        return line.entry
    return replace(line.entry, what=line.public)


def job_for(role: str, view: JobView) -> JobView:
    if may_see_code(role):
        return view
    if is_private(view):
        error = error_for(role, view)
        return replace(view, error=error, ran=None, outcome=None, without_faults=None, is_withheld=True)
    if view.ran is None or view.ran.controller is None:
        return view
    return replace(view, ran=replace(view.ran, controller=None), is_withheld=True)


def observed_for(role: str, seen: Observed) -> Observed:
    if may_see_code(role) or not seen.is_private or seen.result is None:
        return seen
    result = values.unpack(seen.result)
    result["warnings"] = []
    for rank in result["ranks"]:
        rank["result"] = None
        if rank["error"]:
            rank["error"] = {"type": rank["error"]["type"], "message": WITHHELD}
    return replace(seen, result=values.pack(result))
