"""Drills as JUnit XML, which CI services show test by test."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from xml.etree import ElementTree

from fabriclab.api.render.text import printable
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.experiments.drill.checks import DrillReport
from fabriclab.orchestrator.files.text import read_bytes
from fabriclab.orchestrator.files.writing import require_writable, write_file


def require_room_for_junit(path: Path, run_folder: Path | None) -> None:
    """Only an earlier report is overwritten."""
    require_writable(path)
    is_taken = path.is_dir() or (
        run_folder is not None and run_folder.absolute().is_relative_to(path.absolute())
    )
    if is_taken or (
        path.is_file() and path.stat().st_size and b"<testsuite" not in read_bytes(path, 2**28)[:4096]
    ):
        raise ConfigError(f"{path} is something else than a JUnit report; name a file such as drills.xml")


def write_junit(
    path: Path,
    reports: list[DrillReport],
    unfinished: list[str],
    lines_of: Callable[[DrillReport], Iterable[str]],
) -> None:
    """Of the `unfinished` drills the first was cut short, which is an error, and the others never started."""
    totals = {
        "name": "fabriclab drills",
        "tests": str(len(reports) + len(unfinished)),
        "failures": str(len([report for report in reports if not report.ok])),
        "errors": str(len(unfinished[:1])),
        "time": f"{sum(report.outcome.result.wall_s for report in reports):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=str(len(unfinished[1:])))
    for report in reports:
        about = {
            "classname": "drills",
            "name": _legal(report.drill.name),
            "time": str(report.outcome.result.wall_s),
        }
        case = ElementTree.SubElement(suite, "testcase", about)
        result = report.outcome.result
        if result.caveats:
            properties = ElementTree.SubElement(case, "properties")
            for name, value in (("fidelity", result.fidelity), ("caveats", "; ".join(result.caveats))):
                ElementTree.SubElement(properties, "property", name=name, value=_legal(value))
        if misses := [_legal(f"{c.name}: {c.got}; wanted {c.wanted}") for c in report.checks() if not c.ok]:
            ElementTree.SubElement(case, "failure", message=misses[0]).text = "\n".join(misses)
        ElementTree.SubElement(case, "system-out").text = _legal("\n".join(lines_of(report)))
    for number, name in enumerate(unfinished):
        case = ElementTree.SubElement(suite, "testcase", classname="drills", name=_legal(name), time="0")
        if number == 0:
            ElementTree.SubElement(case, "error", message="cut short before it had ended")
        else:
            ElementTree.SubElement(case, "skipped", message="not run, since the suite was cut short")
    ElementTree.indent(root)
    write_file(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode())


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", printable(text))
