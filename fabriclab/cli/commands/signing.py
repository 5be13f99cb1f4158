"""`fabriclab keygen` and `fabriclab sign`."""

from __future__ import annotations

import click

from fabriclab.api.render.text import printable
from fabriclab.cli.shared.terminal import Terminal


@click.command()
@click.argument("key", metavar="KEY.pem")
def keygen(key: str) -> None:
    """Make an Ed25519 key that signs firmware images, and its public key KEY.pub."""
    from fabriclab.api import signing

    public = signing.keygen(key)
    click.echo(printable(f"wrote {key}, to keep secret, and {public}, to list under firmware.trusted_keys"))


@click.command()
@click.argument("image")
@click.option("--key", required=True, metavar="KEY.pem", help="An Ed25519 private key.")
@click.option("--firmware", required=True, metavar="VERSION", help="The version that the image holds.")
def sign(image: str, key: str, firmware: str) -> None:
    """Sign a firmware IMAGE for an upgrade. The signature goes to IMAGE.sig."""
    from fabriclab.api import signing

    click.echo(printable(f"wrote {signing.sign(image, key=key, firmware=firmware, listener=Terminal())}"))
