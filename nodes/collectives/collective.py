"""What has to be said of a collective, so that the rest of fabriclab need not know it by name."""

from __future__ import annotations

import enum
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, assert_never

from fabriclab.nodes.checking.compare import Normaliser
from fabriclab.numerics.dtypes import Array, item_size

if TYPE_CHECKING:
    from fabriclab.nodes.program.group import Group

# The shape of the built-in dispatch and combine: the elements of a token, and the experts that it chooses.
MOE_HIDDEN = 1024
MOE_TOP_K = 4


class Buffer(enum.Enum):
    """What a job's `size` measures. Where nccl-tests has the collective, it is that program's size."""

    NOTHING = enum.auto()
    ONE_TENSOR = enum.auto()
    A_CHUNK_FOR_EACH_RANK = enum.auto()
    TOKENS = enum.auto()


@dataclass(frozen=True, kw_only=True)
class CallSpec:
    """One rank's part in one iteration of the built-in collective job."""

    group: Group
    seed: int
    step: int
    # The elements of the whole buffer.
    count: int
    dtype: str
    op: str
    root: int
    algo: str | None


class CheckedCall(NamedTuple):
    """A call whose inputs are ready, so that it can be timed, and the result that it must give."""

    start: Callable[[], Awaitable[Any]]
    # Gives None where the rank gets nothing.
    expected: Callable[[], Array | None]
    normalise: Normaliser | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Collective:
    """No field has a default, so a collective that is declared in part fails at import."""

    name: str
    # What an algorithm's function takes between the group and the state.
    arguments: tuple[str, ...]
    buffer: Buffer
    dtypes: Sequence[str]
    # Whether data goes from one sender to one receiver, unchanged. No algorithm can then save bytes.
    is_personalised: bool
    # Whether the size of a call may differ from rank to rank, and so must not choose the algorithm.
    is_uneven: bool
    # The collective whose result a call of this one takes.
    follows: Collective | None
    # The ratio of bus bandwidth to algorithm bandwidth on so many ranks, as nccl-tests defines it.
    bus_factor: Callable[[int], float]
    checked_call: Callable[[CallSpec], Awaitable[CheckedCall]]

    @property
    def reduces(self) -> bool:
        return "op" in self.arguments

    @property
    def is_rooted(self) -> bool:
        return "root" in self.arguments

    @property
    def moves_data(self) -> bool:
        return self.buffer is not Buffer.NOTHING

    @property
    def is_chunked(self) -> bool:
        return self.buffer is Buffer.A_CHUNK_FOR_EACH_RANK

    @property
    def heading(self) -> str:
        """How an algorithm's file must declare it."""
        return f"{self.name}({', '.join(('group', *self.arguments, 'state'))})"

    def usable_size(self, size: int, dtype: str, ranks: int) -> int:
        """Rounds down to equal chunks, as nccl-tests does, or to whole tokens. That may leave 0."""
        element = item_size(dtype)
        match self.buffer:
            case Buffer.NOTHING:
                return 0
            case Buffer.ONE_TENSOR:
                unit = element
            case Buffer.A_CHUNK_FOR_EACH_RANK:
                unit = element * ranks
            case Buffer.TOKENS:
                # A buffer that is smaller than a token is one short token.
                unit = element * MOE_HIDDEN if size > element * MOE_HIDDEN else element
            case _:
                assert_never(self.buffer)
        return size - size % unit


def token_shape(count: int) -> tuple[int, int]:
    """The number of tokens in a buffer of so many elements, and the elements of each."""
    hidden = max(1, min(count, MOE_HIDDEN))
    return count // hidden, hidden
