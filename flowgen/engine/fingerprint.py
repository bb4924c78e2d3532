"""A fingerprint identifies a video, so that finished or saved work is never used for another."""

import hashlib
from typing import Any

from flowgen.config.resolve import flatten
from flowgen.config.schema import Settings
from flowgen.io.inputs import InputFrames

Fingerprint = dict[str, Any]

# These may differ between two machines that make the same video.
LOCAL_KEYS = ("policy", "image", "end_image", "video", "max_memory", "engine")
OUTPUT_KEYS = ("lossless", "keep_clip")  # they do not change the latents
PLANNER_CHOSE_BITS = (
    "rounded_to_fit"  # notes that the planner chose `kv.bits`; it is never compared
)


def settings_fingerprint(settings: Settings) -> Fingerprint:
    values = flatten(settings)
    if values["speedup"]:
        values.pop("cache.threshold", None)  # which steering replaces
    kept = {key: value for key, value in values.items() if key.partition(".")[0] not in LOCAL_KEYS}
    return kept | settings.engine.lossy_options


def latents_fingerprint(settings: Settings, given: InputFrames) -> Fingerprint:
    """Return all that determines the latents, as far as it is known before the model loads."""
    inputs = {
        name: None if frames is None else hashlib.sha256(frames.tobytes()).hexdigest()[:16]
        for name, frames in given._asdict().items()
    }
    values = settings_fingerprint(settings)
    return {key: value for key, value in values.items() if key not in OUTPUT_KEYS} | inputs


def difference(wanted: Fingerprint, found: Fingerprint) -> str | None:
    """Describe the first mismatch, ignoring keys that only another release or policy has."""
    for key, value in wanted.items():
        if key != PLANNER_CHOSE_BITS and found.get(key, value) != value:
            return f"it was made with {key}={found[key]!r:.60}, not {value!r:.60}"
    return None
