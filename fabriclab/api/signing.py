"""`fabriclab.keygen` and `fabriclab.sign`, which make what a signed rollout needs."""

from __future__ import annotations

import os
from pathlib import Path

from fabriclab.api.keywords import path_text, takes
from fabriclab.api.listener import PYTHON, Listener
from fabriclab.core.errors import ConfigError
from fabriclab.core.parsing import option
from fabriclab.model.job_options import PathName
from fabriclab.orchestrator.files.writing import as_yaml, require_new_file, require_replaceable, write_file
from fabriclab.orchestrator.topology.firmware import images
from fabriclab.orchestrator.topology.keys.firmware import parse_version

_SIGNATURE_HEADING = "# The signature of a firmware image, by fabriclab sign.\n"


@takes()
def keygen(key: PathName) -> Path:
    """Writes a new Ed25519 private key to the file `key`. Gives the path of its public key, beside it."""
    private_file = Path(path_text("key", key))
    require_new_file(private_file)
    if private_file.suffix == ".pub":
        raise ConfigError(
            f"{private_file}: .pub is for the public key; name the private one, as in release.pem"
        )
    public_file = private_file.with_suffix(".pub")
    require_new_file(public_file)
    private, public = images.new_key_pair()
    private_file.absolute().parent.mkdir(parents=True, exist_ok=True)
    # It is created with its mode, so that nobody else can open it even for a moment.
    with os.fdopen(os.open(private_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(private)
    write_file(public_file, public.decode())
    return public_file


@takes()
def sign(image: PathName, *, key: PathName, firmware: str, listener: Listener = PYTHON) -> Path:
    """Signs the file `image` as this version of firmware. Gives the path of the signature, beside it."""
    with option(listener.spell("firmware")):
        version = parse_version(firmware)
    image_file = Path(path_text("image", image))
    signature = images.sign(image_file, version, Path(path_text("key", key)))
    signature_file = images.signature_path(image_file)
    require_replaceable(signature_file, _SIGNATURE_HEADING)
    write_file(signature_file, _SIGNATURE_HEADING + as_yaml(signature.model_dump()))
    return signature_file
