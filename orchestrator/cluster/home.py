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
from fabriclab.runtime.keys import CLIENT_ROLES, ROLES, Key, make_keys, read_key, write_key

VERSION = 1
DEFAULT_NAME = "default"


class Card(msgspec.Struct):
    version: int
    pid: int
    address: str
    # Where workers join, if they do.
    workers_address: str | None


class Home:
    def __init__(self, cluster: str | None) -> None:
        """A name, or a folder: a path with a slash, or one that holds a compose project."""
        cluster = cluster or os.environ.get("FABRICLAB_CLUSTER") or DEFAULT_NAME
        if os.sep in cluster or cluster in (".", "..") or os.path.isfile(f"{cluster}/compose.yaml"):  # noqa: PTH113
            self.folder = Path(cluster).resolve()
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

    @property
    def is_compose_project(self) -> bool:
        return os.path.isfile(self.folder / "compose.yaml")  # noqa: PTH113

    def key_file(self, role: str) -> Path:
        return self.folder / "keys" / f"{role}.key"

    def client_key(self) -> Key:
        """The strongest that is there."""
        files = [self.key_file(role) for role in reversed(CLIENT_ROLES)]
        return read_key(next((file for file in files if os.access(file, os.R_OK)), files[0]))

    def card(self) -> Card | None:
        try:
            return msgspec.json.decode(self._card.read_bytes(), type=Card)
        except (OSError, msgspec.DecodeError):
            return None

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
        if os.path.lexists(self._lock) and not self.is_abandoned():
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

    def announce(self, address: str, workers_address: str | None) -> None:
        draft = self._card.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(Card(VERSION, os.getpid(), address, workers_address)) + b"\n")
        draft.replace(self._card)

    def clear(self) -> None:
        """Removes our own files, and the folder if that empties it."""
        for file in (self._card, self._lock, self.log, *map(self.key_file, ROLES)):
            file.unlink(missing_ok=True)
        for folder in (self.key_file("admin").parent, self.folder):
            with contextlib.suppress(OSError):
                folder.rmdir()
