"""Writing files so that nothing is left half-written and nothing is overwritten."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fabriclab.core.errors import ConfigError, FabricError


def as_yaml(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    text = io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 4096
    yaml.dump(data, text)
    return text.getvalue()


def require_writable(path: Path, *, may_make_folders: bool = True) -> None:
    """Refuses a path whose nearest existing parent is no folder that we may write to."""
    try:
        parent = next(each for each in path.absolute().parents if each.exists() or not may_make_folders)
    except (OSError, ValueError, StopIteration) as error:
        reason = getattr(error, "strerror", None) or "is no usable path"
        raise ConfigError(f"{path}: {reason}; name another") from None
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise ConfigError(f"{parent} is no folder that can be written to; name another")


def as_comment(*lines: str) -> str:
    """The lines as a comment for YAML or CSV. Control characters are masked, so no text can break out."""
    masked = ("".join(each if each.isprintable() else "?" for each in line) for line in lines)
    return "".join(f"# {line}\n" for line in masked)


def require_new_file(path: Path) -> None:
    require_writable(path)
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists, and is never overwritten; name a new file")


def require_unused(folder: Path) -> None:
    if not os.path.lexists(folder):
        require_writable(folder)
    elif not folder.is_dir() or not os.access(folder, os.R_OK | os.W_OK) or any(folder.iterdir()):
        raise ConfigError(f"{folder} is in use, and is never overwritten; name a new or empty folder")


def unused_like(path: Path, *, keep_suffix: bool = False) -> Path:
    """`path`, or the first of `path-2`, `path-3` and so on that does not exist."""
    stem = path.stem if keep_suffix else path.name
    suffix = path.suffix if keep_suffix else ""
    others = (path.with_name(f"{stem}-{number}{suffix}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], others) if not os.path.lexists(each))


@contextlib.contextmanager
def whole_folder(folder: Path, last: str) -> Iterator[Path]:
    """Gives a folder to fill, which then becomes `folder` in one step.

    An empty folder that is already there may be a mount or someone's current folder, so it is filled file by
    file instead, and the file named `last`, which marks it as whole, is moved in last.
    """
    try:
        existed = folder.is_dir()
        scratch_parent = folder if existed else folder.absolute().parent
        scratch_parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fabriclab-", dir=scratch_parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            yield draft
            if not existed:
                draft.rename(folder)
                return
            if any(each.name != Path(scratch).name for each in folder.iterdir()):
                raise OSError(0, "something else has been put there")
            for each in sorted(draft.iterdir(), key=lambda each: each.name == last):
                shutil.move(each, folder)
    except OSError as error:
        raise FabricError(f"{folder}: could not be written: {error.strerror}") from None


def require_replaceable(path: Path, own_start: str) -> None:
    """Refuses to write over anything but a file that starts with `own_start`, as fabriclab's own do."""
    require_writable(path)
    if not os.path.lexists(path):
        return
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(own_start)) == own_start.encode():
                    return
    raise ConfigError(f"{path} is not one of fabriclab's, and is never overwritten; name another")


def write_file(path: Path, text: str) -> None:
    """The file appears whole or not at all. A link is followed, and a device or a pipe is written to."""
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fabriclab-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
    except OSError as error:
        raise FabricError(f"{path}: could not be written: {error.strerror}") from None
