"""Expands the paths that users give, and hides their folders from other people."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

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


def file_name(path: PathLike) -> str:
    """Return the last part of a path, whether it was written on Windows or elsewhere."""
    return PureWindowsPath(path).name


def nearest_existing(path: Path) -> Path:
    """Return a path, or else the nearest one above it that exists."""
    return next(each for each in (path, *path.parents) if each.exists())


class FolderHider:
    """Takes the folders of some files out of text that is meant for other people.

    Files of one name in different folders get a number, so that they can still be told apart.
    """

    def __init__(self, files: Iterable[PathLike]) -> None:
        self.names: dict[str, str] = {}  # by each way of spelling a file's path
        alike: dict[str, list[Path]] = defaultdict(list)
        for file in dict.fromkeys(map(str, files)):
            whole = expand(file).absolute()
            others = alike[whole.name]
            if whole not in others:
                others.append(whole)
            number = others.index(whole) + 1
            name = whole.name if number == 1 else f"{whole.name} ({number})"
            spellings = (file, str(expand(file)), str(whole))
            self.names |= {each: name for each in spellings if file_name(each) != each}
        longest_first = sorted(self.names, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, text: str) -> str:
        return self.pattern.sub(lambda found: self.names[found[0]], text)

    def within(self, content: Any) -> Any:
        """Return a copy of JSON content with the folders hidden in all of its texts."""
        if isinstance(content, dict):
            return {key: self.within(value) for key, value in content.items()}
        if isinstance(content, list):
            return list(map(self.within, content))
        return self(content) if isinstance(content, str) else content
