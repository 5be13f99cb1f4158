"""A cluster's folder: its keys, where it listens, and the lock that shows whether it is alive."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.containers import OWN_LABEL
from fabriclab.runtime.keys import CLIENT_ROLES, ROLES, Key, make_keys, parse_key, read_key, write_key

VERSION = 1
DEFAULT_NAME = "default"
LOG_HEADING = "The log of a fabriclab cluster.\n"
_BYTES_TO_RECOGNISE = 2**16


class Card(msgspec.Struct):
    version: int
    pid: int
    address: str
    # Where workers join, if they do.
    workers_address: str | None
    metrics: str | None = None


class Home:
    def __init__(self, cluster: str | None) -> None:
        """A name, or a folder: a path with a slash, or one that holds a compose project."""
        cluster = cluster or os.environ.get("FABRICLAB_CLUSTER") or DEFAULT_NAME
        if os.sep in cluster or cluster in (".", "..") or os.path.isfile(f"{cluster}/compose.yaml"):  # noqa: PTH113
            self.folder = Path(os.path.realpath(cluster))
        elif re.fullmatch(r"\w[\w.-]{0,63}", cluster):
            state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
            self.folder = Path(
                os.environ.get("FABRICLAB_HOME") or Path(state, "fabriclab"), cluster
            ).absolute()
        else:
            raise ConfigError(
                f"--cluster: '{cluster:.80}' is neither a name nor a folder; use letters, digits, - and _"
            )
        self.name = self.folder.name
        self.log = self.folder / "cluster.log"
        self._card = self.folder / "cluster.json"
        self._lock = self.folder / "cluster.lock"
        if os.path.lexists(self.folder) and not os.path.isdir(self.folder):  # noqa: PTH112
            raise ConfigError(f"--cluster: {self.folder} is no folder; give a cluster's name or folder")
        compose = _start_of(self.folder / "compose.yaml")
        self.is_compose_project = compose is not None and OWN_LABEL.encode() in compose
        if compose is not None and not self.is_compose_project and not self.card():
            raise ConfigError(
                f"--cluster: fabriclab compose did not write {self.folder}/compose.yaml; name another cluster"
            )

    def key_file(self, role: str) -> Path:
        return self.folder / "keys" / f"{role}.key"

    def client_key(self) -> Key:
        """The strongest that is there."""
        files = [self.key_file(role) for role in reversed(CLIENT_ROLES)]
        return read_key(next((file for file in files if os.access(file, os.R_OK)), files[0]))

    def card(self) -> Card | None:
        try:
            return msgspec.json.decode(_start_of(self._card) or b"", type=Card)
        except (msgspec.DecodeError, UnicodeError):
            return None

    def _own_files(self) -> list[Path]:
        """Those that are there. Their names are common ones, so each has to show that it is ours."""
        files = (self._card, self._lock, self.log, *map(self.key_file, ROLES))
        for file in files:
            # In this order, since an orchestrator that is ending removes some.
            if not self._is_ours(file) and os.path.lexists(file):
                raise ConfigError(
                    f"{file} is not fabriclab's; move it, or name another folder with --cluster"
                )
        return list(filter(os.path.lexists, files))

    def _is_ours(self, file: Path) -> bool:
        if file == self._card:
            return self.card() is not None
        if (start := _start_of(file)) is None:
            return False
        if file in (self._lock, self.log):
            return start.startswith(LOG_HEADING.encode()) if file == self.log else not start
        with contextlib.suppress(ConfigError):
            return bool(parse_key(start, ""))
        return False

    def is_abandoned(self) -> bool:
        """True if nothing holds its lock. The system lets go of that however the orchestrator ends."""
        try:
            with self._lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def require_free(self) -> None:
        if self.is_compose_project:
            raise ConfigError(
                f"--cluster: {self.folder} is a compose project; start it with docker compose up"
            )
        if self._lock in self._own_files() and not self.is_abandoned():
            raise ConfigError(
                f"the cluster '{self.name}' is already up; stop it with down, or name another with --cluster"
            )
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.key_file("admin").parent.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"{self.folder}: cannot be written: {error.strerror}; name another with --cluster"
            ) from None

    @contextlib.contextmanager
    def occupied(self) -> Iterator[Key]:
        """Gives the orchestrator's key. Old keys are kept, so that a killed one's workers can come back."""
        self.require_free()
        with self._lock.open("ab") as lock:
            self._take(lock.fileno())
            self._card.unlink(missing_ok=True)
            try:
                if not all(self.key_file(role).exists() for role in ROLES):
                    for key in make_keys():
                        write_key(key, self.key_file(key.role))
                yield read_key(self.key_file("orchestrator"))
            finally:
                self._card.unlink(missing_ok=True)
                self._lock.unlink(missing_ok=True)

    def _take(self, lock: int) -> None:
        # A client that is only looking holds it for an instant.
        for _ in range(20):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.01)
        raise ConfigError(f"the cluster '{self.name}' is already up; stop it with down")

    def announce(self, address: str, workers_address: str | None, metrics: str | None = None) -> None:
        draft = self._card.with_name(f".{self._card.name}.new")
        draft.write_bytes(
            msgspec.json.encode(Card(VERSION, os.getpid(), address, workers_address, metrics)) + b"\n"
        )
        draft.replace(self._card)

    def clear(self) -> None:
        """Removes our own files, and the folder if that empties it."""
        files = self._own_files()
        for file in files:
            try:
                file.unlink(missing_ok=True)
            except OSError as error:
                raise ConfigError(f"{file}: cannot be removed: {error.strerror}; ask its owner") from None
        for folder in (self.key_file("admin").parent, self.folder) if files else ():
            with contextlib.suppress(OSError):
                folder.rmdir()

    def require_room_for_worker_key(self, path: Path) -> None:
        """A copy from this cluster may be there, as when its orchestrator's container is started again."""
        ours = _start_of(self.key_file("worker"))
        if os.path.lexists(path) and (ours is None or _start_of(path) != ours):
            raise ConfigError(f"{path} exists, and is never overwritten; remove it or name a new file")


def _start_of(file: Path) -> bytes | None:
    """None unless it is a plain file that can be read."""
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(_BYTES_TO_RECOGNISE)
    return None
