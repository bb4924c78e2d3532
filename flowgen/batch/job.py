"""One video of a batch, and the record that tells whether a finished video is that one."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from flowgen.settings.follow import flatten
from flowgen.settings.schema import Settings

# These may differ between two machines that make the same video.
PLACES = ("policy", "image", "end_image", "video", "engine.attention")
BLOCKS, BLOCK = 64, 4096  # of a file of weights that are read to tell it from others


class Variant(NamedTuple):
    """What the jobs share that differ only in their texts and seeds."""

    settings: Settings
    skipped: int  # frames at the start that are left out of the file
    marks: dict[str, Any]  # what else shapes the video: the weights, the dtype, the inputs' content
    pflops: dict[str, float | None]  # as forecast
    warnings: list[str]


class Job(NamedTuple):
    line: int
    name: str
    prompt: str
    negative: str
    seed: int
    variant: Variant

    @property
    def settings(self) -> Settings:
        own = {"prompt": self.prompt, "negative": self.negative, "seed": self.seed}
        return self.variant.settings.model_copy(update=own)

    @property
    def recipe(self) -> dict[str, Any]:
        values = flatten(self.settings)
        if values["speedup"]:
            values.pop("cache.threshold", None)  # which steering replaces
        shaping = {key: value for key, value in values.items() if key not in PLACES}
        return shaping | self.variant.marks | {"skipped_frames": self.variant.skipped}

    def difference(self, recipe: dict[str, Any]) -> str | None:
        """A key that only one side has is a setting of another release, or of another method."""
        for key, value in self.recipe.items():
            if recipe.get(key, value) != value:
                return f"it was made with {key}={recipe[key]!r:.60}, not {value!r:.60}"
        return None


def content_mark(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def weights_mark(paths: Iterable[Path]) -> str:
    """From blocks spread over each file, since reading tens of gigabytes would take minutes."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(BLOCKS):
                file.seek(size * block // BLOCKS)
                digest.update(file.read(BLOCK))
    return digest.hexdigest()[:16]
