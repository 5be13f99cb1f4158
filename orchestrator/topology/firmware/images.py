"""Firmware images, signed with Ed25519.

An image is any file. Its signature lies beside it in IMAGE.sig, and covers the version and the SHA-256 of the
image together, so that neither can be swapped.

Checking has two halves. Whoever has the files hashes the image, and writes the signature and the keys' text
in place of their paths. Whoever runs the rollout then verifies that signature against the trusted keys. So a
run folder replays without the files, and a cluster opens none.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fabriclab.core.errors import ConfigError
from fabriclab.orchestrator.files.document import Document, KeyPath
from fabriclab.orchestrator.files.paths import find_file, shown
from fabriclab.orchestrator.files.text import read_text
from fabriclab.orchestrator.files.validation import validate
from fabriclab.orchestrator.files.yaml_reader import read_yaml
from fabriclab.orchestrator.topology.keys.firmware import satisfies
from fabriclab.orchestrator.topology.keys.firmware_keys import SIGNATURE_VERSION, Signature

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

_PEM_START = "-----BEGIN"
_MAX_KEY_BYTES = 2**16
_MAKE_A_KEY = "make one with 'fabriclab keygen', or 'openssl genpkey -algorithm ed25519'"


def signature_path(image: Path) -> Path:
    return image.with_name(f"{image.name}.sig")


# Making keys and signatures.


def new_key_pair() -> tuple[bytes, bytes]:
    """The private key and the public key, in the PEM forms that openssl writes."""
    _require_library()
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key = Ed25519PrivateKey.generate()
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def sign(image: Path, firmware: str, key_file: Path) -> Signature:
    key = _private_key(key_file)
    digest = _sha256_of(image)
    signature = base64.b64encode(key.sign(_statement(firmware, digest))).decode()
    return Signature(firmware=firmware, sha256=digest, signature=signature)


# Reading the files that a topology or a fault names.


def embed_trusted_keys(document: Document, folders: Sequence[Path]) -> None:
    """Puts each key's text in place of its path. What has the wrong form is left for validation to refuse."""
    section = document.data.get("firmware")
    given = section.get("trusted_keys") if isinstance(section, dict) else None
    if not isinstance(given, str | list):
        return
    keys = [given] if isinstance(given, str) else list(given)
    for index, key in enumerate(keys):
        if not isinstance(key, str):
            continue
        with document.at("firmware", "trusted_keys", index):
            if _PEM_START in key:
                _public_key(key, "this text")
            else:
                path = _find(key, folders)
                keys[index] = _public_pem(_public_key(read_text(path, _MAX_KEY_BYTES), shown(path)))
    section["trusted_keys"] = keys


def embed_image(fault: object, document: Document, path: KeyPath, folders: Sequence[Path]) -> None:
    """If this fault names an image's file, holds it to its signature, and puts that in its place."""
    if not isinstance(fault, dict) or "upgrade" not in fault or not isinstance(fault.get("image"), str):
        return
    with document.at(*path, "image"):
        image = _find(fault["image"], folders)
        beside = signature_path(image)
        if not beside.exists():
            raise ConfigError(
                f"{shown(image)} is unsigned: there is no {shown(beside)}; sign it with 'fabriclab sign'"
            )
        signature = validate(Signature, read_yaml(beside))
        if _sha256_of(image) != signature.sha256.lower():
            raise ConfigError(f"{shown(image)} was altered after it was signed; fetch it again")
    fault["image"] = signature.model_dump()


def _find(name: str, folders: Sequence[Path]) -> Path:
    if not folders:
        raise ConfigError("a cluster or a recorded run opens no file that it is told of")
    path = find_file(name.strip(), folders)
    if path is None:
        raise ConfigError(f"there is no file {shown(folders[0] / name):.200}; check the path")
    return path


# Verifying.


def require_trusted(image: Signature | str | None, firmware: str, trusted_keys: Sequence[str]) -> None:
    if image is None:
        if trusted_keys:
            raise ConfigError("is missing; with firmware.trusted_keys, only a signed image is installed")
        return
    if isinstance(image, str):
        raise ConfigError("a cluster opens no file that a request names; use 'fabriclab fault'")
    if not trusted_keys:
        raise ConfigError("no key is trusted to sign it; name a public key under firmware.trusted_keys")
    if not any(_is_signed_by(image, key) for key in trusted_keys):
        raise ConfigError(
            "no trusted key made its signature, so it is from an unknown key or was altered; "
            "sign it with a key of firmware.trusted_keys"
        )
    if not satisfies(image.firmware, firmware):
        raise ConfigError(f"is signed as firmware {image.firmware}, not {firmware}; name the right image")


def _is_signed_by(image: Signature, trusted_key: str) -> bool:
    key = _public_key(trusted_key, "a trusted key")
    from cryptography.exceptions import InvalidSignature

    try:
        key.verify(base64.b64decode(image.signature), _statement(image.firmware, image.sha256.lower()))
    except (InvalidSignature, ValueError):
        return False
    return True


def _statement(firmware: str, sha256: str) -> bytes:
    """What is signed. Its first words keep a signature that was made for anything else from counting."""
    return f"fabriclab firmware image {SIGNATURE_VERSION} {firmware} {sha256}".encode()


def _sha256_of(image: Path) -> str:
    if not image.is_file():
        raise ConfigError(f"there is no file {shown(image)}; check the path")
    try:
        with image.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ConfigError(f"{shown(image)}: cannot be read: {error.strerror}") from None


# Keys.


def _public_key(pem: str, name: str) -> Ed25519PublicKey:
    _require_library()
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    if "PRIVATE KEY" in pem:
        raise ConfigError(f"{name} is a private key, which must stay secret; name its public key")
    with contextlib.suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := load_pem_public_key(pem.encode()), Ed25519PublicKey):
            return key
    raise ConfigError(f"{name} is no Ed25519 public key in PEM; {_MAKE_A_KEY}")


def _public_pem(key: Ed25519PublicKey) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def _private_key(path: Path) -> Ed25519PrivateKey:
    _require_library()
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    pem = read_text(path, _MAX_KEY_BYTES).encode()
    with contextlib.suppress(ValueError, TypeError, UnsupportedAlgorithm):
        if isinstance(key := load_pem_private_key(pem, password=None), Ed25519PrivateKey):
            return key
    raise ConfigError(f"{shown(path)} is no Ed25519 private key in PEM without a passphrase; {_MAKE_A_KEY}")


def _require_library() -> None:
    try:
        import cryptography  # noqa: F401
    except ImportError:
        raise ConfigError("signed firmware needs an extra; pip install 'fabriclab[signing]'") from None
