"""Makes what another version of fabriclab recorded fit to run today.

A crash is recorded by how much each channel had delivered, which holds only under the model that recorded
it. The drills of the first version also need their `expect` brought up to today's stricter rules.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from fabriclab.model.wiring import Wiring
from fabriclab.orchestrator.control.crashes import Death
from fabriclab.orchestrator.files.document import Document

FIRST_VERSION = "0.1.0"

# The first line of a drill that `export` or `chaos` wrote. That of the first version names no version.
_HEADING = re.compile(
    r"# (?:Job \d+ of a standing cluster|Run \d+ of the chaos campaign with seed \d+, shrunk)"
    r"(?:, by fabriclab (?P<version>\S+))?\.(?: .*)?"
)
_LONGEST_HEADING = 1000
_MOST_STEPS = 10**9


def as_kills(deaths: Iterable[Death], wiring: Wiring) -> list[Document]:
    """A death's rounds and cuts mean nothing under another model, but its devices and its time still do."""
    kills = []
    for death in deaths:
        devices = [wiring.device_name(each) for each in death.devices]
        kills.append(Document.of({"kill": devices, "at": f"{death.silent_since}ps"}, "deaths"))
    return kills


def writer_of(drill: Path) -> str | None:
    """The version of fabriclab that exported or shrank this drill. None if a person wrote it."""
    # A pipe can be read only once.
    if not drill.is_file():
        return None
    with drill.open(encoding="utf-8-sig", errors="replace") as file:
        heading = _HEADING.fullmatch(file.readline(_LONGEST_HEADING).strip())
    if heading is None:
        return None
    return heading["version"] or FIRST_VERSION


def mend_drill(document: Document, writer: str) -> None:
    """Adjusts, in place, a drill that the version `writer` exported or shrank."""
    job = document.data.get("job")
    expect = document.data.get("expect")
    if not (isinstance(job, dict) and isinstance(expect, dict)):
        return
    if writer == FIRST_VERSION:
        # An export only repeats its job, whose failure may be its own.
        if "error" in expect or expect.get("ok") is False:
            expect.setdefault("succeeds_without_faults", False)
        # Shrinking may have taken every fault away, which leaves no second run to compare with.
        if not document.data.get("faults"):
            expect.pop("same_results", None)
    # A job that was stopped from outside must last until its time limit under a faster model too.
    if expect.get("error") == "TimeLimit" and "time_limit" in document.data and "iters" in job:
        job["iters"] = _MOST_STEPS
    # Deaths become faults, but they never had to fire.
    if document.data.get("deaths"):
        expect["all_faults_fire"] = False
