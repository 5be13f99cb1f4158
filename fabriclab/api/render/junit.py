"""Verdicts as JUnit XML, which CI services show test by test."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from fabriclab.api.render.text import printable
from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.text import read_bytes
from fabriclab.orchestrator.files.writing import require_writable, write_file


@dataclass(frozen=True, kw_only=True)
class JunitCase:
    name: str
    seconds: float
    # Why it failed, the main reason first. It has passed if there is none.
    misses: list[str]
    output: list[str]
    properties: dict[str, str] = field(default_factory=dict)


def require_room_for_junit(path: Path, run_folder: Path | None, example: str = "drills.xml") -> None:
    """Only an earlier report is overwritten."""
    require_writable(path)
    is_taken = path.is_dir() or (
        run_folder is not None and run_folder.absolute().is_relative_to(path.absolute())
    )
    if is_taken or (
        path.is_file() and path.stat().st_size and b"<testsuite" not in read_bytes(path, 2**28)[:4096]
    ):
        raise ConfigError(f"{path} is something else than a JUnit report; name a file such as {example}")


def write_junit(path: Path, suite_name: str, cases: Sequence[JunitCase], unfinished: Sequence[str]) -> None:
    """Of the `unfinished` cases the first was cut short, which is an error, and the others never started."""
    totals = {
        "name": f"fabriclab {suite_name}",
        "tests": str(len(cases) + len(unfinished)),
        "failures": str(len([case for case in cases if case.misses])),
        "errors": str(len(unfinished[:1])),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, skipped=str(len(unfinished[1:])))
    for each in cases:
        about = {"classname": suite_name, "name": _legal(each.name), "time": str(each.seconds)}
        case = ElementTree.SubElement(suite, "testcase", about)
        if each.properties:
            properties = ElementTree.SubElement(case, "properties")
            for name, value in each.properties.items():
                ElementTree.SubElement(properties, "property", name=name, value=_legal(value))
        if misses := list(map(_legal, each.misses)):
            ElementTree.SubElement(case, "failure", message=misses[0]).text = "\n".join(misses)
        ElementTree.SubElement(case, "system-out").text = _legal("\n".join(each.output))
    for number, name in enumerate(unfinished):
        case = ElementTree.SubElement(suite, "testcase", classname=suite_name, name=_legal(name), time="0")
        if number == 0:
            ElementTree.SubElement(case, "error", message="cut short before it had ended")
        else:
            ElementTree.SubElement(case, "skipped", message="not run, since the suite was cut short")
    ElementTree.indent(root)
    write_file(path, ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode())


def _legal(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "?", printable(text))
