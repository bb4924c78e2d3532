"""The options that shape a video, as a user gives them, before any default is filled in."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from flowgen.config.schema import Defaults, Settings
from flowgen.config.validation import flag
from flowgen.errors import InputError
from flowgen.paths import PathLike

SECTIONS = ("sampler", "cache", "kv", "engine")
POLICY_KEYS = ("policy", "speedup", "cache")


class Options(TypedDict, total=False):
    """The options of `flowgen generate` that shape the video. None leaves one at its default."""

    policy: str | None
    prompt_at: Mapping[Any, str] | Sequence[Any] | None  # {seconds: prompt}
    negative: str | None
    seed: int | Literal["random"] | None
    frames: int | None
    seconds: float | None
    width: int | None
    height: int | None
    aspect: str | float | None  # "9:16", or "input"
    fps: float | None
    steps: int | None
    guidance: float | None
    speedup: float | None
    lossless: bool | None
    metadata: bool | None
    output_size: str | tuple[int, int] | None  # "1080x1920"
    output_fps: float | None
    image: Any  # a path, a PIL image or an array
    end_image: Any
    video: Any  # a path, or frames as an array or a list
    lora: Any  # one or a list of "FILE[:STRENGTH]" or (file, strength)
    checkpoint: PathLike | None
    text_encoder: PathLike | None
    vae: PathLike | None
    clip_matrix: str | None
    keep_clip: bool | None
    kv_budget: int | None
    kv_bits: int | None
    max_memory: float | None
    overrides: Mapping[str, Any] | None  # as `--set` gives them: {"cache.threshold": 0.2}
    # Whole sections, as a report's settings have them.
    sampler: Mapping[str, Any] | None
    cache: Mapping[str, Any] | None
    kv: Mapping[str, Any] | None
    engine: Mapping[str, Any] | None
    # The rest of a report's settings.
    model: str | None
    device: str | None
    dtype: str | None
    reused_frames: int | None
    shown_frames: int | None
    earlier_runs: Sequence[Mapping[str, Any]] | None
    draft_of: Mapping[str, Any] | None
    # These are flowgen's own, and say which defaults hold.
    defaults: Defaults | None
    compared_with: Sequence[str] | None  # policies that the default sampler must suit too
    from_record: bool | None  # the policy comes from a record, so no file of that name is read


HISTORY_KEYS = ("reused_frames", "shown_frames", "earlier_runs")  # which only --from sets
OWN_KEYS = ("defaults", "compared_with", "from_record")
SETS = {"seconds": ["frames"], "aspect": ["width", "height"]}  # options that are no settings
NOT_FLAGS = ("overrides", *SECTIONS, *HISTORY_KEYS, "draft_of", *OWN_KEYS)
FLAGS = [flag(name) for name in Options.__annotations__ if name not in NOT_FLAGS]


def parse_value(key: str, text: str) -> Any:
    """Parse a list or null as JSON. Other values stay text, for their setting's type to convert."""
    if text != "null" and not text.startswith("["):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{key} cannot be {text!r}: write a list as [1, 0.5].") from error


def section_of(key: str) -> str:
    """Return a dotted key's section, or any other key as it is."""
    return key.partition(".")[0]


def flat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set, with the settings of a section under their dotted keys."""
    flat = {key: value for key, value in options.items() if value is not None}
    for name in (*SECTIONS, "overrides"):
        if isinstance(flat.get(name), Mapping):
            prefix = "" if name == "overrides" else f"{name}."
            flat |= {prefix + key: value for key, value in flat.pop(name).items()}
    flat |= {
        f"kv.{name}": flat.pop(f"kv_{name}") for name in ("budget", "bits") if f"kv_{name}" in flat
    }
    return flat


def chosen_keys(options: Mapping[str, Any], settings: Settings) -> frozenset[str] | None:
    """Return the dotted keys of the settings that some options choose.

    A report's settings give every value, and so leave it unknown which of them were chosen.
    """
    given = flat_options(options)
    if all(f"sampler.{name}" in given for name, _ in settings.sampler):
        return None
    named = {key for name in given for key in SETS.get(name, [name])}
    keys = {key for key in named if section_of(key) in type(settings).model_fields}
    if (final := given.get("draft_of")) is not None:  # the draft's own policy only stands in
        keys = {key for key in keys if section_of(key) not in POLICY_KEYS} | {*final}
    return frozenset(keys - {"model", "draft_of", *HISTORY_KEYS, *OWN_KEYS})
