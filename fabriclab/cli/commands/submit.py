"""`fabriclab submit` and `cancel`. The job is made and checked here, so its files are read only here."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

import click
import msgspec

from fabriclab.cli.commands.drill import amendments_from, report_document, report_lines
from fabriclab.cli.commands.run import show_outcome
from fabriclab.cli.render.progress import progress_line
from fabriclab.cli.render.streams import printable
from fabriclab.cli.shared.connecting import connect
from fabriclab.cli.shared.flags import spell_flag
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.model.job_options import as_job_options
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.base import Program
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.client import Client
from fabriclab.orchestrator.cluster.jobs import QUEUED, RUNNING
from fabriclab.orchestrator.cluster.messages import (
    Cancel,
    ClusterTopology,
    GetJob,
    GetStatus,
    GetTopology,
    JobView,
    Submit,
)
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.experiments.drill.load import Amendments, Drill, read_drills
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.python_source import helpers_of
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.folder import save_run, unused_folder
from fabriclab.orchestrator.results.result import as_json as plain
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import load_topology

_LONGEST_NAP = 0.2


def submit_job(
    drill: str | None,
    out: str | None,
    detach: bool,
    as_json: bool,
    cluster: str | None,
    key: str | None,
    address: str | None,
    **flags: Any,
) -> bool:
    amendments = amendments_from(**flags, workers=0, stall_limit=None, verbosity=0)
    folder = unused_folder(out, spell_flag)
    with connect(cluster, key, address) as client:
        fabric = client.ask(GetTopology(), ClusterTopology)
        amendments.topology = Recorded(
            document=Document.of(fabric.written, "the cluster"),
            controller=fabric.controller,
            above_profile=Document.of(fabric.above_profile, "the cluster"),
        )
        # Whoever does not wait for a drill may mean to inject its faults while it runs.
        amendments.has_live_faults = detach or bool(drill and client.ask(GetStatus(), dict)["faults"])
        planned = _one_drill(drill, amendments) if drill else None
        run = planned.run if planned else _plain_run(amendments)
        for note in run.topology.notes:
            click.echo(printable(f"warning: {note}"), err=True)
        if folder and (detach or run.job_set.is_endless):
            raise ConfigError(
                "--out: needs a job that is waited for and ends by itself; use export afterwards"
            )
        controller = run.topology.controller
        # The cluster's own controller comes without its text to a key that may not see code.
        is_withheld = controller is not None and not controller.source
        if folder and is_withheld:
            raise ConfigError(
                "--out: a run folder would hold the cluster's controller; that takes the admin key"
            )
        request = Submit(
            topology=plain(run.topology.written),
            job_set=run.job_set.with_programs(_with_helpers),
            seed=run.seed,
            time_limit=run.options.time_limit,
            controller=None if is_withheld else controller,
        )
        if planned:
            request.drill = (planned.name, plain(dict(planned.expect_as_written)))
            request.deaths = list(planned.deaths)
        number = client.ask(request, int)
        if detach:
            click.echo(json.dumps({"version": 1, "job": number}) if as_json else number)
            return True
        view = _await(client, number, run.job_set)
    if view.outcome is None or view.ran is None:
        raise FabricError(f"job {number} ({view.state}) has no result" + f": {view.error}" * bool(view.error))
    outcome = packing.unpack(view.outcome)
    as_it_ran = Recorded(Document.of(view.ran.topology, "the cluster"), view.ran.controller)
    run.topology = load_topology(as_it_ran, name=fabric.name)
    for _, _, event, fields in outcome.logs:
        if event == "printed":
            click.echo(printable(fields["text"]), err=as_json or fields["stream"] == "stderr")
    if folder:
        save_run(folder, run, outcome)
    if not (planned and view.without_faults):
        return show_outcome(outcome, run, as_json)
    report = DrillReport(planned, outcome, packing.unpack(view.without_faults))
    document = {"version": 1, "ok": report.ok, "drills": [report_document(report)]}
    click.echo(
        json.dumps(document, allow_nan=False) if as_json else printable("\n".join(report_lines(report)))
    )
    return report.ok


def _one_drill(name: str, amendments: Amendments) -> Drill:
    drills = read_drills(name, amendments)
    if len(drills) > 1:
        raise ConfigError(f"{name}: has {len(drills)} drills; submit one at a time")
    return drills[0]


def _plain_run(amendments: Amendments) -> Run:
    assert amendments.topology
    topology = load_topology(amendments.topology, amendments.changes, amendments.faults)
    job_set = build_job_set(as_job_options(amendments.job), topology, spell_flag, may_be_endless=True)
    return Run(topology, job_set, amendments.options, spell_flag)


def _with_helpers(program: Program) -> Program:
    """The cluster's workers cannot see the files beside the user's, so those that it imports go with it."""
    file = program.source_file
    if file is None:
        return program
    return program.with_source_file(msgspec.structs.replace(file, helpers=helpers_of(file)))


def _await(client: Client, number: int, job_set: JobSet) -> JobView:
    """Ctrl-C cancels the job, as it would end a `run`."""
    try:
        with progress_line(job_set) as observe:
            _until_ended(client, number, lambda view: observe(view.time, view.steps * job_set.ranks))
    except KeyboardInterrupt:
        with contextlib.suppress(FabricError), contextlib.closing(client.another()) as fresh:
            fresh.ask(Cancel(number), int)
        raise
    return client.ask(GetJob(number, whole=True), JobView)


def _until_ended(client: Client, number: int, observe: Callable[[JobView], None]) -> JobView:
    nap = 0.002
    while (view := client.ask(GetJob(number, whole=False), JobView)).state in (QUEUED, RUNNING):
        observe(view)
        time.sleep(nap := min(1.5 * nap, _LONGEST_NAP))
    return view


def cancel_job(job: int | None, **where: Any) -> None:
    with connect(**where) as client:
        view = _until_ended(client, client.ask(Cancel(job), int), lambda _: None)
    click.echo(f"job {view.number} {view.state}, after {view.steps:,} steps")
