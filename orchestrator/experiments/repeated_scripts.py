"""What `races`, `chaos` and `compare` must mind, since they run one script many times."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fabriclab.orchestrator.jobs.memory import demand_of
from fabriclab.orchestrator.run.launch import Run
from fabriclab.orchestrator.run.outcome import Outcome
from fabriclab.orchestrator.workers.limits import available_memory

NOTHING_CHECKED = "NothingChecked"
# The estimate for a rank is that of PyTorch alone, and a script's model and data come on top.
_ROOM_FOR_DATA = 1.5


def names_a_script(options: Mapping[str, object]) -> bool:
    return any(options.get(key) is not None for key in ("script", "module"))


def runs_at_once(runs: Iterable[Run], cores: int) -> int:
    """As many of the largest of these runs as there are cores and memory for."""
    scripts = [run for run in runs if run.job_set.runs_scripts]
    need = max((demand_of(run.job_set, run.topology, run.fidelity).scripts for run in scripts), default=0)
    if not need:
        return cores
    return max(1, min(cores, int(available_memory() / (need * _ROOM_FOR_DATA))))


def why_nothing_was_checked(run: Run, outcome: Outcome) -> str | None:
    """Why a run of a script that succeeded shows nothing."""
    if not (run.job_set.runs_scripts and outcome.result.ok):
        return None
    if not outcome.result.counters.frame_hops or any(job.ok is None for job in outcome.result.jobs):
        return "none of the script's ranks called another"
    if outcome.untrained:
        return (
            "the script never stepped its optimiser, as when it resumes from an earlier run's checkpoint; "
            "keep those in {checkpoints}"
        )
    return None
