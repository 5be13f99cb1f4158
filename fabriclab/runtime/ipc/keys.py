"""CURVE keys. Each role of a cluster has one, in a file that only its owner can read."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

import msgspec
import zmq

from fabriclab.core.errors import ConfigError

VERSION = 1
# Each may do what those before it may.
CLIENT_ROLES = ("viewer", "operator", "admin")
ROLES = (*CLIENT_ROLES, "worker", "orchestrator")
_MAX_BYTES = 2**16
# A CURVE key in Z85.
_KEY_CHARACTERS = 40


class Key(msgspec.Struct, frozen=True):
    version: int
    role: str
    secret: str
    # The public keys of the roles that this one talks to, and its own.
    publics: dict[str, str]

    def __repr__(self) -> str:
        return f"Key({self.role})"


def make_keys() -> list[Key]:
    """The orchestrator knows every role's public key. The other roles know only its key and their own."""
    publics = {}
    secrets = {}
    for role in ROLES:
        public, secret = zmq.curve_keypair()
        publics[role] = public.decode()
        secrets[role] = secret.decode()
    keys = []
    for role in ROLES:
        known = ROLES if role == "orchestrator" else (role, "orchestrator")
        keys.append(Key(VERSION, role, secrets[role], {other: publics[other] for other in known}))
    return keys


def write_key(key: Key, path: Path) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(descriptor, "wb") as file:
        file.write(msgspec.json.encode(key) + b"\n")
    draft.replace(path)


def read_key(path: Path) -> Key:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES)
            mode = os.fstat(file.fileno()).st_mode
    except OSError as error:
        raise ConfigError(
            f"{path}: cannot be read: {error.strerror}; ask the cluster's owner for a key"
        ) from None
    key = parse_key(text, str(path))
    if mode & 0o077:
        raise ConfigError(f"{path}: others can read this key; run chmod 600 on it")
    return key


def parse_key(text: bytes, origin: str) -> Key:
    try:
        key = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=Key)
        is_whole = {key.role, "orchestrator"} <= set(key.publics) and key.version == VERSION
        if is_whole and all(
            len(each.encode()) == _KEY_CHARACTERS for each in (key.secret, *key.publics.values())
        ):
            return key
    except (msgspec.DecodeError, UnicodeError):
        pass
    raise ConfigError(f"{origin}:1: is not a key of this fabriclab; copy one from the cluster's keys folder")
