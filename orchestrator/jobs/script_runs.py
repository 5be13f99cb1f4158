"""What PyTorch scripts need for one run on this machine, and what their ranks' accounts show afterwards."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fabriclab.model.management import RankEnded
from fabriclab.nodes.job import Job, JobSet
from fabriclab.nodes.script.checksums import CHECKSUMS, CallChecksums
from fabriclab.nodes.script.messages import CHECKPOINTS, REPEAT, Repeat
from fabriclab.nodes.script.program import ScriptProgram
from fabriclab.numerics import values
from fabriclab.orchestrator.jobs.script_logs import make_log_folder

# The kind of failure that `as_second_run` brings about.
STALE_CHECKPOINT = "StaleCheckpoint"
# Python decodes bytes that are not UTF-8 to these, which no message can carry.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def as_replay(job_set: JobSet) -> JobSet:
    """The same jobs, whose scripts leave the user's files as they are."""
    return _as_repeat(job_set, Repeat(first_run_started=None))


def as_second_run(job_set: JobSet, first_run_started: int) -> JobSet:
    """The same jobs, whose scripts fail with `STALE_CHECKPOINT` if they read what the first run wrote.

    `first_run_started` is from `time.time_ns`.
    """
    return _as_repeat(job_set, Repeat(first_run_started))


def _as_repeat(job_set: JobSet, repeat: Repeat) -> JobSet:
    environment = {REPEAT: msgspec.json.encode(repeat).decode()}
    return _with_scripts(job_set, lambda script: replace(script, environment=environment))


@contextlib.contextmanager
def on_this_machine(job_set: JobSet, stall_seconds: float) -> Iterator[JobSet]:
    """The same jobs, whose scripts have our folder and environment, and files that last for this run."""
    if not job_set.runs_scripts:
        yield job_set
        return
    with _folder_for_one_run() as scratch:
        yield _with_scripts(job_set, lambda script: _ready_to_launch(script, scratch, stall_seconds))


def _ready_to_launch(script: ScriptProgram, scratch: Path, stall_seconds: float) -> ScriptProgram:
    own_folder = Path(tempfile.mkdtemp(dir=scratch))
    checkpoints = own_folder / "checkpoints"
    checkpoints.mkdir()
    environment = {key: value for key, value in os.environ.items() if not _SURROGATE.search(key + value)}
    environment[CHECKPOINTS] = str(checkpoints)
    if REPEAT in script.environment:
        repeat = msgspec.json.decode(script.environment[REPEAT], type=Repeat)
        repeat = replace(repeat, started=time.time_ns(), copies=str(scratch))
        environment[REPEAT] = msgspec.json.encode(repeat).decode()
    return replace(
        script,
        args=[word.replace("{checkpoints}", str(checkpoints)) for word in script.args],
        folder=str(Path.cwd()),
        environment=environment,
        store=str(own_folder / "store"),
        logs=str(make_log_folder(script.launcher, own_folder)),
        stall_seconds=stall_seconds,
    )


@contextlib.contextmanager
def _folder_for_one_run() -> Iterator[Path]:
    """A shell removes it when its stdin closes, so not even SIGKILL leaves checkpoints behind."""
    folder = tempfile.mkdtemp(prefix="fabriclab-")
    # After a kill, a rank may still be writing during the first try.
    remove = 'read _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }'
    with subprocess.Popen(
        ["/bin/sh", "-c", remove, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as remover:
        try:
            yield Path(folder)
        finally:
            # Closing the pipe would not do, since a fork of this process may hold it open.
            remover.communicate(b"\n")


def _with_scripts(job_set: JobSet, change: Callable[[ScriptProgram], ScriptProgram]) -> JobSet:
    return job_set.with_programs(lambda each: change(each) if isinstance(each, ScriptProgram) else each)


def crossed_nothing(job: Job, ends: Sequence[RankEnded]) -> bool:
    """Whether the job is a script of several ranks that all succeeded without calling each other."""
    if not job.runs_script or len(ends) < 2:
        return False
    return all(not end.failure and _account_says("alone", end) for end in ends)


def trained_nothing(job: Job, ends: Sequence[RankEnded]) -> bool:
    """Whether the job is a script whose ranks all made an optimiser and never stepped it."""
    return job.runs_script and all(_account_says("untrained", end) for end in ends)


def split_off_checksums(ends: Sequence[RankEnded]) -> tuple[list[RankEnded], list[list[CallChecksums]]]:
    """The ends of a script's ranks without their calls' checksums; and those, if every rank has them.

    They must stay out of the digest, since they cover bytes that a script may never have written.
    """
    rest = []
    calls = []
    for end in ends:
        account = values.unpack(end.value)
        if account and CHECKSUMS in account:
            calls.append([CallChecksums(*each) for each in account.pop(CHECKSUMS)])
            end = replace(end, value=values.pack(account))
        rest.append(end)
    return rest, calls if len(calls) == len(ends) else []


def _account_says(key: str, end: RankEnded) -> bool:
    return key in (values.unpack(end.value) or ())
