"""A recipe is all that a video depends on, so that stored work is never used for another video.

Saved state and a batch's reports hold their recipe, and compare it with `difference`. Stored
latents and a comparison's results are named by its `digest`.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from flowgen.caching.policy import POLICIES
from flowgen.config.migrations import without_removed
from flowgen.config.options import SECTIONS
from flowgen.config.resolve import flatten
from flowgen.config.schema import Affects, EngineSettings, Settings
from flowgen.models.base import MODELS

FlatRecipe = dict[str, Any]  # by dotted key, as it is stored

# Saved state also notes these two, which are never compared.
PLANNER_CHOSE_BITS = "rounded_to_fit"
DEFAULTS = "defaults"
# Keys with these prefixes are compared only where both sides have them. A batch that began before
# its download has no values of the checkpoint, and older work has no contents.
CHECKPOINT, CONTENTS = "checkpoint.", "contents."
CONTENT_NAMES = {
    "lora": "a LoRA's file or its adapter_config.json",
    "configs": "a config or the tokenizer of the given weights",
    "policy": "the code of the policy's package",
    "model": "the code of the model's package",
    "eviction": "the code of the eviction rule's package",
    "kernel": "the code of the attention kernel's package",
    "begun_with": "a setting that no longer exists",
}


@dataclass(frozen=True)
class Recipe:
    settings: Settings
    inputs: Mapping[str, str | None]  # a hash of each picture and clip
    files: Mapping[str, Any]  # the name and hash of each file of weights that the user gave
    contents: Mapping[str, str]  # a hash of each of `CONTENT_NAMES` that the video has
    more: Mapping[str, Any] = field(default_factory=dict)  # what only one store knows

    def adding(self, **more: Any) -> Self:
        return replace(self, more={**self.more, **more})

    @property
    def sources(self) -> FlatRecipe:
        """All but the settings. A run without LoRAs, parts or reused latents has no such keys."""
        settings, files = self.settings, self.files
        found = {key: files[key]["hash"] for key in ("text_encoder", "vae") if key in files}
        if settings.lora:
            pairs = zip(files["lora"], settings.lora, strict=True)
            found["lora"] = [[file["hash"], lora.strength] for file, lora in pairs]
        if settings.earlier_runs:
            found["earlier_latents"] = settings.earlier_runs[-1].latents
        contents = {CONTENTS + name: value for name, value in self.contents.items()}
        return {**self.inputs, **found, **self.more, **contents}

    @property
    def of_latents(self) -> FlatRecipe:
        return settings_values(self.settings, Affects.LATENTS) | self.sources

    @property
    def of_file(self) -> FlatRecipe:
        return settings_values(self.settings, Affects.LATENTS, Affects.FILE) | self.sources

    @property
    def of_measurements(self) -> FlatRecipe:
        """All that a video's latents and the time to make them depend on."""
        engine = self.settings.engine
        timed = engine.affecting(Affects.ROUNDING, Affects.SPEED)
        return self.of_latents | {f"engine.{name}": getattr(engine, name) for name in timed}

    def latents_name(self, device_type: str, dtype: str) -> str:
        weights = self.files.get("checkpoint", {}).get("hash")
        return digest(self.of_latents | {"weights": weights, "on": [device_type, dtype]})

    def changed_contents(self, earlier: Mapping[str, str]) -> list[str]:
        """Return the names of the contents that an earlier run recorded otherwise."""
        return [name for name, now in self.contents.items() if earlier.get(name, now) != now]


def settings_values(settings: Settings, *effects: Affects) -> FlatRecipe:
    """Return the settings that have one of these effects, and the engine's lossy options."""
    values, names = flatten(settings), settings.affecting(*effects)
    if values["speedup"]:
        values.pop("cache.threshold", None)  # which steering replaces
    kept = {key: value for key, value in values.items() if key.partition(".")[0] in names}
    return kept | settings.engine.lossy_options


def canonical_json(content: Mapping[str, Any]) -> str:
    """Return the same text for equal content, whatever its order and whether 8 is 8.0."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(content), parse_float=number), sort_keys=True)


def digest(recipe: FlatRecipe) -> str:
    """Name stored work. Defaults are left out, so that a release's new settings rename nothing."""

    def is_default(key: str) -> bool:
        with suppress(KeyError):
            return bool(recipe[key] == _assumed(key, recipe)) and key != "cache.method"
        return recipe[key] is None

    kept = {key: value for key, value in recipe.items() if not is_default(key)}
    return hashlib.sha256(canonical_json(kept).encode()).hexdigest()[:32]


def difference(wanted: FlatRecipe, found: FlatRecipe) -> str | None:
    """Describe the first way in which stored work differs from the video that is wanted.

    A setting that `found` lacks has its default, so a new setting's default must do what the
    releases without it did. Until `wanted` has its `weights`, the model's keys are passed over.
    """
    found = without_removed(found)
    for key in sorted(wanted | found, key=lambda key: key.startswith(CONTENTS)):
        optional = key.startswith((CHECKPOINT, CONTENTS)) and (key in wanted) != (key in found)
        if optional or key in (PLANNER_CHOSE_BITS, DEFAULTS):
            continue
        if key == "metadata" and wanted.get(key) is None:  # the user has not said what it must be
            continue
        if key not in wanted:
            if "weights" in wanted or "." in key:
                return f"it was made with {key}={found[key]!r:.60}, which this run does not have"
            continue
        try:
            value = found[key] if key in found else _assumed(key, wanted)
        except KeyError:
            return f"it does not record its {key}"
        if value != wanted[key] and key.startswith(CONTENTS):
            return f"{CONTENT_NAMES[key.removeprefix(CONTENTS)]} has changed"
        if value != wanted[key]:
            return f"it was made with {key}={value!r:.60}, not {wanted[key]!r:.60}"
    return None


def _assumed(key: str, wanted: FlatRecipe) -> Any:
    """Return the value of a setting in work that does not record it, or raise `KeyError`."""
    if key in (lossy := EngineSettings().lossy_options):
        return lossy[key]
    section, _, name = key.rpartition(".")
    owner: Any = MODELS[wanted["model"]].settings_type
    if section == "cache":
        owner = POLICIES[wanted["cache.method"]]
    elif section and section in SECTIONS:
        owner = owner.model_fields[section].annotation
    elif section:
        raise KeyError(key)
    if (declared := owner.model_fields[name]).is_required():
        raise KeyError(key)
    return declared.get_default(call_default_factory=True)
