"""Runs a job on a cluster. The job is made and checked here, so its files are read only here."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from fabriclab.api.cluster.connecting import ClusterAccess
from fabriclab.api.cluster.waiting import until_ended
from fabriclab.api.drilling import DrillResult, DrillSource, DrillVerdict, drills_in, read_amendments
from fabriclab.api.inputs import read_out_folder
from fabriclab.api.listener import Listener
from fabriclab.api.render.drill import report_lines
from fabriclab.api.result import CommandResult
from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.model.fidelity import Fidelity
from fabriclab.model.job_options import as_job_options
from fabriclab.nodes.job import JobSet
from fabriclab.nodes.job_kinds.base import Program
from fabriclab.orchestrator.cluster import packing
from fabriclab.orchestrator.cluster.client import Client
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
from fabriclab.orchestrator.experiments.drill.load import Amendments, Drill
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.python_source import helpers_of
from fabriclab.orchestrator.jobs.build import build_job_set
from fabriclab.orchestrator.records.folder import save_run
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.run.progress import ProgressGauge
from fabriclab.orchestrator.topology.loading.layers import Recorded
from fabriclab.orchestrator.topology.loading.load import load_topology


@dataclass(kw_only=True, repr=False)
class DetachedJob(CommandResult):
    job: int


@dataclass
class FinishedJob:
    run: Run
    outcome: Outcome


def submit_job(
    access: ClusterAccess,
    drill: DrillSource | None,
    options: Mapping[str, Any],
    listener: Listener,
    *,
    detach: bool,
) -> DetachedJob | FinishedJob | DrillResult:
    amendments = read_amendments(options, listener, usual_workers=0)
    folder = read_out_folder(options.get("out"), listener)
    with access.open() as client:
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
        if run.fidelity is not Fidelity.FULL:
            raise ConfigError(
                f"fidelity: a cluster runs only {Fidelity.FULL}, and the file asks for {run.fidelity}; "
                "take the key out, or use run or drill"
            )
        for note in run.topology.notes:
            listener.on_warning(note)
        if folder and (detach or run.job_set.is_endless):
            raise ConfigError(
                f"{listener.spell('out')}: needs a job that is waited for and ends by itself; "
                "use export afterwards"
            )
        controller = run.topology.controller
        # The cluster's own controller comes without its text to a key that may not see code.
        is_withheld = controller is not None and not controller.source
        if folder and is_withheld:
            raise ConfigError(
                f"{listener.spell('out')}: a run folder would hold the cluster's controller; "
                "that takes the admin key"
            )
        request = Submit(
            topology=as_json(run.topology.written),
            job_set=run.job_set.with_programs(_with_helpers),
            seed=run.seed,
            time_limit=run.options.time_limit,
            controller=None if is_withheld else controller,
        )
        if planned:
            request.drill = (planned.name, as_json(dict(planned.expect_as_written)))
            request.deaths = list(planned.deaths)
        number = client.ask(request, int)
        if detach:
            return DetachedJob(job=number, _lines=[str(number)].copy)
        view = _await(client, number, run.job_set, listener)
    if view.outcome is None or view.ran is None:
        reason = f": {view.error}" if view.error else ""
        raise FabricError(f"job {number} ({view.state}) has no result{reason}")
    outcome = packing.unpack(view.outcome)
    as_it_ran = Recorded(Document.of(view.ran.topology, "the cluster"), view.ran.controller)
    run.topology = load_topology(as_it_ran, name=fabric.name)
    for _, _, event, fields in outcome.logs:
        if event == "printed":
            listener.on_printed(fields["text"], fields["stream"])
    if folder:
        save_run(folder, run, outcome)
    if not (planned and view.without_faults):
        return FinishedJob(run, outcome)
    report = DrillReport(planned, outcome, packing.unpack(view.without_faults))
    return DrillResult(ok=report.ok, drills=[DrillVerdict.of(report)], _lines=partial(report_lines, report))


def _one_drill(source: DrillSource, amendments: Amendments) -> Drill:
    drills = drills_in(source, amendments)
    if len(drills) > 1:
        raise ConfigError(f"{source}: has {len(drills)} drills; submit one at a time")
    return drills[0]


def _plain_run(amendments: Amendments) -> Run:
    assert amendments.topology
    topology = load_topology(amendments.topology, amendments.changes, amendments.faults)
    job_set = build_job_set(as_job_options(amendments.job), topology, amendments.spell, may_be_endless=True)
    return Run(topology, job_set, amendments.options, amendments.spell)


def _with_helpers(program: Program) -> Program:
    """The cluster's workers cannot see the files beside the user's, so those that it imports go with it."""
    file = program.source_file
    if file is None:
        return program
    return program.with_source_file(msgspec.structs.replace(file, helpers=helpers_of(file)))


def _await(client: Client, number: int, job_set: JobSet, listener: Listener) -> JobView:
    """Ctrl-C cancels the job, as it would end a `run`."""
    gauge = ProgressGauge(job_set)
    try:
        with listener.watching(job_set) as observe:
            until_ended(
                client,
                number,
                lambda view: observe(view.time, gauge.read(view.time, view.steps * job_set.ranks)),
            )
    except KeyboardInterrupt:
        with contextlib.suppress(FabricError), contextlib.closing(client.another()) as fresh:
            fresh.ask(Cancel(number), int)
        raise
    return client.ask(GetJob(number, whole=True), JobView)
