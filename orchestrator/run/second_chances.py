"""Keeps the hostile schedule from causing a verdict that time decides.

There are three: a program's timeout, the watchdog's "no progress", and the time limit. Before each, the
schedule stands aside on every xPU, and the job gets as long again. Only if that does not help is the verdict
given, and then it is the job's own doing.
"""

from __future__ import annotations

from fabriclab.core.units import NEVER
from fabriclab.model.management import StandAside
from fabriclab.model.schedule import Schedule
from fabriclab.orchestrator.run.control_plane import ControlPlane


class SecondChances:
    def __init__(self, control_plane: ControlPlane) -> None:
        self._devices = control_plane.devices
        jobs = control_plane.rank_table.job_set.jobs
        self._xpus = [xpu for job in jobs if job.schedule is Schedule.HOSTILE for xpu in job.xpus]
        # These three are the reasons to stand aside.
        self._timeouts_end = 0
        self._only_polls = False
        self._is_past_time_limit = False
        # What the xPUs were last told.
        self._until = 0

    def on_timeout_due(self, until: int) -> None:
        self._timeouts_end = max(self._timeouts_end, until)
        self._tell_xpus()

    def excuses_polling(self) -> bool:
        """True once for each stretch without progress. The schedule stands aside until that ends."""
        if not self._xpus or self._only_polls:
            return False
        self._only_polls = True
        self._tell_xpus()
        return True

    def on_progress(self) -> None:
        if self._only_polls:
            self._only_polls = False
            self._tell_xpus()

    def excuses_time_limit(self) -> bool:
        """True once. The schedule stands aside for the rest of the run."""
        if not self._xpus or self._is_past_time_limit:
            return False
        self._is_past_time_limit = True
        self._tell_xpus()
        return True

    def _tell_xpus(self) -> None:
        until = NEVER if self._only_polls or self._is_past_time_limit else self._timeouts_end
        if until != self._until:
            self._until = until
            for xpu in self._xpus:
                self._devices.order(xpu, StandAside(until))
