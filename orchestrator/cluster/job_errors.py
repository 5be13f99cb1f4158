"""Words for a cluster's job that has failed other than by a rank's error."""

from __future__ import annotations

import traceback

from fabriclab.core.errors import FabricError
from fabriclab.orchestrator.cluster.messages import JobView
from fabriclab.orchestrator.experiments.drill.checks import DrillReport


def note_exception(view: JobView, error: BaseException) -> None:
    view.error_type = type(error).__name__
    view.error = str(error) if isinstance(error, FabricError) else traceback.format_exc()
    # If there is an outcome, the exception came from a drill's second run or from its checks.
    if view.outcome is None:
        view.raised = view.error_type
        view.ran_to_its_end = True


def unmet_expectations(report: DrillReport) -> str:
    unmet = [f"{each.name}: {each.got} (wanted {each.wanted})" for each in report.checks() if not each.ok]
    if (failure := report.clean.first_failure()) and report.outcome.result.ok:
        unmet.append(f"the run without faults failed: {failure.message}")
    return "; ".join(unmet)
