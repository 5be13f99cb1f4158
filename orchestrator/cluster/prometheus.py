"""Serves a cluster's `/metrics`. Its counters run on from job to job."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fabriclab.core.errors import ConfigError
from fabriclab.core.units import SECOND
from fabriclab.orchestrator.cluster.cluster import Cluster
from fabriclab.orchestrator.cluster.jobs import CANCELLED, DONE, FAILED
from fabriclab.orchestrator.cluster.observing import observe_running
from fabriclab.orchestrator.cluster.status import status_of
from fabriclab.orchestrator.results.metrics import Exposition, Figures
from fabriclab.orchestrator.results.observation import Observation
from fabriclab.orchestrator.results.recent_errors import RecentErrors
from fabriclab.orchestrator.run.observe import plan_of
from fabriclab.orchestrator.topology.planning.plan import Blueprint

# While the clock stands, a scrape gets the last readings after this long.
_SECONDS_TO_READ = 2


class _Totals(NamedTuple):
    """The main thread replaces both in one step, so a scrape never counts a job twice or not at all."""

    ended: Figures
    running: Figures


class Exporter(Collector):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._exposition = Exposition(plan_of(cluster.topology, Blueprint(cluster.topology, 0).fabric))
        self._endings = dict.fromkeys((DONE, FAILED, CANCELLED), 0)
        self._figures = _Totals(ended=Counter(), running=Counter())
        self._latest: Observation | None = None
        self._one_scrape = threading.Lock()
        self._is_read_pending = False
        cluster.on_job_end = self._close_job

    def listen(self, address: str) -> int:
        host, _, port = address.rpartition(":")
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(int(port), host, registry)
        except OSError as error:
            raise ConfigError(
                f"--metrics: cannot listen on {address}: {error.strerror}; name another"
            ) from None
        return server.server_port

    def _note(self, observation: Observation) -> None:
        is_of_a_new_job = not self._figures.running
        if is_of_a_new_job:
            self._exposition.recent_errors = RecentErrors()
        # `|` keeps the greater of each count, since a worker that is killed from outside loses its counts.
        running = self._figures.running | self._exposition.counted_in(observation)
        self._figures = self._figures._replace(running=running)
        self._latest = observation

    def _read(self) -> None:
        self._is_read_pending = False
        if self._cluster.running:
            self._note(observe_running(self._cluster.running))

    def _close_job(self, state: str, observation: Observation | None) -> None:
        if observation:
            self._note(observation)
        self._figures = _Totals(ended=self._figures.ended + self._figures.running, running=Counter())
        self._endings[state] += 1

    def collect(self) -> Iterator[Metric]:
        cluster = self._cluster
        family = self._exposition.family
        with self._one_scrape, contextlib.suppress(TimeoutError):
            if cluster.running and not self._is_read_pending:
                self._is_read_pending = True
                cluster.call_soon(self._read).result(_SECONDS_TO_READ)
        ended, running = self._figures
        status = status_of(cluster, name="", role="viewer")
        dead = {each["name"] for each in status["devices"] if each["state"] == "dead"}
        states = {each["name"]: each["state"] for each in status["links"]}
        yield from self._exposition.counters(ended + running)
        yield from self._exposition.gauges(self._latest, dead, states, is_idle=cluster.running is None)
        endings = {(state,): jobs for state, jobs in self._endings.items()}
        yield family(CounterMetricFamily, "jobs", "Jobs that have ended.", ["state"], endings)
        now = {(): cluster.event_log.now / SECOND}
        yield family(CounterMetricFamily, "virtual_seconds", "The cluster's virtual time.", [], now)
        waited_for = {(): len(status["waiting_for"])}
        yield family(
            GaugeMetricFamily, "silent_workers", "Workers that the clock is waiting for.", [], waited_for
        )
