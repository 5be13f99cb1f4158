"""The files that a prefix, a folder or one rank's file stands for."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from fabriclab.core.errors import ConfigError, name_ranks
from fabriclab.core.wording import one_of
from fabriclab.orchestrator.files.access import require_access
from fabriclab.orchestrator.traces.reading import quoted

_CHAKRA_NAME = re.compile(r"(?is)(?P<prefix>.*?)(?:(?:^|[._])(?P<rank>[0-9]{1,9}))?\.et(?:\.gz)?")
_PREFIXES_SHOWN = 4


class RankFiles(NamedTuple):
    # Their folder, and what their names have before the rank.
    folder: Path
    prefix: str
    by_rank: dict[int, Path]

    @property
    def name(self) -> str:
        return self.prefix or self.folder.absolute().name

    @property
    def shown(self) -> str:
        """For an error about all of them."""
        first, *others = self.by_rank.values()
        return str(self.folder / self.prefix if others else first)


def names_a_trace(path: Path) -> bool:
    require_access(path)
    # `Path.exists` would raise an error for a name that is too long.
    return os.path.exists(path) or path.name.rstrip(".") in _files_by_prefix(path.parent)  # noqa: PTH110


def chakra_files(path: Path) -> RankFiles | None:
    """None if the path is a file whose name is not that of a Chakra trace."""
    if not names_a_trace(path):
        raise ConfigError(f"{path}: there is no such file or folder, and no {path.name}.0.et; check the path")
    if path.is_dir() and (inside := _files_by_prefix(path)):
        if len(inside) > 1:
            prefixes = one_of([quoted(prefix) for prefix in sorted(inside)[:_PREFIXES_SHOWN]])
            raise ConfigError(f"{path}: holds {len(inside)} traces; add a prefix to the path: {prefixes}")
        return _by_rank(path, *inside.popitem())
    prefix = path.name.rstrip(".")
    if path.exists() and not path.is_dir():
        found = _CHAKRA_NAME.fullmatch(path.name)
        if not found:
            return None
        if found["rank"] is None:
            return RankFiles(path.parent, found["prefix"], {0: path})
        prefix = found["prefix"]
    beside = _files_by_prefix(path.parent)
    if prefix not in beside:
        raise ConfigError(f"{path}: holds no file like PREFIX.0.et; name the workload's own file")
    return _by_rank(path.parent, prefix, beside[prefix])


def _files_by_prefix(folder: Path) -> dict[str, list[tuple[int | None, Path]]]:
    try:
        paths = sorted(folder.iterdir())
    except (OSError, ValueError):
        return {}
    files: dict[str, list[tuple[int | None, Path]]] = {}
    for path in paths:
        # macOS leaves a file that starts with "._" beside each one in an archive.
        if not path.name.startswith("._") and (found := _CHAKRA_NAME.fullmatch(path.name)):
            rank = None if found["rank"] is None else int(found["rank"])
            files.setdefault(found["prefix"], []).append((rank, path))
    return files


def _by_rank(folder: Path, prefix: str, files: list[tuple[int | None, Path]]) -> RankFiles:
    numbered = [(rank, path) for rank, path in files if rank is not None] or [(0, files[0][1])]
    by_rank: dict[int, Path] = {}
    for rank, path in sorted(numbered):
        if rank in by_rank:
            raise ConfigError(f"{by_rank[rank]} and {path.name} are both of rank {rank}; move one away")
        by_rank[rank] = path
    missing = [rank for rank in range(len(by_rank)) if rank not in by_rank]
    if missing and len(by_rank) > 1:
        raise ConfigError(
            f"{folder / prefix}: there is a file of rank {max(by_rank)}, "
            f"but none of {name_ranks(missing[:8])}; bring the files of all ranks, or keep a single one"
        )
    return RankFiles(folder, prefix, by_rank)
