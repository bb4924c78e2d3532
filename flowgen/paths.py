"""Paths as users give them, and where flowgen keeps what it can make or fetch again."""

import os
from contextlib import suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


def expand(path: PathLike) -> Path:
    """The shell leaves `~` alone in `--output=~/a.mp4`. Path.expanduser raises on `~draft.mp4`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def assets() -> Path:
    """Beside the hub's cache, so that HF_HOME moves both."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "flowgen"


def remember(path: Path, content: bytes) -> None:
    """Whole or not at all. It is only a cache, so a full or read-only disk is no failure."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
