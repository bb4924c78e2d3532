"""Paths as users give them."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def expand(path: PathLike) -> Path:
    """The shell leaves `~` alone in `--output=~/a.mp4`. Path.expanduser raises on `~draft.mp4`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
