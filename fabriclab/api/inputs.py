"""Reads the keywords that several functions share, from Python values or from the text of their flags."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fabriclab.api.keywords import Assignments, as_list, optional_path_text
from fabriclab.api.listener import Listener
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.model.fidelity import Fidelity, parse_fidelity
from fabriclab.model.job_options import JOB_OPTIONS
from fabriclab.orchestrator.files import catalog
from fabriclab.orchestrator.files.document import Document
from fabriclab.orchestrator.files.yaml_reader import parse_value
from fabriclab.orchestrator.records.folder import unused_folder
from fabriclab.orchestrator.results.result import as_json
from fabriclab.orchestrator.run.launch import RunOptions
from fabriclab.orchestrator.topology.faults.entries import parse_fault
from fabriclab.orchestrator.topology.loading.load import Source, Topology, load_topology

# A dotted key of a topology, and its new value.
KeyChange = tuple[str, Document]
_MAX_CORES = 1024


def assignments(flag: str, texts: Iterable[str], *, keep_case: bool = False) -> list[KeyChange]:
    pairs = []
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise ConfigError(f"{flag} {text}: write it as KEY=VALUE")
        pairs.append((key.strip(), parse_value(value, f"{flag} {text}", keep_case=keep_case)))
    return pairs


def assignment_texts(keyword: str, given: object) -> list[str]:
    texts = as_list(given)
    if not all(isinstance(text, str) for text in texts):
        raise ConfigError(f"{keyword}: expected a dict, not {given!r:.60}")
    return texts


def read_changes(options: Mapping[str, Any], listener: Listener) -> list[KeyChange]:
    given = options.get("set")
    if isinstance(given, Mapping):
        return [(str(key), Document.of(value, "set")) for key, value in given.items()]
    return assignments(listener.spell("set"), assignment_texts("set", given))


def read_faults(options: Mapping[str, Any], listener: Listener) -> list[Document]:
    entries = as_list(options.get("faults"))
    return [parse_fault(entry, listener.origin_of_fault(index)) for index, entry in enumerate(entries)]


def read_params(given: object, listener: Listener) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    pairs = assignments(listener.spell("params"), assignment_texts("params", given), keep_case=True)
    return {key: value.data for key, value in pairs}


def read_job_keys(options: Mapping[str, Any], listener: Listener) -> dict[str, Any]:
    """Those of the options that describe the job, and were given."""
    keys = {name: value for name, value in options.items() if name in JOB_OPTIONS}
    keys["params"] = read_params(options.get("params"), listener) or None
    return {name: value for name, value in keys.items() if value is not None}


def read_run_options(options: Mapping[str, Any], *, usual_workers: int | str | None) -> RunOptions:
    """With `usual_workers` None, each device gets a process unless the options say otherwise."""
    workers = options.get("workers")
    return RunOptions(
        seed=options.get("seed"),
        workers=usual_workers if workers in (None, "") and usual_workers is not None else workers,
        time_limit=options.get("time_limit"),
        stall_limit=options.get("stall_limit"),
        verbosity=options.get("verbose", 0),
        capture=options.get("capture", ()),
    )


def read_fidelity(given: object, listener: Listener) -> Fidelity | None:
    with option(listener.spell("fidelity")):
        return None if given is None else parse_fidelity(given)


def read_out_folder(given: object, listener: Listener) -> Path | None:
    return unused_folder(optional_path_text("out", given), listener.spell)


def read_cores(given: object, listener: Listener, *, usual: int) -> int:
    with option(listener.spell("cores")):
        return usual if given is None else whole_number(given, 1, _MAX_CORES)


def checked_source(topology: object) -> Source:
    if not isinstance(topology, str | os.PathLike | Mapping):
        raise ConfigError(f"topology: expected a name, a path or a dict, not {topology!r:.60}")
    return topology


def is_bundled(source: Source) -> bool:
    return not isinstance(source, Mapping) and catalog.find_topology(source) in catalog.topologies().values()


def read_topology(
    source: Source,
    options: Mapping[str, Any],
    listener: Listener,
    *,
    before: Iterable[KeyChange] = (),
    after: Iterable[KeyChange] = (),
) -> Topology:
    """The user's `set` overrules the changes in `before`, and those in `after` overrule it."""
    changes = [*before, *read_changes(options, listener), *after]
    with listener.long_work("reading the topology"):
        topology = load_topology(checked_source(source), changes, read_faults(options, listener))
    listener.on_topology(topology)
    return topology


def names_of(sources: Sequence[Source]) -> list[str]:
    """Short, unless two files would then be confused. A dict is named by its place in the list."""
    paths = [
        f"topology{place}" if isinstance(source, Mapping) else os.fspath(source)
        for place, source in enumerate(sources)
    ]
    stems = [Path(each).stem or each for each in paths]
    return [stem if stems.count(stem) == 1 else path for stem, path in zip(stems, paths, strict=True)]


def sweep_texts(sweep: Assignments | None) -> list[str]:
    """As the flag takes them. A row is labelled with its values as text, whichever way they came."""
    if not isinstance(sweep, Mapping):
        return assignment_texts("sweep", sweep)
    return [f"{key}={','.join(map(_value_text, as_list(values)))}" for key, values in sweep.items()]


def _value_text(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(value)
    return json.dumps(as_json(Document.of(value, "sweep").data))
