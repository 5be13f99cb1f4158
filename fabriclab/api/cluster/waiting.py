"""Waits for a cluster's job to end."""

from __future__ import annotations

import time
from collections.abc import Callable

from fabriclab.orchestrator.cluster.client import Client
from fabriclab.orchestrator.cluster.jobs import QUEUED, RUNNING
from fabriclab.orchestrator.cluster.messages import GetJob, JobView

# The pause between two polls grows, so that a short job is answered soon and a long one is left in peace.
_FIRST_POLL_SECONDS = 0.003
_LONGEST_POLL_SECONDS = 0.2
_BACKOFF = 1.5


def until_ended(client: Client, number: int, observe: Callable[[JobView], None]) -> JobView:
    pause = _FIRST_POLL_SECONDS
    while True:
        view = client.ask(GetJob(number, whole=False), JobView)
        if view.state not in (QUEUED, RUNNING):
            return view
        observe(view)
        time.sleep(pause)
        pause = min(_BACKOFF * pause, _LONGEST_POLL_SECONDS)
