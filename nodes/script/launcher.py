"""The options that torchrun's own flags stand for: the nodes, the ranks' variables, and their logs."""

from __future__ import annotations

import re
from typing import Any, Self

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import whole_number
from fabriclab.core.units import shown
from fabriclab.nodes.job_kinds.reader import OptionReader

# In `redirects` and `tee`, a rank's streams are the sum of these.
STDOUT = 1
STDERR = 2
_MOST_NODES = 10**6


def parse_nodes(given: object) -> tuple[int, int]:
    """The fewest and the most nodes, from N or MIN:MAX."""
    if not isinstance(given, str) or ":" not in given:
        count = whole_number(given, 1, _MOST_NODES)
        return count, count
    least, most = (whole_number(each, 1, _MOST_NODES) for each in given.split(":", 1))
    if least > most:
        raise ConfigError(f"MIN:MAX has the smaller number first; write {most}:{least}")
    return least, most


class Nodes(msgspec.Struct, frozen=True, kw_only=True):
    """How a job's ranks make up nodes when it starts."""

    # It is 0 if the nodes are whichever servers the ranks are on, which may be of unequal sizes.
    count: int = 1
    # A restart may go on with this few.
    least: int = 1
    ranks_each: int = 0
    are_servers: bool = False

    @property
    def is_elastic(self) -> bool:
        return self.least < self.count

    def options(self) -> dict[str, Any]:
        if not self.count:
            return {}
        return {"nnodes": f"{self.least}:{self.count}" if self.is_elastic else self.count}


class Launcher(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each field is the option of its name, with torchrun's default."""

    master_addr: str = "127.0.0.1"
    master_port: int = 29500
    rdzv_id: str = "none"
    role: str = "default"
    virtual_local_rank: bool = False
    log_dir: str = ""
    redirects: str = "0"
    tee: str = "0"
    local_ranks_filter: str = ""
    duplicate_stdout_filters: str = ""
    duplicate_stderr_filters: str = ""

    @classmethod
    def from_options(cls, given: OptionReader) -> Self:
        parsers = {
            "master_port": lambda value: whole_number(value, 0, 65535),
            "virtual_local_rank": parse_switch,
            "redirects": _parse_streams,
            "tee": _parse_streams,
            "local_ranks_filter": _parse_local_ranks,
        }
        values: dict[str, Any] = {
            name: given.option(name, parsers.get(name, _parse_text), None)
            for name in cls.__struct_fields__
            if given.has_option(name)
        }
        for name, stream in (("duplicate_stdout_filters", STDOUT), ("duplicate_stderr_filters", STDERR)):
            tee = values.get("tee", "0")
            is_teed = any(int(each[-1]) & stream for each in tee.split(","))
            if values.get(name) and not is_teed:
                raise given.error(name, f"copies only what {given.spell('tee')} shows; give that as well")
        return cls(**values)

    def options(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        options: dict[str, Any] = msgspec.to_builtins(self)
        return options

    @property
    def keeps_logs(self) -> bool:
        return bool(self.log_dir) or (self.redirects, self.tee) != ("0", "0")

    def shows(self, local_rank: int) -> bool:
        """Whether this rank's output may reach the terminal."""
        return not self.local_ranks_filter or str(local_rank) in self.local_ranks_filter.split(",")

    def wanted_in_copy(self, stream: int) -> list[str]:
        """A line of the stream that has any of these is copied. Two commas stand for one in a text."""
        filters = self.duplicate_stdout_filters if stream == STDOUT else self.duplicate_stderr_filters
        return [each.replace("\0", ",") for each in filters.replace(",,", "\0").split(",") if each]


def streams_of(choice: str, local_rank: int) -> int:
    """The streams that a value of `redirects` or `tee` names for this rank."""
    if ":" not in choice:
        return int(choice)
    pairs = (each.split(":") for each in choice.split(","))
    return {int(rank): int(streams) for rank, streams in pairs}.get(local_rank, 0)


def _parse_text(given: object) -> str:
    is_text = not isinstance(given, bool | list | tuple | dict | bytes)
    if not is_text or re.search(r"[\0\ud800-\udfff]", str(given)):
        raise ConfigError(f"expected text in UTF-8, not {given!r:.60}")
    return str(given)


def parse_switch(given: object) -> bool:
    if not isinstance(given, bool):
        raise ConfigError(f"expected true or false, not {given!r:.60}")
    return given


def _parse_streams(given: object) -> str:
    text = str(given).replace(" ", "")
    if not re.fullmatch(r"[0-3]|[0-9]{1,6}:[0-3](,[0-9]{1,6}:[0-3])*", text):
        raise ConfigError(
            f"expected 0, 1 (stdout), 2 (stderr) or 3 (both), or one for each local rank as in 0:1,1:3, "
            f"not {shown(given)}"
        )
    return text


def _parse_local_ranks(given: object) -> str:
    if given == "":
        return ""
    ranks = given if isinstance(given, list | tuple) else str(given).split(",")
    return ",".join(str(whole_number(each, 0, _MOST_NODES)) for each in ranks)
