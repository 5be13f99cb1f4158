"""Keys, signatures, and the images that an upgrade refuses."""

import base64
import hashlib
import shutil
import stat
import subprocess
import sys

import pytest

import fabriclab
from fabriclab import ConfigError
from tests.support import cli, write

TOPOLOGY = """
    profile: plain
    shape: {xpus: 2, planes: 2}
    firmware: {trusted_keys: release.pub}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sw.bin").write_bytes(b"\x00\xff firmware")
    fabriclab.keygen(tmp_path / "release.pem")
    fabriclab.sign(tmp_path / "sw.bin", key=tmp_path / "release.pem", firmware="2.11")
    write(tmp_path, "fabric.yaml", TOPOLOGY)
    return tmp_path


def check(folder, topology=None, **keys):
    upgrade = {"upgrade": "sw0", "firmware": "2.11", "image": str(folder / "sw.bin"), **keys}
    return fabriclab.check(topology or folder / "fabric.yaml", faults=[upgrade])


def alter_the_image(folder):
    (folder / "sw.bin").write_bytes(b"\x00\xfe firmware")


def replace_in_signature(folder, old, new):
    (folder / "sw.bin.sig").write_text((folder / "sw.bin.sig").read_text().replace(old, new))


def alter_the_image_and_its_hash(folder):
    old = hashlib.sha256((folder / "sw.bin").read_bytes()).hexdigest()
    alter_the_image(folder)
    replace_in_signature(folder, old, hashlib.sha256((folder / "sw.bin").read_bytes()).hexdigest())


def sign_with_another_key(folder):
    fabriclab.keygen(folder / "other.pem")
    fabriclab.sign(folder / "sw.bin", key=folder / "other.pem", firmware="2.11")


def sign_as_another_version(folder):
    fabriclab.sign(folder / "sw.bin", key=folder / "release.pem", firmware="2.9")


def relabel_another_version(folder):
    sign_as_another_version(folder)
    replace_in_signature(folder, "'2.9'", "'2.11'")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "sw.bin.sig").unlink(), "is unsigned"),
        (alter_the_image, "was altered after it was signed"),
        (alter_the_image_and_its_hash, "no trusted key made its signature"),
        (sign_with_another_key, "no trusted key made its signature"),
        (sign_as_another_version, r"is signed as firmware 2\.9, not 2\.11"),
        (relabel_another_version, "no trusted key made its signature"),
        (lambda folder: shutil.copy(folder / "release.pem", folder / "release.pub"), "is a private key"),
        (lambda folder: write(folder, "release.pub", "ssh-ed25519 AAAA"), "is no Ed25519 public key"),
    ],
)
def test_an_image_that_is_not_what_a_trusted_key_signed_is_refused(folder, spoil, message):
    check(folder)
    spoil(folder)
    with pytest.raises(ConfigError, match=message):
        check(folder)


def test_trusted_keys_and_an_image_need_each_other(folder):
    with pytest.raises(ConfigError, match="image: is missing"):
        fabriclab.check(folder / "fabric.yaml", faults=["upgrade=sw0,firmware=2.11"])
    with pytest.raises(ConfigError, match="no key is trusted"):
        check(folder, {"shape": {"planes": 2}})


def test_a_private_key_is_private_and_never_overwritten(folder):
    key = folder / "release.pem"
    before = key.read_bytes()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    for name in ("release.pem", "release.key"):
        with pytest.raises(ConfigError, match="never overwritten"):
            fabriclab.keygen(folder / name)
    assert key.read_bytes() == before and not (folder / "release.key").exists()


def test_without_the_library_the_extra_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ConfigError, match=r"fabriclab\[signing\]"):
        check(folder)


@pytest.mark.slow
def test_paths_lead_from_the_drill_and_its_record_replays_without_the_files(folder, tmp_path_factory):
    drill = """
        topology: fabric.yaml
        job: {size: 8, iters: 40}
        faults: [{upgrade: sw0, firmware: "2.11", image: sw.bin, reboot: 1us}]
        set: {manager.detect: 1us, manager.converge: 1us}
        expect: {rollout: done}
    """
    out = tmp_path_factory.mktemp("out") / "run"
    assert fabriclab.drill(write(folder, "drill.yaml", drill), workers=0, out=out).ok
    shutil.rmtree(folder)
    assert fabriclab.replay(out, workers=0).matches


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_openssl_makes_keys_that_work_and_verifies_our_signature(folder):
    def openssl(line):
        subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)

    openssl("genpkey -algorithm ed25519 -out theirs.pem")
    openssl("pkey -in theirs.pem -pubout -out release.pub")
    assert cli("sign", "sw.bin", "--key=theirs.pem", "--firmware=2.11", cwd=folder).returncode == 0
    check(folder)
    digest = hashlib.sha256((folder / "sw.bin").read_bytes()).hexdigest()
    signature = (folder / "sw.bin.sig").read_text().split("signature: ")[1].split("}")[0]
    (folder / "raw.sig").write_bytes(base64.b64decode(signature))
    write(folder, "statement", f"fabriclab firmware image 1 2.11 {digest}")
    openssl("pkeyutl -verify -pubin -inkey release.pub -rawin -in statement -sigfile raw.sig")
