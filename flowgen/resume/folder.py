"""The folder of an unfinished video: its preview, its file in the making, and its saved state."""

import hashlib
import secrets
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from flowgen.engine.memory import EXACT, ROUNDED, Precisions
from flowgen.errors import DiskError
from flowgen.resume.recipe import UNASKED, Recipe, difference

SUFFIX = ".unfinished"


def folder_of(video: Path) -> Path:
    name = video.name.encode(errors="surrogateescape")
    if len(name) > 200:  # or the suffix might not fit
        return video.with_name(f"{video.name[:40]}.{hashlib.sha256(name).hexdigest()[:8]}{SUFFIX}")
    return video.with_name(video.name + SUFFIX)


class Unfinished:
    """For the holder of the video's lock. Each recipe that was tried has a `state-N` of its own."""

    def __init__(self, path: Path) -> None:
        self.path, self.preview = path, path / "unfinished.mp4"
        # A new name, since a killed run's ffmpeg may still write.
        self.video = path / f"{secrets.token_hex(4)}.partial"

    @property
    def has_state(self) -> bool:
        return any(self.path.glob("state-*/piece-*.npz"))

    def recipes(self) -> dict[Path, Recipe | None]:
        """None where every piece is damaged."""
        pieces = {each: sorted(each.glob("piece-*.npz")) for each in self.path.glob("state-*")}
        return {folder: _recipe(pieces[folder]) for folder in sorted(pieces) if pieces[folder]}

    def find(self, recipe: Recipe) -> Path | None:
        found = self.recipes().items()
        return next((at for at, other in found if other and not difference(recipe, other)), None)

    def precisions(self, recipe: Recipe) -> Precisions | None:
        """If this video was begun, it goes on with those bits, whatever memory is free now."""
        if self.find(recipe):
            return EXACT
        rounded = recipe.get("kv.bits") is None and self.find(recipe | {"kv.bits": ROUNDED[0]})
        return ROUNDED if rounded and (self.recipes()[rounded] or {}).get(UNASKED) else None

    def state_folder(self, recipe: Recipe) -> tuple[Path, list[str]]:
        """And warnings about state that is not used."""
        if found := self.find(recipe):
            return found, []
        others = self.recipes()
        warnings = [
            f"Starting anew. The state in {folder} is not used, since "
            f"{difference(recipe, other) if other else 'it is damaged'}. It is kept until this "
            "video is complete."
            for folder, other in others.items()
        ]
        names = (self.path / f"state-{number}" for number in count(1))
        return next(name for name in names if name not in others), warnings

    def prepare(self) -> None:
        self.path.mkdir(exist_ok=True)
        self._remove("*.partial", "state-*/*.partial")

    def check_space(self, needed: int, recipe: Recipe) -> None:
        free, own = shutil.disk_usage(self.path).free, self.find(recipe)
        if needed > free + sum(path.stat().st_size for path in (own.iterdir() if own else ())):
            raise DiskError(
                f"Saving this run's state takes {needed / 1e9:.3g} GB in {self.path.parent}, which "
                f"has {free / 1e9:.3g} GB free. Free some space, write elsewhere, or do without: "
                "--set engine.resume=false."
            )

    def close(self, complete: bool) -> None:
        """Removes only files of its own kinds."""
        self._remove("*.partial")
        if complete or not self.has_state:
            self._remove(
                self.preview.name, "state-*/*.partial", "state-*/*.damaged", "state-*/*.npz", "lock"
            )
            for folder in (*self.path.glob("state-*"), self.path):
                with suppress(OSError):
                    folder.rmdir()

    def _remove(self, *patterns: str) -> None:
        for path in [path for pattern in patterns for path in self.path.glob(pattern)]:
            with suppress(OSError):
                path.unlink()


def _recipe(pieces: list[Path]) -> Recipe | None:
    from flowgen.resume.archive import Damaged, read_recipe

    for path in pieces:
        with suppress(Damaged, FileNotFoundError):
            return read_recipe(path)
    return None
