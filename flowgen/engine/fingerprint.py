"""What tells one video from another, so that finished or saved work is used only for its own."""

import hashlib
from typing import Any

from flowgen.config.resolve import flatten
from flowgen.config.schema import Settings
from flowgen.io.inputs import InputFrames

Fingerprint = dict[str, Any]

# These may differ between two machines that make the same video.
PLACES = ("policy", "image", "end_image", "video", "max_memory", "engine")
WRITING = ("lossless", "keep_clip")  # they do not change the latents
UNASKED = "rounded_to_fit"  # a note that the planner chose `kv.bits`, not a part of the recipe


def settings_fingerprint(settings: Settings) -> Fingerprint:
    values = flatten(settings)
    if values["speedup"]:
        values.pop("cache.threshold", None)  # which steering replaces
    kept = {key: value for key, value in values.items() if key.partition(".")[0] not in PLACES}
    return kept | settings.engine.roundings


def latents_fingerprint(settings: Settings, given: InputFrames) -> Fingerprint:
    """What shapes the latents, as far as it is known before the model loads."""
    inputs = {
        name: None if frames is None else hashlib.sha256(frames.tobytes()).hexdigest()[:16]
        for name, frames in given._asdict().items()
    }
    return {
        key: value for key, value in settings_fingerprint(settings).items() if key not in WRITING
    } | inputs


def difference(wanted: Fingerprint, found: Fingerprint) -> str | None:
    """A key that only one side has is a setting of another release, or of another method."""
    for key, value in wanted.items():
        if key != UNASKED and found.get(key, value) != value:
            return f"it was made with {key}={found[key]!r:.60}, not {value!r:.60}"
    return None
