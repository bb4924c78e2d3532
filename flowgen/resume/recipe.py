"""What tells one video from another, so that finished or saved work is used only for its own."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flowgen.models.contract import Given
from flowgen.settings.follow import flatten
from flowgen.settings.schema import Settings

Recipe = dict[str, Any]

# These may differ between two machines that make the same video.
PLACES = ("policy", "image", "end_image", "video", "max_memory", "engine")
WRITING = ("lossless", "keep_clip")  # they do not change the latents
UNASKED = "rounded_to_fit"  # a note that the planner chose `kv.bits`, not a part of the recipe
SMALL = 100_000_000  # bytes; a larger file of weights is not read whole, which would take minutes
BLOCKS, BLOCK = 64, 4096


def shaping(settings: Settings) -> Recipe:
    values = flatten(settings)
    if values["speedup"]:
        values.pop("cache.threshold", None)  # which steering replaces
    kept = {key: value for key, value in values.items() if key.partition(".")[0] not in PLACES}
    return kept | settings.engine.roundings


def sampling(settings: Settings, given: Given) -> Recipe:
    """What shapes the latents, as far as it is known before the model loads."""
    inputs = {
        name: None if frames is None else hashlib.sha256(frames.tobytes()).hexdigest()[:16]
        for name, frames in given._asdict().items()
    }
    return {key: value for key, value in shaping(settings).items() if key not in WRITING} | inputs


def difference(wanted: Recipe, found: Recipe) -> str | None:
    """A key that only one side has is a setting of another release, or of another method."""
    for key, value in wanted.items():
        if key != UNASKED and found.get(key, value) != value:
            return f"it was made with {key}={found[key]!r:.60}, not {value!r:.60}"
    return None


def content_mark(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def weights_mark(paths: Iterable[Path], dated: bool = False) -> str:
    """`dated` also tells apart large files that differ only between the blocks that are read."""
    digest = hashlib.sha256()
    for path in paths:
        if (facts := path.stat()).st_size <= SMALL:
            digest.update(content_mark(path).encode())
            continue
        digest.update(repr((facts.st_size, dated and int(facts.st_mtime))).encode())
        with path.open("rb") as file:
            for block in range(BLOCKS):
                file.seek(facts.st_size * block // BLOCKS)
                digest.update(file.read(BLOCK))
    return digest.hexdigest()[:16]
