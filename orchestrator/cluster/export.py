"""A job that ran on a cluster, with everything that befell it, as a drill."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from fabriclab.core import values
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.jobs import DONE, FAILED
from fabriclab.orchestrator.cluster.messages import JobView
from fabriclab.orchestrator.drill.schema import VERSION
from fabriclab.orchestrator.files.writing import as_yaml
from fabriclab.orchestrator.records.jobs import save_job
from fabriclab.orchestrator.run.result import as_json

# An endless job is given this many more steps than it had done, so that its last fault still fires.
_EXTRA_STEPS = 2


def as_drill(view: JobView, files: Path, shown_as: str) -> str:
    """The job's own files go into the folder `files`, which the drill calls `shown_as`."""
    if view.ran is None:
        raise ConfigError(f"job {view.number} has not run; name one that has")
    ran, topology = view.ran, dict(view.ran.topology)
    faults = topology.pop("faults", None) or []
    job: dict[str, Any] = {
        key: f"{shown_as}/{value}" if key in ("program", "flows", "algo") and "." in value else value
        for key, value in save_job(ran.job, files).items()
    }
    job |= {"params": params} if (params := values.unpack(ran.job.params)) else {}
    job |= {"iters": view.steps + _EXTRA_STEPS} if ran.job.is_endless else {}
    has_ended = view.state in (DONE, FAILED)
    drill = {
        "version": VERSION,
        "topology": topology,
        "seed": ran.seed,
        **({"time_limit": ran.time_limit} if ran.time_limit else {}),
        "job": job,
        "faults": [faults[number] for number in view.fired],
        **({"deaths": msgspec.to_builtins(ran.deaths, str_keys=True)} if ran.deaths else {}),
        "expect": {"error": view.error_type} if view.error_type and has_ended else {"ok": True},
    }
    ending = (
        f"Its digest was {view.digest}."
        if has_ended
        else "It had not ended by itself, so this run goes further."
    )
    return f"# Job {view.number} of a standing cluster. {ending}\n" + as_yaml(as_json(drill))
