"""`fabriclab show`."""

from __future__ import annotations

from pathlib import Path

import click

from fabriclab.core.errors import ConfigError, suggest
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.controllers import encoded
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.loading.layers import copied_controller


def show_one(name: str, profile: bool, controller: bool) -> None:
    if controller:
        if profile:
            raise ConfigError("--controller and --profile show different things; leave one out")
        _show_copied_controller(Path(name))
        return
    bundled = catalog.profiles() if profile else catalog.topologies() | catalog.drills()
    if profile and name.lower() not in bundled and name.lower() in catalog.topologies():
        raise ConfigError(f"'{name}' is a topology; for its figures, {_commands_for_profiles(name.lower())}")
    if name.lower() not in bundled:
        raise ConfigError(f"'{name}' is not bundled; {suggest(name, bundled)}")
    click.echo(bundled[name.lower()].read_text(encoding="utf-8"), nl=False)


def _commands_for_profiles(topology: str) -> str:
    keys = read_yaml(catalog.topologies()[topology]).data
    sections = [keys, keys["scale_up"]] if "scale_up" in keys else [keys]
    commands = (f"'fabriclab show {section.get('profile', 'plain')} --profile'" for section in sections)
    return f"use {' and '.join(commands)}"


def _show_copied_controller(path: Path) -> None:
    """Version 0.1.0 copied a controller's text into the topologies and drills that it wrote."""
    keys = read_yaml(path).data
    controller = copied_controller(keys.get("topology", keys))
    if controller is None:
        raise ConfigError(f"{path}: has no transport.congestion_source, so there is no controller in it")
    click.echo(encoded(controller), nl=False)
