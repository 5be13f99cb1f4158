"""An MSCCL file as a job's algorithm: reading it, and the options that it settles."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling
from fabriclab.core.wording import count
from fabriclab.model.job import SourceFile
from fabriclab.model.job_options import is_msccl_file
from fabriclab.nodes.collectives.msccl.checked import MscclFile, checked_file
from fabriclab.nodes.collectives.msccl.elements import MAX_FILE_BYTES
from fabriclab.orchestrator.files.text import read_text
from fabriclab.orchestrator.topology.loading.load import Topology


def msccl_source(algo: object) -> SourceFile | None:
    """None unless `algo` names such a file. A cluster passes the text that came with the job."""
    if isinstance(algo, SourceFile):
        return SourceFile(str(Path(algo.path).absolute()), algo.source)
    if not is_msccl_file(algo):
        return None
    path = Path(str(algo))
    return SourceFile(str(path.absolute()), read_text(path, MAX_FILE_BYTES))


def msccl_file(algo: object) -> MscclFile | None:
    source = msccl_source(algo)
    return checked_file(source.path, source.source) if source else None


def options_settled_by(algo: object, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the user has left out, for commands that would otherwise choose them by themselves."""
    file = msccl_file(algo)
    if file is None:
        return {}
    settled: dict[str, Any] = {"ranks": file.schedule.ranks}
    if given.get("workload") is None:
        settled["collective"] = file.schedule.collective.name
        if file.schedule.collective.is_rooted:
            settled["root"] = file.root
    return {key: value for key, value in settled.items() if given.get(key) is None}


def ranks_of_algorithm(algo: object, topology: Topology, spell: Spelling) -> int | None:
    """For a job that gives no number of its own. None if its algorithm takes any."""
    file = msccl_file(algo)
    if file is None:
        return None
    schedule = file.schedule
    if schedule.ranks > topology.wiring.xpus:
        raise ConfigError(
            f"{spell('algo')}: {schedule.path}:{schedule.line}: ngpus: the file is for {schedule.ranks} "
            f"ranks, and {topology.name} has {count(topology.wiring.xpus, 'xPU')}; raise shape.xpus"
        )
    return schedule.ranks
