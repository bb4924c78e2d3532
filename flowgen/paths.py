"""Expands the paths that users give, and locates and writes flowgen's cache files."""

import os
from contextlib import suppress
from pathlib import Path

from flowgen.errors import InputError

PathLike = str | os.PathLike[str]


def expand(path: PathLike) -> Path:
    """Expand `~`, which the shell leaves alone in `--output=~/a.mp4`."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"flowgen takes the path of a file, not a {type(path).__name__} object. Give a text or "
            "a Path."
        )
    # Path.expanduser would raise on `~draft.mp4`.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def assets() -> Path:
    """Return flowgen's cache folder, which lies beside the hub's so that HF_HOME moves both."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "flowgen"


def write_cache_file(path: Path, content: bytes) -> None:
    """Write a cache file atomically. It can be made again, so a failed write is ignored."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def trim_cache(folder: Path, max_bytes: int) -> None:
    """Delete a cache's least recently used files until the rest fit."""
    with suppress(OSError):  # another process may be doing the same
        total = 0
        for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
            if (total := total + entry.stat().st_size) > max_bytes:
                (folder / entry.name).unlink()
