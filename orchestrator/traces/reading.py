"""What every reader of a trace shares: the user's parameters, and the remarks that it leaves."""

from __future__ import annotations

import enum
import math
from fractions import Fraction

from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import Spelling, real_number
from fabriclab.core.units import MAX_TIME, format_size, format_time
from fabriclab.core.wording import count
from fabriclab.model.trace import Communicator, Op, Trace
from fabriclab.nodes.collectives.collective import Collective
from fabriclab.nodes.collectives.kinds import ALLGATHER, GATHER
from fabriclab.nodes.job_kinds.reader import OptionReader

# Of all ranks' graphs together.
MAX_OPS = 2_000_000
MAX_SIZE = 2**40
_LONGEST_NAME = 60
_MOST_TALLIES = 30


class Format(enum.StrEnum):
    CHAKRA = "chakra"
    SIMAI = "simai"
    ASTRA_SIM = "astra-sim"


def quoted(name: str) -> str:
    """A name from a user's file, short and without the characters that a terminal would obey."""
    shortened = name if len(name) <= _LONGEST_NAME else name[:_LONGEST_NAME] + "..."
    return repr(shortened)


class Reading:
    """One trace while it is being read. A parameter is read only where it applies, so others are refused."""

    def __init__(self, given: OptionReader, spell: Spelling, *, server_size: int | None) -> None:
        """`server_size` counts the xPUs of the job's first server, if the topology has servers."""
        self.given = given
        self.server_size = server_size
        self.changes: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self._spell = spell
        self._size_scale = Fraction(1)
        self._compute_scale = Fraction(1)
        # By what was found: how often, and where first.
        self._tallies: dict[str, tuple[int, str]] = {}

    def as_option(self, key: str, value: object) -> str:
        """An option as this user would write it, for a remedy."""
        name = self._spell(key)
        if name.startswith("--"):
            return f"{name} {value}"
        return f"{key}={value}" if name == key else f"'{key}: {value}'"

    def as_params(self, **values: object) -> str:
        """The same for parameters."""
        if self._spell("params").startswith("--"):
            return " ".join(f"--param {key}={value}" for key, value in values.items())
        pairs = ", ".join(f"{key}: {value}" for key, value in values.items())
        return f"the params {{{pairs}}}"

    def tally(self, what: str, place: str) -> None:
        """Counts one more of a kind of thing that is not run as the file has it."""
        if what not in self._tallies and len(self._tallies) >= _MOST_TALLIES:
            what = "further things that are not understood"
        so_far, first = self._tallies.get(what, (0, place))
        self._tallies[what] = (so_far + 1, first)

    def ranks_for(self, written: int, source: str, *, can_scale: bool) -> int:
        """The job's ranks, if its files are for so many. Another number has to be asked for."""
        given = self.given
        if given.ranks == written or (given.ranks > written and not given.has_option("ranks")):
            return written
        if can_scale and given.has_option("ranks"):
            self.changes.append(f"scaled from {count(written, 'rank')}")
            return given.ranks
        if given.has_option("ranks"):
            problem = f"{source} is for {count(written, 'rank')}, whose graphs cannot be scaled"
            raise given.error("ranks", f"{problem}; use {written}, or leave it out")
        flag = "--set " if self._spell("ranks").startswith("--") else ""
        remedy = f"give it that many, as by {flag}shape.xpus={written}"
        if can_scale:
            remedy += f", or scale it down with {self.as_option('ranks', given.ranks)}"
        problem = f"is for {count(written, 'rank')}, and the job has {count(given.ranks, 'xPU')}"
        raise ConfigError(f"{source}: {problem}; {remedy}")

    def read_scales(self) -> None:
        self._size_scale = self._scale("size_scale", "sizes", least=1e-12)
        self._compute_scale = self._scale("compute_scale", "computing", least=0)

    def _scale(self, key: str, what: str, *, least: float) -> Fraction:
        scale = self.given.param(key, lambda value: real_number(value, least, 1e6), 1)
        if scale != 1:
            self.changes.append(f"{what} times {scale:g}")
        return Fraction(scale)

    def size(self, written: int) -> int:
        """Scaling leaves at least a byte, so that no call vanishes."""
        size = max(min(written, 1), round(written * self._size_scale))
        if not 0 <= size <= MAX_SIZE:
            remedy = "mend the file" if size < 0 else f"scale it, as by {self.as_params(size_scale=0.001)}"
            raise ConfigError(f"a size of {size:,} bytes is not from 0 to {format_size(MAX_SIZE)}; {remedy}")
        return size

    def duration(self, picoseconds: int | Fraction) -> int:
        duration = round(picoseconds * self._compute_scale)
        if not 0 <= duration <= MAX_TIME:
            raise ConfigError(f"a time is not from 0 to {format_time(MAX_TIME)}; check the file's unit")
        return duration

    def buffer(self, collective: Collective, size: int, *, ranks: int, format: Format, place: str) -> int:
        """The whole buffer of a call of this size on so many ranks."""
        if not collective.moves_data:
            return 0
        if not size:
            self.tally("collectives of 0 bytes, which return at once", place)
        elif ranks == 1:
            self.tally("collectives on a group of one rank, which return at once", place)
        if collective in (ALLGATHER, GATHER) and format is not Format.SIMAI:
            return size * ranks
        if collective.is_chunked and size % ranks:
            self.tally("sizes that their group does not divide, which are padded until it does", place)
            return math.ceil(Fraction(size, ranks)) * ranks
        return size

    def finish(
        self, name: str, format: Format, *, ranks: int, graphs: list[list[Op]], comms: list[Communicator]
    ) -> Trace:
        if any(op.collective == ALLGATHER.name for graph in graphs for op in graph):
            meaning = "its whole output" if format is Format.SIMAI else "one rank's input"
            self.notes.append(f"an allgather's size is {meaning}")
        tallies = [
            f"{what}: {number:,}, the first at {first}" if number > 1 else f"{what}: 1, at {first}"
            for what, (number, first) in self._tallies.items()
        ]
        return Trace(
            name=name if name.isprintable() else quoted(name),
            format=format.value,
            ranks=ranks,
            graphs=graphs,
            communicators=comms,
            changes=self.changes,
            notes=self.notes,
            warnings=self.warnings + tallies,
        )
