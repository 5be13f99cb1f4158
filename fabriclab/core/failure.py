"""An exception as plain data, so that it crosses between processes without pickle."""

from __future__ import annotations

import asyncio
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fabriclab.core import PACKAGE, errors
from fabriclab.core.errors import FabricError, PeerUnreachable, ProgramError

_PLUMBING = (f"{PACKAGE}/", f"{Path(asyncio.__file__).parent}/")


def is_user_code(filename: str) -> bool:
    return not filename.startswith(_PLUMBING)


class Failure(msgspec.Struct, frozen=True):
    kind: str
    message: str
    ranks: tuple[int, ...] = ()
    traceback: str = ""
    # The exception's classes as 'module.name', most specific first.
    lineage: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        if isinstance(error, Relayed):
            return error.failure
        shown = error
        # A TaskGroup wraps what its tasks raise; the cause is inside.
        while isinstance(shown, BaseExceptionGroup):
            shown = shown.exceptions[0]
        return cls(
            kind=type(shown).__name__,
            message=encodable(_text_of(shown)),
            ranks=tuple(shown.ranks) if isinstance(shown, PeerUnreachable) else (),
            traceback=encodable(_user_traceback(error)),
            lineage=tuple(_full_name(kind) for kind in type(shown).__mro__),
        )

    def is_a(self, *kinds: type[BaseException]) -> bool:
        return any(_full_name(kind) in self.lineage for kind in kinds)

    def exception(self) -> FabricError:
        """The error again, of its own class where this process has that class."""
        # Ranks that ran in this process made copies of the user's classes. The one that can be imported wins.
        kinds = sorted(_subclasses(Exception), key=_can_be_imported)
        known = {_full_name(kind): kind for kind in kinds}
        kind = next((known[name] for name in self.lineage if name in known), ProgramError)
        if kind.__module__ == errors.__name__ and issubclass(kind, FabricError):
            error = kind(self.message)
        else:
            error = self._as_program_error(kind)
        if isinstance(error, PeerUnreachable):
            error.ranks = list(self.ranks)
        return error

    def _as_program_error(self, kind: type[Exception]) -> FabricError:
        """An error that is both of the program's own class, if that allows it, and a `ProgramError`."""
        # The class's own constructor and text may need attributes that did not travel.
        members = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__module__": "fabriclab"}
        try:
            error: FabricError = type(self.kind, (kind, ProgramError), members)(self.message)
        except TypeError:
            error = type(self.kind, (ProgramError,), members)(self.message)
        return error


class Relayed(FabricError):
    """What another process raised."""

    def __init__(self, failure: Failure, traceback: str) -> None:
        super().__init__(failure.message)
        self.failure = msgspec.structs.replace(failure, traceback=traceback)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text could not be made)"


def encodable(text: str) -> str:
    """The text with its lone surrogates escaped, since UTF-8 cannot hold them."""
    return text.encode(errors="backslashreplace").decode()


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _user_traceback(error: BaseException) -> str:
    """The traceback without our own frames and asyncio's; empty if it never touched the user's code."""
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    frames = 0
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if is_user_code(frame.filename)]
        frames += len(part.stack)
        pending += [link for link in (part.__cause__, part.__context__, *(part.exceptions or ())) if link]
    return "".join(report.format()) if frames else ""


def _can_be_imported(kind: type) -> bool:
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is kind
