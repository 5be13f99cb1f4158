"""A cluster's folder: its keys, its record, where it listens, and the lock that shows whether it is alive."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.cluster.archive import Archive
from fabriclab.orchestrator.cluster.containers import OWN_LABEL
from fabriclab.runtime.ipc.keys import CLIENT_ROLES, ROLES, Key, make_keys, parse_key, read_key, write_key

VERSION = 1
DEFAULT_NAME = "default"
LOG_HEADING = "The log of a fabriclab cluster.\n"
RECORD = "cluster.record"
_BYTES_TO_RECOGNISE = 2**16
_LOG_BYTES_KEPT = 2**20
_EARLIER_RECORDS_KEPT = 10


class ClusterInfo(msgspec.Struct):
    version: int
    pid: int
    address: str
    # Where workers join, if they do.
    workers_address: str | None
    metrics: str | None = None


class StateDir:
    def __init__(self, cluster: str | None) -> None:
        """`cluster` is a name or a folder. With None, it comes from the environment or is the default."""
        self.folder = _folder_of(cluster or os.environ.get("FABRICLAB_CLUSTER") or DEFAULT_NAME)
        self.name = self.folder.name
        self.log = self.folder / "cluster.log"
        self.archive = Archive(self.folder / RECORD)
        # Each start of a compose project numbers its jobs from 1, so its earlier records are kept apart.
        self._earlier = self.folder / f"{RECORD}.earlier"
        self._info_file = self.folder / "cluster.json"
        self._lock = self.folder / "cluster.lock"
        if os.path.lexists(self.folder) and not os.path.isdir(self.folder):  # noqa: PTH112
            raise ConfigError(f"--cluster: {self.folder} is no folder; give a cluster's name or folder")
        compose = _start_of(self.folder / "compose.yaml")
        self.is_compose_project = compose is not None and OWN_LABEL.encode() in compose
        if compose is not None and not self.is_compose_project and not self.info():
            raise ConfigError(
                f"--cluster: fabriclab compose did not write {self.folder}/compose.yaml; name another cluster"
            )

    def key_file(self, role: str) -> Path:
        return self.folder / "keys" / f"{role}.key"

    def client_key(self) -> Key:
        """The key of the highest role that this user can read."""
        files = [self.key_file(role) for role in reversed(CLIENT_ROLES)]
        readable = [file for file in files if os.access(file, os.R_OK)]
        # With none, reading the admin's key gives the error.
        return read_key(readable[0] if readable else files[0])

    def info(self) -> ClusterInfo | None:
        """What the orchestrator announced as it came up, or None if there is no such file of ours."""
        try:
            return msgspec.json.decode(_start_of(self._info_file) or b"", type=ClusterInfo)
        except (msgspec.DecodeError, UnicodeError):
            return None

    def _own_files(self) -> list[Path]:
        """The cluster's files that exist. Their names are common ones, so each must show that it is ours."""
        files = (self._info_file, self._lock, self.log, *map(self.key_file, ROLES))
        for file in files:
            # Existence is tested last, since an orchestrator that is ending may remove a file meanwhile.
            if not self._is_ours(file) and os.path.lexists(file):
                raise ConfigError(
                    f"{file} is not fabriclab's; move it, or name another folder with --cluster"
                )
        return list(filter(os.path.lexists, files))

    def _is_ours(self, file: Path) -> bool:
        if file == self._info_file:
            return self.info() is not None
        if (start := _start_of(file)) is None:
            return False
        if file == self._lock:
            return not start
        if file == self.log:
            # A full disk may have left it empty, or with a part of its heading.
            return LOG_HEADING.encode().startswith(start[: len(LOG_HEADING)])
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
        with self.writing():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.key_file("admin").parent.mkdir(0o700, exist_ok=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"{self.folder}: cannot be written: {error.strerror}; name another with --cluster"
            ) from None

    @contextlib.contextmanager
    def occupied(self, keep_keys: bool = True) -> Iterator[Key]:
        """Holds the folder's lock, and gives the orchestrator's key.

        Old keys are used again, so that workers that had joined can come back.
        """
        self.require_free()
        with self.writing():
            lock = self._lock.open("ab")
        with lock:
            self._acquire(lock.fileno())
            self._info_file.unlink(missing_ok=True)
            try:
                if not all(self.key_file(role).exists() for role in ROLES):
                    with self.writing():
                        for key in make_keys():
                            write_key(key, self.key_file(key.role))
                yield read_key(self.key_file("orchestrator"))
            finally:
                if not keep_keys:
                    for role in ROLES:
                        self.key_file(role).unlink(missing_ok=True)
                self._remove_drafts()
                self._info_file.unlink(missing_ok=True)
                self._lock.unlink(missing_ok=True)

    def _remove_drafts(self) -> None:
        for file in (self._info_file, *map(self.key_file, ROLES)):
            file.with_name(f".{file.name}.new").unlink(missing_ok=True)

    def _acquire(self, lock: int) -> None:
        # It takes several tries, since a client that only tests the lock holds it for an instant.
        for _ in range(20):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.01)
        raise ConfigError(f"the cluster '{self.name}' is already up; stop it with down")

    def announce(self, address: str, workers_address: str | None, metrics: str | None = None) -> None:
        info = ClusterInfo(
            version=VERSION,
            pid=os.getpid(),
            address=address,
            workers_address=workers_address,
            metrics=metrics,
        )
        draft = self._info_file.with_name(f".{self._info_file.name}.new")
        with self.writing():
            draft.write_bytes(msgspec.json.encode(info) + b"\n")
            draft.replace(self._info_file)

    def open_log(self) -> BinaryIO:
        """Opens the file for a detached orchestrator's output, which follows that of earlier ones."""
        try:
            with self.writing():
                self._trim_log()
                # Only the owner may read it, since a program's output may quote its parameters.
                self.log.touch(0o600)
                if self.log.stat().st_size < len(LOG_HEADING):
                    self.log.write_text(LOG_HEADING)
                return self.log.open("ab", buffering=0)
        except ConfigError:
            with contextlib.suppress(OSError):
                if self.log.stat().st_size < len(LOG_HEADING):
                    self.log.unlink()
            raise

    def _trim_log(self) -> None:
        if not self.log.exists() or self.log.stat().st_size <= _LOG_BYTES_KEPT:
            return
        with self.log.open("r+b") as log:
            log.seek(len(LOG_HEADING) - _LOG_BYTES_KEPT, os.SEEK_END)
            whole_lines = log.read().partition(b"\n")[2]
            log.seek(len(LOG_HEADING))
            log.write(whole_lines)
            log.truncate()

    def clear(self) -> None:
        """Removes what only a running cluster needs, and keeps its log and its record."""
        files = self._own_files()
        with self._removing():
            self._trim_log()
            for file in files:
                if file != self.log:
                    file.unlink(missing_ok=True)
        if files or self.archive.exists():
            self._remove_if_empty(self.key_file("admin").parent)
            self._remove_if_empty(self.folder)

    def purge(self) -> None:
        """Removes the log and the record too, and the folder if that empties it."""
        has_log = self.log in self._own_files()
        had_any = has_log or self.archive.exists()
        with self._removing():
            if has_log:
                self.log.unlink()
            self.archive.remove()
            self._drop_earlier(keep=0)
        if had_any:
            self._remove_if_empty(self.folder)

    def adopt_record(self, copy: Path) -> None:
        """Takes in a copy of the record from a compose project's volume."""
        if self.archive.folder.exists():
            self._drop_earlier(keep=_EARLIER_RECORDS_KEPT - 1)
            place = self._earlier / str(max(self._earlier_numbers(), default=0) + 1)
            place.mkdir(parents=True)
            self.archive.folder.rename(place / RECORD)
        copy.chmod(0o700)
        copy.rename(self.archive.folder)

    def _earlier_numbers(self) -> list[int]:
        """The latest comes first."""
        return sorted(
            (int(path.name) for path in self._earlier.glob("*") if path.name.isdecimal()), reverse=True
        )

    def _drop_earlier(self, keep: int) -> None:
        for number in self._earlier_numbers()[keep:]:
            Archive(self._earlier / str(number) / RECORD).remove()
            self._remove_if_empty(self._earlier / str(number))
        self._remove_if_empty(self._earlier)

    @contextlib.contextmanager
    def _removing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"{error.filename}: cannot be removed: {error.strerror}; ask its owner"
            ) from None

    @staticmethod
    def _remove_if_empty(folder: Path) -> None:
        with contextlib.suppress(OSError):
            folder.rmdir()

    def require_room_for_worker_key(self, path: Path) -> None:
        """A copy from this cluster may be there, as when its orchestrator's container is started again."""
        ours = _start_of(self.key_file("worker"))
        if os.path.lexists(path) and (ours is None or _start_of(path) != ours):
            raise ConfigError(f"{path} exists, and is never overwritten; remove it or name a new file")


def _folder_of(cluster: str) -> Path:
    """A path with a slash, or one that holds a compose project, is a folder. Anything else is a name."""
    has_compose_file = os.path.isfile(f"{cluster}/compose.yaml")  # noqa: PTH113
    if os.sep in cluster or cluster in (".", "..") or has_compose_file:
        return Path(os.path.realpath(cluster))
    if not re.fullmatch(r"\w[\w.-]{0,63}", cluster):
        raise ConfigError(
            f"--cluster: '{cluster:.80}' is neither a name nor a folder; use letters, digits, - and _"
        )
    user_state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    clusters = os.environ.get("FABRICLAB_HOME") or Path(user_state, "fabriclab")
    return Path(clusters, cluster).absolute()


def _start_of(file: Path) -> bytes | None:
    """The file's first bytes, or None unless it is a plain file that can be read."""
    with contextlib.suppress(OSError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(_BYTES_TO_RECOGNISE)
    return None
