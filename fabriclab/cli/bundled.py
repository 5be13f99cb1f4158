"""`fabriclab list` and `fabriclab show`."""

from __future__ import annotations

import json

import click

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.orchestrator.files import catalog


def list_all(as_json: bool) -> None:
    kinds = {
        kind: [{"name": name, "description": catalog.headline(path)} for name, path in files.items()]
        for kind, files in (("topologies", catalog.topologies()), ("drills", catalog.drills()))
    }
    if as_json:
        click.echo(json.dumps({"version": 1, **kinds}))
        return
    width = max(len(entry["name"]) for entries in kinds.values() for entry in entries)
    for kind, entries in kinds.items():
        click.echo(f"{kind}:")
        for entry in entries:
            click.echo(f"  {entry['name']:{width}}  {entry['description']}")


def show_one(name: str, profile: bool) -> None:
    bundled = catalog.profiles() if profile else catalog.topologies() | catalog.drills()
    if name.lower() not in bundled:
        raise ConfigError(f"'{name}' is not bundled; {suggest(name, bundled)}")
    click.echo(bundled[name.lower()].read_text(encoding="utf-8"), nl=False)
