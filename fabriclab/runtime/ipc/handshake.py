"""What an agent and the orchestrator say to each other. Each message is a whole state, so any may be lost."""

from __future__ import annotations

import importlib.metadata

import msgspec


def own_version() -> str:
    return importlib.metadata.version("fabriclab")


class Versioned(msgspec.Struct):
    """All that another version of fabriclab is sure to understand."""

    fabriclab: str


class AgentHello(Versioned):
    """An agent sends this whenever it connects, and whenever its worker process ends."""

    # The worker that it wants to be, if it cares.
    name: str | None
    host: str
    # The life of the process that it last started, and how that has ended if it has.
    life: int | None
    ended: str | None


class Assignment(msgspec.Struct, tag=True):
    name: str
    # The life of the process that should be running, if any.
    life: int | None
    # The orchestrator's own life, and the port at which it takes workers' messages.
    orchestrator: int
    port: int


class Dismissal(msgspec.Struct, tag=True):
    # None when the cluster has been stopped.
    refusal: str | None
