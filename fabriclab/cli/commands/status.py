"""`fabriclab status`."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from fabriclab.cli.render.streams import printable, row
from fabriclab.cli.shared.connecting import connect
from fabriclab.core.units import US, format_time
from fabriclab.orchestrator.cluster.client import NotUp
from fabriclab.orchestrator.cluster.messages import GetStatus

_SHOWN = 5
_DEVICES_SHOWN = 36
_PER_LINE = 6


def show_status(watch: bool, as_json: bool, **where: Any) -> bool:
    try:
        with connect(**where) as client:
            while True:
                status = client.ask(GetStatus(), dict)
                if watch and not as_json and sys.stdout.isatty():
                    click.clear()
                click.echo(json.dumps(status) if as_json else printable("\n".join(_lines(status))))
                if not watch:
                    return True
                time.sleep(1)
    except NotUp as absent:
        document = {"version": 1, "state": absent.state, "error": str(absent)}
        click.echo(json.dumps(document) if as_json else printable(row(absent.state, str(absent))))
        return False


def _lines(status: dict[str, Any]) -> Iterator[str]:
    yield row(
        status["state"], f"the cluster '{status['cluster']}': {status['topology']}, pid {status['pid']}"
    )
    pace = f", passing at {format_time(status['virtual_us_per_s'] * US)} a second" * (
        status["state"] == "running"
    )
    yield row("time", f"{format_time(status['time_us'] * US)} virtual{pace}")
    if status["waiting_for"]:
        yield row("waiting", f"for {_some(status['waiting_for'], _DEVICES_SHOWN)}")
    yield row("devices", _states(status["devices"]))
    pids = [f"{each['name']} {each['pid'] or '-'}" for each in status["devices"][:_DEVICES_SHOWN]]
    for at in range(0, len(pids), _PER_LINE):
        yield row(
            "" if at else "pids", "".join(f"{each:<14} " for each in pids[at : at + _PER_LINE]).rstrip()
        )
    yield row("links", _states(status["links"]))
    for label, key in (("every job", "faults_of_every_job"), ("fault", "faults")):
        for fault in status[key][:_SHOWN]:
            yield row(label, ", ".join(f"{name}={value}" for name, value in fault.items()))
    if status["without_faults"]:
        yield row("drill", "is in its run without faults, so none is in force just now")
    started = [job for job in status["jobs"] if job["state"] != "queued"]
    for job in started[-_SHOWN:]:
        error = f"; {job['error']['type']}" if job["error"] else ""
        yield row(f"job {job['id']}", f"{job['state']}, steps {job['steps']:,}: {job['what']}{error}")
    if queued := [str(job["id"]) for job in status["jobs"] if job["state"] == "queued"]:
        yield row("queued", _some(queued, _SHOWN))
    yield row(
        "counters",
        ", ".join(f"{name} {number:,}" for name, number in status["counters"].items() if number) or "all 0",
    )


def _states(parts: list[dict[str, Any]]) -> str:
    def which(state: str) -> str:
        return f" ({_some([part['name'] for part in parts if part['state'] == state], _SHOWN)})"

    counts = Counter(part["state"] for part in parts).most_common()
    return "; ".join(f"{number:,} {state}{which(state) if state != 'up' else ''}" for state, number in counts)


def _some(names: list[str], shown: int) -> str:
    return ", ".join(names[:shown]) + ", ..." * (len(names) > shown)
