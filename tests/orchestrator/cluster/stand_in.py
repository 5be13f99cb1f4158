"""What a machine with no image registry needs to build the image: a base, wheels and Compose v2."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

BASE_IMAGE = "fabriclab-stand-in-base"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fabriclab-tests")


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def require_base_image(scratch):
    """Debian's own Python in place of the official image. Making it needs root."""
    if not call("docker", "images", "-q", BASE_IMAGE):
        call(
            "debootstrap", "--variant=minbase", "--include=python3,python3-venv", "bookworm", scratch / "base"
        )
        call("tar", "-C", scratch / "base", "--exclude=./var/cache/apt", "-cf", scratch / "base.tar", ".")
        call("docker", "import", scratch / "base.tar", BASE_IMAGE)
        shutil.rmtree(scratch / "base")


def fetch_wheels(folder):
    """For the base image's Python."""
    flags = ("--quiet", "--python-version=3.11", "--only-binary=:all:", "--dest", folder)
    call(sys.executable, "-m", "pip", "download", *flags, ROOT, "hatchling")


def docker_config(scratch):
    """A folder for DOCKER_CONFIG in which `docker compose` is conda-forge's."""
    if not (_CACHE / "compose/bin/docker-compose").exists():
        call(
            "micromamba",
            "create",
            "--quiet",
            "-y",
            "-p",
            _CACHE / "compose",
            "-c",
            "conda-forge",
            "docker-compose",
        )
    (scratch / "docker/cli-plugins").mkdir(parents=True)
    (scratch / "docker/cli-plugins/docker-compose").symlink_to(_CACHE / "compose/bin/docker-compose")
    return scratch / "docker"
