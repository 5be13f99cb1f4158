"""The members of a Chakra trace's process groups, from its metadata nodes or from ASTRA-sim's JSON map."""

from __future__ import annotations

import json
from pathlib import Path

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option, whole_number
from fabriclab.orchestrator.files.text import read_text
from fabriclab.orchestrator.topology.keys.sections import MAX_XPUS
from fabriclab.orchestrator.traces.groups import groups_along, network_dims
from fabriclab.orchestrator.traces.reading import Reading, quoted

# A node's `pg_name`, or else its `involved_dim`. The empty one stands for all ranks.
GroupName = str | tuple[bool, ...]

_MAX_MAP_BYTES = 16 * 2**20
# PyTorch gives this name to the group of all ranks.
_DEFAULT_GROUP = "0"
_EXAMPLE = '{"1": [0, 1], "2": [2, 3]}'


def label_of(name: GroupName) -> str:
    if isinstance(name, str):
        return f"group {quoted(name)}"
    axes = [str(axis) for axis, is_involved in enumerate(name) if is_involved]
    return f"dimension {'+'.join(axes) or 'none'}" if name else "all"


class ProcessGroups:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        # An empty list stands for all ranks.
        self._members: dict[str, list[int]] = {}
        self._in_the_map: set[str] = set()
        self._dims: list[int] = []
        self._grids: dict[GroupName, dict[int, list[int]]] = {}
        # The most ranks that any group is known to need.
        self.least_ranks = 1

    def read_map(self, path: Path) -> None:
        try:
            document = json.loads(read_text(path, _MAX_MAP_BYTES))
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}:{error.lineno}: is not JSON: {error.msg}; write {_EXAMPLE}") from None
        except RecursionError:
            document = None
        if not isinstance(document, dict):
            raise ConfigError(f"{path}: expected the ranks of each group, as in {_EXAMPLE}")
        for name, ranks in document.items():
            with option(f"{path}: {quoted(name)}"):
                self._learn(name, ranks)
            self._in_the_map.add(name)

    def learn_from(self, inputs: str, where: str) -> None:
        """PyTorch lists the groups as JSON, inside the text of a Python list."""
        start = inputs.find("[{")
        try:
            entries, _ = json.JSONDecoder().raw_decode(inputs, max(0, start))
            listed = [(str(each["pg_name"]), each["ranks"], each.get("group_size")) for each in entries]
        except (ValueError, TypeError, KeyError, RecursionError):
            self._reading.tally("metadata nodes that list no process groups, which are left out", where)
            return
        for name, ranks, size in listed:
            if name in self._in_the_map:
                continue
            with option(label_of(name)):
                self._learn(name, ranks)
                if not ranks and size:
                    self.least_ranks = max(self.least_ranks, whole_number(size, 1, MAX_XPUS))

    def _learn(self, name: str, ranks: object) -> None:
        if not isinstance(ranks, list):
            raise ConfigError("expected a list of ranks, such as [0, 1]")
        members = [whole_number(rank, 0, MAX_XPUS - 1) for rank in ranks]
        if len(set(members)) < len(members):
            raise ConfigError("it has a rank twice; list each once")
        if self._members.setdefault(name, members) != members:
            raise ConfigError("an earlier node gave it other ranks; use the files of one run")
        self.least_ranks = max(self.least_ranks, max(members, default=0) + 1)

    def members_of(self, name: GroupName, *, rank: int, ranks: int) -> list[int]:
        """The group that this name means to this rank."""
        if isinstance(name, tuple):
            return self._grid(name, ranks)[rank]
        if name not in self._members:
            if name != _DEFAULT_GROUP:
                remedy = self._reading.as_option("trace_groups", "FILE.json")
                raise ConfigError(
                    f"pg_name: no node lists the ranks of {label_of(name)}; give them by {remedy}"
                )
            self._reading.notes.append(f"no node lists {label_of(name)}, which is all ranks in PyTorch")
            self._members[name] = []
        members = self._members[name] or self._grid((), ranks)[rank]
        if rank not in members:
            raise ConfigError(f"pg_name: rank {rank} is not in {label_of(name)}; mend the list of its ranks")
        if max(members) >= ranks:
            raise ConfigError(f"pg_name: {label_of(name)} has rank {max(members)}, which has no file; add it")
        return members

    def _grid(self, involved: tuple[bool, ...], ranks: int) -> dict[int, list[int]]:
        """By rank, its group along the dimensions that are involved."""
        if involved not in self._grids:
            groups = self._groups_along(involved, ranks) if involved else [list(range(ranks))]
            self._grids[involved] = {rank: group for group in groups for rank in group}
        return self._grids[involved]

    def _groups_along(self, involved: tuple[bool, ...], ranks: int) -> list[list[int]]:
        self._dims = self._dims or network_dims(self._reading, ranks)
        # As in ASTRA-sim, entries beyond the network's dimensions mean nothing, unless those were a guess.
        tells_more_apart = len(set(involved[len(self._dims) - 1 :])) > 1
        if tells_more_apart and not self._reading.given.has_param("dims"):
            example = self._reading.as_params(dims="x".join(["1"] * (len(involved) - 1) + [str(ranks)]))
            raise ConfigError(f"involved_dim: it has {len(involved)} dimensions; give sizes, as in {example}")
        return groups_along(self._dims, [axis for axis, is_involved in enumerate(involved) if is_involved])
