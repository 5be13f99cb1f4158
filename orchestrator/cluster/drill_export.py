"""A job that ran on a cluster, with every fault and crash that it met, as a drill."""

from __future__ import annotations

from pathlib import Path

import msgspec

from fabriclab.core.errors import Aborted, ConfigError, TimeLimit
from fabriclab.model.schedule import Schedule
from fabriclab.orchestrator.cluster.jobs import CANCELLED
from fabriclab.orchestrator.cluster.messages import JobView
from fabriclab.orchestrator.experiments.drill.schema import VERSION
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.writing import as_yaml
from fabriclab.orchestrator.records.jobs import lone_params, save_jobs, save_topology, within
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.topology.loading.layers import Recorded

# An endless job is given this many more steps than it had done, so that it lasts until its time limit.
_EXTRA_STEPS = 2


def as_drill(view: JobView, files: Path, shown_as: str) -> str:
    """The job's own files go into the folder `files`, which the drill calls `shown_as`."""
    if view.is_withheld:
        raise ConfigError(f"job {view.number} has a user's code, so exporting it takes the admin key")
    if view.ran is None:
        raise ConfigError(f"job {view.number} has not run; name one that has")
    ran = view.ran
    if ran.job_set.schedule is Schedule.HOSTILE and not view.ran_to_its_end:
        raise ConfigError(
            f"job {view.number} was cut short, and a time limit cannot repeat that under the hostile "
            "schedule; export one that ran to its end"
        )
    job = within(shown_as, save_jobs(ran.job_set, files))
    topology = save_topology(Recorded(Document.of(ran.topology, "topology"), ran.controller), files, shown_as)
    faults = topology.pop("faults", None) or []
    if params := lone_params(ran.job_set):
        job["params"] = params
    if ran.job_set.is_endless:
        job["iters"] = view.steps + _EXTRA_STEPS
    time_limit = ran.time_limit if view.ran_to_its_end else f"{max(view.time, 1)}ps"
    expect = _verdict(view)
    if faults and not view.all_faults_fired:
        expect["all_faults_fire"] = False
    # The drill only repeats the job, whose failure may be its own.
    if (faults or ran.deaths) and not expect.get("ok"):
        expect["succeeds_without_faults"] = False
    drill: dict[str, object] = {"version": VERSION, "topology": topology, "seed": ran.seed}
    if time_limit:
        drill["time_limit"] = time_limit
    drill["job"] = job
    # Even a fault that never fired is listed, since rates and timeouts are derived from all of them.
    drill["faults"] = faults
    if ran.deaths:
        drill["deaths"] = msgspec.to_builtins(ran.deaths, str_keys=True)
    drill["expect"] = expect
    ending = f" Its digest was {view.digest}." if view.digest and view.state != CANCELLED else ""
    if not view.ran_to_its_end:
        ending = " It had not ended by itself, so time_limit stops this run where that one stood."
    heading = f"# Job {view.number} of a standing cluster, by fabriclab {view.made_by}.{ending}\n"
    return heading + as_yaml(as_json(drill))


def _verdict(view: JobView) -> dict[str, object]:
    if view.ran_to_its_end:
        return {"error": view.raised} if view.raised else {"ok": True}
    # Where a rank had failed already, either its error or the time limit may be the one that is named.
    return {"error": TimeLimit.__name__} if view.raised in (None, Aborted.__name__) else {"ok": False}
