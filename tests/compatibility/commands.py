"""Runs a release's commands in this process, and lists the fields of what they print."""

import contextlib
import io
import json
import shlex

from fabriclab.cli import main

# What is under these is the user's own, or depends on the run.
FREE_FORM = {"ranks[].result", "algorithms", "rows[].algorithms", "rows[].sweep", "figures"}


def typed(line):
    """The exit status, and what was printed on stdout."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            main.fabriclab(shlex.split(line), prog_name="fabriclab", standalone_mode=False)
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()


def answer_to(line):
    status, printed = typed(f"{line} --json")
    # With stdout replaced, what a program prints is not sent to stderr. It comes before the document.
    return status, json.loads(printed.splitlines()[-1])


def fields_of(document, path=""):
    """Paths such as `ranks[].error.type`."""
    if path.removeprefix("drills[].result.") in FREE_FORM:
        return set()
    if isinstance(document, list):
        return {field for item in document for field in fields_of(item, f"{path}[]")}
    if not isinstance(document, dict):
        return set()
    inner = {f"{path}.{key}".lstrip("."): value for key, value in document.items()}
    return set(inner).union(*(fields_of(value, field) for field, value in inner.items()))
