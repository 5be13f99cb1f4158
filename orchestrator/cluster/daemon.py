"""Brings a cluster up in this process, and takes it down again."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fabriclab.core.errors import ConfigError, FabricError
from fabriclab.orchestrator.cluster.cluster import Cluster
from fabriclab.orchestrator.cluster.control_server import ControlServer
from fabriclab.orchestrator.cluster.event_log import EventLog
from fabriclab.orchestrator.cluster.prometheus import Exporter
from fabriclab.orchestrator.cluster.state_dir import StateDir
from fabriclab.orchestrator.cluster.workers import ClusterWorkers
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.workers.agents import Agents
from fabriclab.orchestrator.workers.local import LocalWorkers
from fabriclab.orchestrator.workers.pool import WorkerFailed
from fabriclab.runtime.ipc.auth import CurveAuthenticator
from fabriclab.runtime.ipc.keys import read_key, write_key

_SECONDS_FOR_THE_LAST_REPLY = 0.05


@dataclass
class ClusterOptions:
    processes: int
    listen: str
    # Where workers join, or None to fork them here.
    remote: str | None
    stall_seconds: float
    join_seconds: float
    # Where to put a copy of the workers' key.
    worker_key: Path | None
    metrics: str | None


def _resolved(address: str) -> str:
    host, _, port = address.rpartition(":")
    try:
        return f"{socket.gethostbyname(host)}:{port}"
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on {address}: {error}; name an address of this machine") from None


def _as_seen_by_others(address: str, port: int, anywhere: str) -> str:
    """The address to dial. `anywhere` is the host to name for a socket that listens on all interfaces."""
    host = address.rpartition(":")[0]
    return f"{anywhere if host == '0.0.0.0' else host}:{port}"


def _copy_worker_key(state_dir: StateDir, path: Path) -> None:
    try:
        write_key(read_key(state_dir.key_file("worker")), path)
    except OSError as error:
        raise ConfigError(
            f"--worker-key: {path}: cannot be written: {error.strerror}; name another"
        ) from None


def serve_cluster(
    state_dir: StateDir, topology: Topology, options: ClusterOptions, on_up: Callable[[], None]
) -> None:
    event_log = EventLog()
    cluster_workers = ClusterWorkers(topology.wiring, options.processes)
    workers_address = None
    metrics = None
    # Workers that joined come back to an orchestrator that is started again, and need the same keys for that.
    keep_keys = bool(options.remote or options.worker_key)
    with state_dir.occupied(keep_keys=keep_keys) as key, contextlib.ExitStack() as stack:
        event_log.continue_in(state_dir.archive)
        cluster = Cluster(topology, cluster_workers, event_log, state_dir.archive)
        authenticator = CurveAuthenticator(key, event_log.complain)
        control_server = ControlServer(authenticator, _resolved(options.listen), cluster, state_dir.name)
        if options.remote:
            agents = Agents(
                authenticator, _resolved(options.remote), cluster_workers.names, event_log.complain
            )
            stack.enter_context(contextlib.closing(agents))
            cluster_workers.attach(agents, options.stall_seconds, event_log.complain)
            workers_address = _as_seen_by_others(options.remote, agents.port, socket.gethostname())
        if options.metrics:
            port = Exporter(cluster).listen(_resolved(options.metrics))
            metrics = f"http://{_as_seen_by_others(options.metrics, port, '127.0.0.1')}/metrics"
        if options.worker_key:
            _copy_worker_key(state_dir, options.worker_key)
        authenticator.open()
        control_server.open()
        control_address = _as_seen_by_others(options.listen, control_server.port, "127.0.0.1")
        state_dir.announce(control_address, workers_address, metrics)
        try:
            if options.processes and not options.remote:
                workers = stack.enter_context(contextlib.closing(LocalWorkers(cluster_workers.names)))
                workers.open(["ml_dtypes"], event_log.complain)
                cluster_workers.attach(workers, options.stall_seconds, event_log.complain)
            cluster.serve(options.join_seconds, on_up)
        except WorkerFailed as lost:
            raise FabricError(lost.failure.message) from None
        finally:
            if cluster.is_up:
                event_log.write("down", topology.name)
        time.sleep(_SECONDS_FOR_THE_LAST_REPLY)
