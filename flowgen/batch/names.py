"""Whether the disk can hold each name, and tell it from the others."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

USUAL_LIMIT = 255  # bytes in a name
DOUBTFUL = re.compile(r'[<>:"|?*\\]')  # on Windows, and on disks and shares that serve it


def check_names(lines: Mapping[str, int], folder: Path) -> Iterator[tuple[int, str]]:
    """The line and the problem of each name that would fail in `folder`, which may not exist."""
    place = _same_disk(folder)
    limit = os.pathconf(place, "PC_NAME_MAX") if hasattr(os, "pathconf") else USUAL_LIMIT
    alike: dict[str, list[str]] = defaultdict(list)
    doubtful: dict[frozenset[str], str] = {}
    for name, line in lines.items():
        if problem := _problem(name, limit - 1):  # its report's name is one byte longer
            yield line, problem
            continue
        alike[unicodedata.normalize("NFD", name).casefold()].append(name)
        if odd := DOUBTFUL.findall(name):
            doubtful.setdefault(frozenset(odd), name)

    for name in doubtful.values():
        if not _fit([name], place):
            yield lines[name], f"this disk cannot hold the name {name!r}. Use another disk."
    for first, *others in alike.values():
        if others and not _fit([first, *others], place):
            both = f"{others[0]!r} from {first!r} of line {lines[first]}"
            yield lines[others[0]], f"this disk cannot tell {both}. Use a case-sensitive one."


def _problem(name: str, limit: int) -> str | None:
    if re.search(r"[/\x00-\x1f]", name) or os.path.basename(name) != name:  # noqa: PTH119
        return f"{name[:80]!r} cannot name a file: it holds a slash or a control character."
    if (size := len(name.encode())) > limit:
        return (
            f"its video's name has {size} bytes, and this disk allows {limit}. Give a shorter "
            "one, under --layout vbench with --names."
        )
    if name.casefold() in ("summary.mp4", ".mp4"):
        return f"a video cannot be called {name}, since its report would be lost."
    return None


def _fit(names: list[str], place: Path) -> bool:
    with TemporaryDirectory(".partial", "names.", place) as scratch:
        try:
            for name in names:
                Path(scratch, name).touch(exist_ok=False)
        except OSError:
            return False
        # NTFS takes what follows a colon for a stream of a file with a shorter name.
        return all(path.name.endswith(".mp4") for path in Path(scratch).iterdir())


def _same_disk(folder: Path) -> Path:
    """A place to try names in, if possible outside the folder, which must hold only videos."""
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir())
    outside = nearest == folder and os.access(folder.parent, os.W_OK)
    return folder.parent if outside and not os.path.ismount(folder) else nearest
