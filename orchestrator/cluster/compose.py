"""Writes a docker compose project for a topology."""

from __future__ import annotations

import importlib.metadata
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fabriclab.core import PACKAGE
from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.cluster.containers import (
    CONTROL_PORT,
    METRICS_PORT,
    OWN_LABEL,
    SERVICE,
    STATE_FOLDER,
    WORKER_KEY_FOLDER,
    WORKERS_PORT,
)
from fabriclab.orchestrator.cluster.state_dir import RECORD
from fabriclab.orchestrator.files.writing import as_yaml, whole_folder
from fabriclab.orchestrator.records.jobs import save_topology
from fabriclab.orchestrator.topology.loading.load import Topology
from fabriclab.orchestrator.workers.placement import place, worker_names
from fabriclab.runtime.ipc.handshake import own_version

_WORKER_KEY = f"{WORKER_KEY_FOLDER}/worker.key"
# Docker starts a process for each health check. With many containers those take more of the CPU than the
# workers do, and can keep the last ones from starting.
_MOST_CHECKED_WORKERS = 32
# A project gets a minute to come up for so many workers, since on a busy machine each takes seconds.
_WORKERS_PER_MINUTE = 4
_USUAL_START_MINUTES = 5
_CHECKED = "healthcheck: *ready"
_UNCHECKED = "# The orchestrator is healthy once all workers have joined, so they need no check of their own."
_HEAD = """\
# Written by 'fabriclab compose'. Bring it up, run a verified allreduce, and take it down:
#
#   docker compose up --detach --wait
#   docker compose exec orchestrator fabriclab submit --set links.loss=1%
#   docker compose down --volumes

# 'fabriclab down' removes only what has this label.
x-labelled: &labelled
  labels: [{label}=true]

x-common: &common
  <<: *labelled
  image: ${{COMPOSE_PROJECT_NAME}}-fabriclab
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-ready: &ready
  test: [CMD, test, -e, /tmp/ready]
  interval: 10s
  start_period: {start_minutes}m

x-worker: &worker
  <<: *common
  pull_policy: never
  volumes: ["worker-key:{keys}:ro"]
  {worker_check}

x-monitor: &monitor
  <<: *labelled
  profiles: [monitoring]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  {service}:
    <<: *common
    healthcheck: *ready
    pull_policy: build
    build:
      context: ${{FABRICLAB_SOURCE:-..}}
      dockerfile: docker/Dockerfile
      args:
        BASE_IMAGE: ${{BASE_IMAGE:-python:3.13-slim}}
    command: {command}
    ports: ["127.0.0.1::{control}"]
    volumes:
      - {topology}
      - state:{state}
      - worker-key:{keys}
"""
_MONITORS = "prometheus", "grafana"
_TAIL = """
  # docker compose --profile monitoring up --detach
  prometheus:
    <<: *monitor
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./monitoring:/etc/prometheus:ro"]
  grafana:
    <<: *monitor
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/fabriclab.json
    volumes: ["./monitoring/grafana:/etc/grafana/provisioning:ro"]

networks:
  default: *labelled

# The orchestrator makes the keys as it starts. The workers can see only their own.
volumes:
  state: *labelled
  worker-key: *labelled
"""
_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "fabriclab"
version = {version}
dependencies = {dependencies}
scripts = {{ fabriclab = "fabriclab.cli.start:main" }}
"""


def compose_file(topology: Topology, processes: int) -> str:
    wiring = topology.wiring
    text = _head(topology, processes)
    groups = place(wiring, processes)
    for group, worker in zip(groups, worker_names(wiring, groups), strict=True):
        service = json.dumps(_service_name(wiring, group))
        words = [
            "fabriclab",
            "worker",
            f"--join={SERVICE}:{WORKERS_PORT}",
            f"--key={_WORKER_KEY}",
            f"--name={worker}",
            "--ready-file=/tmp/ready",
            *_patience(processes),
        ]
        text += f"  {service}:\n    <<: *worker\n    command: [{', '.join(words)}]\n"
    return text + _TAIL


def _start_minutes(processes: int) -> int:
    return max(_USUAL_START_MINUTES, processes // _WORKERS_PER_MINUTE)


def _patience(processes: int) -> list[str]:
    """The flag that lets the orchestrator and the workers wait longer for each other, if they need it."""
    minutes = _start_minutes(processes)
    return [f"--join-timeout={60 * minutes}s"] if minutes > _USUAL_START_MINUTES else []


def _head(topology: Topology, processes: int) -> str:
    """What all services share, and the orchestrator's service."""
    # The name goes into a path and a command, where compose gives a meaning to characters such as $ and :.
    name = re.sub(r"[^A-Za-z0-9._-]", "_", topology.name)
    topology_path = f"/etc/fabriclab/{name}.yaml"
    command = [
        "fabriclab",
        "up",
        topology_path,
        f"--workers={processes}",
        f"--listen=0.0.0.0:{CONTROL_PORT}",
        f"--remote=0.0.0.0:{WORKERS_PORT}",
        f"--metrics=0.0.0.0:{METRICS_PORT}",
        f"--worker-key={_WORKER_KEY}",
        "--ready-file=/tmp/ready",
        *_patience(processes),
    ]
    mounts = [f"./topology.yaml:{topology_path}:ro"]
    if topology.controller:
        mounts.append("./code:/etc/fabriclab/code:ro")
    text = _HEAD.format(
        label=OWN_LABEL,
        service=SERVICE,
        command="".join(f"\n      - {word}" for word in command),
        control=CONTROL_PORT,
        topology="\n      - ".join(mounts),
        state=STATE_FOLDER,
        keys=WORKER_KEY_FOLDER,
        start_minutes=_start_minutes(processes),
        worker_check=_CHECKED if processes <= _MOST_CHECKED_WORKERS else _UNCHECKED,
    )
    return text.replace(" \n", "\n")


def _service_name(wiring: Wiring, devices: Sequence[int]) -> str:
    """A worker's service is named for its device, or for its first and last."""
    name = wiring.device_name(devices[0]).lower()
    if len(devices) > 1:
        name += f"-{wiring.device_name(devices[-1]).lower()}"
    # Docker's names start with a letter or digit, and some are taken. Only a switch can have such a name.
    if name.startswith("_") or name in (SERVICE, *_MONITORS):
        return f"switch.{name}"
    return name


def write_project(folder: Path, topology: Topology, processes: int) -> None:
    """The project gets a copy of the running fabriclab, so its image is built without a checkout."""
    with whole_folder(folder, last="compose.yaml") as draft:
        (draft / "compose.yaml").write_text(compose_file(topology, processes))
        (draft / "topology.yaml").write_text(
            as_yaml(save_topology(topology.recorded(), draft)), encoding="utf-8"
        )
        shutil.copytree(PACKAGE / "docker/monitoring", draft / "monitoring")
        # The containers run as other users, who must be able to read these files.
        for path in draft.rglob("*"):
            path.chmod(0o755 if path.is_dir() else 0o644)
        (draft / ".env").write_text("FABRICLAB_SOURCE=./source\n")
        source = draft / "source"
        shutil.copytree(
            PACKAGE,
            source / "fabriclab",
            ignore=shutil.ignore_patterns("__pycache__", "wheels", "*.key", f"{RECORD}*"),
        )
        (source / "docker").mkdir()
        shutil.copy(PACKAGE / "docker/Dockerfile", source / "docker")
        needs = [each for each in importlib.metadata.requires("fabriclab") or () if "extra ==" not in each]
        (source / "pyproject.toml").write_text(
            _PYPROJECT.format(version=json.dumps(own_version()), dependencies=json.dumps(needs))
        )
