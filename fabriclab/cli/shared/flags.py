"""Reads the values of the flags that several commands share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import click

from fabriclab.cli.shared.long_work import saying_if_long
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.model.job_options import flags_of
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.yaml_reader import parse_value
from fabriclab.orchestrator.run.launch import RunOptions
from fabriclab.orchestrator.topology.analysis.advice import advice_on
from fabriclab.orchestrator.topology.faults.entries import parse_fault
from fabriclab.orchestrator.topology.loading.load import Topology, load_topology


def spell_flag(key: str) -> str:
    return flags_of(key)[0]


def assignments(flag: str, texts: Iterable[str], *, keep_case: bool = False) -> list[tuple[str, Document]]:
    pairs = []
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"{flag} {text}: write it as KEY=VALUE")
        pairs.append((key.strip(), parse_value(value, f"{flag} {text}", keep_case=keep_case)))
    return pairs


def topology_from(
    name: str, changes: Iterable[str], faults: Iterable[str], xpus: str | None = None
) -> Topology:
    settings = assignments("--set", changes)
    if xpus is not None:
        settings.append(("shape.xpus", parse_value(xpus, f"-g {xpus}")))
    with saying_if_long("reading the topology"):
        topology = load_topology(name, settings, [parse_fault(text, "--fault") for text in faults])
    for warning in advice_on(topology):
        click.echo(f"warning: {warning}", err=True)
    return topology


def parse_params(texts: Iterable[str]) -> dict[str, Any]:
    return {key: value.data for key, value in assignments("--param", texts, keep_case=True)}


def take_run_options(flags: dict[str, Any]) -> RunOptions:
    return RunOptions(**{key: flags.pop(key) for key in RunOptions.__annotations__ if key in flags})


def given_job_keys(flags: dict[str, Any], params: Iterable[str]) -> dict[str, Any]:
    keys = flags | {"params": parse_params(params) or None}
    return {key: value for key, value in keys.items() if value is not None}


def parse_cores(text: str | None, usual: int) -> int:
    with option("--cores"):
        return usual if text is None else whole_number(text, 1, 1024)
