"""Merges a model's defaults, a preset and the user's options, and checks the result once."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pydantic import BaseModel, ValidationError

from flowgen.cache.methods import METHODS
from flowgen.cache.policy import PolicySettings
from flowgen.errors import InputError
from flowgen.media.inputs import NAMES, Inputs
from flowgen.models.contract import Card
from flowgen.paths import PathLike, expand
from flowgen.settings import DEFAULT_POLICY
from flowgen.settings.follow import flatten, follow
from flowgen.settings.presets import Preset, find_preset
from flowgen.settings.problems import explain, flag, unknown_key
from flowgen.settings.schema import MAX_FRAMES, Settings
from flowgen.settings.story import first_frames, parse_spans


class Options(TypedDict, total=False):
    """The options of `flowgen generate` that shape the video. None leaves one at its default."""

    policy: str | None
    prompt_at: Mapping[Any, str] | Sequence[Any] | None  # {seconds: prompt}
    negative: str | None
    seed: int | None
    frames: int | None
    seconds: float | None
    width: int | None
    height: int | None
    fps: float | None
    steps: int | None
    guidance: float | None
    speedup: float | None
    lossless: bool | None
    image: PathLike | None
    end_image: PathLike | None
    video: PathLike | None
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


SECTIONS = ("sampler", "cache", "kv", "engine")
FLAGS = [flag(name) for name in Options.__annotations__ if name not in ("overrides", *SECTIONS)]


def resolve(
    card: Card[Any], prompt: str, options: Options, inputs: Inputs | None = None
) -> tuple[Settings, list[str]]:
    """The settings of a run, and warnings about them. Some follow the `inputs`, once opened."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if strange := given.keys() - Options.__annotations__.keys():
        raise InputError(unknown_key(min(strange), Options.__annotations__))
    overrides = {f"{s}.{key}": value for s in SECTIONS for key, value in given.pop(s, {}).items()}
    overrides |= given.pop("overrides", {})
    for key in ("kv.budget", "kv.bits"):
        value = given.pop(key.replace(".", "_"), None)
        if value is not None and str(overrides.setdefault(key, value)) != str(value):
            raise InputError(f"{flag(key)} and {key} are one setting. Give one of them.")
    given["prompt_at"] = parse_spans(given.get("prompt_at", ()))
    given |= {name: str(expand(given[name]).absolute()) for name in NAMES if name in given}
    seconds = given.pop("seconds", None)
    policy, preset = find_preset(card.presets, str(given.pop("policy", DEFAULT_POLICY)))

    method = str(preset.cache.get("method", "")).lower()
    if overrides.get("cache.method", method) != method:
        raise InputError(f"The preset sets cache.method. Use --policy {overrides['cache.method']}.")
    if method not in METHODS:
        raise InputError(f"cache.method must be one of {', '.join(METHODS)}, not {method!r}.")
    keys = _dotted_keys(card.settings_type, METHODS[method])
    choices = {key: own for key, own in card.cache_choices.items() if f"cache.{key}" in keys}
    tuned = {key: own[0] for key, own in choices.items()} | preset.cache | {"method": method}
    sections = {"sampler": dict(card.defaults.get("sampler", {})), "engine": {}}
    sections |= {"cache": dict(tuned), "kv": dict(preset.kv)}
    for key, value in overrides.items():
        if key not in keys:
            raise InputError(_misplaced(key, method, keys))
        section, _, name = key.partition(".")
        sections[section][name] = value

    if preset.speedup and "cache.threshold" not in overrides:
        given.setdefault("speedup", preset.speedup)
    warnings = _follow_signal(tuned, sections["cache"], {*overrides, *given})
    for key, own in choices.items():
        if (value := sections["cache"][key]) not in own:
            raise InputError(
                f"Policy {policy}: cache.{key} cannot be {value!r} on {card.name}. Use "
                f"{' or '.join(own)}."
            )
    try:
        cache = METHODS[method].model_validate(sections["cache"])
    except ValidationError as error:
        raise InputError(f"Policy {policy}: {explain(error, keys, 'cache.')}") from error
    if cache.predicts and "speedup" not in given:
        raise InputError(f"Policy {policy} plans for a cost. Give one, such as --speedup 3.")
    named = {"model": card.name, "policy": policy, "prompt": prompt, "cache": cache}
    try:
        settings = card.settings_type.model_validate(
            {**card.defaults, **given, **sections, **named}
        )
    except ValidationError as error:
        raise InputError(explain(error, [*keys, *FLAGS])) from error
    if seconds is not None:
        if "frames" in given:
            raise InputError("--frames and --seconds both set the length. Give one of them.")
        settings = settings.model_copy(update={"frames": _frames(seconds, settings.fps)})
    if settings.speedup is not None and not cache.reuses:
        raise InputError("--speedup needs a policy that reuses work, such as --policy motioncache.")
    if settings.speedup is not None and overrides.get("cache.threshold") not in (
        None,
        tuned.get("threshold"),
    ):
        raise InputError("--speedup chooses cache.threshold. Give one of them.")
    settings, followed = follow(card, settings, {*given, *overrides}, inputs or Inputs({}))
    warnings = followed + card.check(settings) + warnings
    if settings.prompt_at:
        first_frames(settings, card.chunk_frames(settings))
    return settings, warnings + _check_tuning(preset, settings, card)


def parse_value(key: str, text: str) -> Any:
    """Lists and null are JSON. Any other value stays text, which its setting's type converts."""
    if text != "null" and not text.startswith("["):
        return text
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{key} cannot be {text!r}: write a list as [1, 0.5].") from error


def _dotted_keys(settings: type[Settings], cache: type[PolicySettings]) -> list[str]:
    types = {name: field.annotation for name, field in settings.model_fields.items()}
    return [
        f"{section}.{name}"
        for section, kind in (types | {"cache": cache}).items()
        if isinstance(kind, type) and issubclass(kind, BaseModel)
        for name in kind.model_fields
    ]


def _misplaced(key: str, method: str, keys: list[str]) -> str:
    section, _, name = key.partition(".")
    owners = [other for other, kind in METHODS.items() if name in kind.model_fields]
    if section == "cache" and owners:
        return f"{key} has no effect on the policy {method}. It belongs to {', '.join(owners)}."
    return unknown_key(key, [*keys, *FLAGS])


def _follow_signal(tuned: dict[str, Any], cache: dict[str, Any], chosen: set[str]) -> list[str]:
    """A polynomial and a threshold mean something only with the signal they were tuned on."""
    if cache.get("signal") == tuned.get("signal"):
        return []
    if "cache.polynomial" not in chosen:
        cache["polynomial"] = None
    if chosen & {"cache.threshold", "speedup"}:
        return []
    return [
        "The preset's threshold and polynomial were tuned on another cache.signal. The polynomial "
        "is off unless you set one; choose a cache.threshold too."
    ]


def _frames(seconds: float, fps: float) -> int:
    frames = math.floor(seconds * fps + 0.5) if math.isfinite(seconds * fps) else 0
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(
            f"--seconds cannot be {seconds:g}: at {fps:g} fps it should be between "
            f"{1 / fps:.3g} and {MAX_FRAMES / fps:.0f}."
        )
    return frames


def _check_tuning(preset: Preset, settings: Settings, card: Card[Any]) -> list[str]:
    actual = flatten(settings) | {"parameters": card.parameters}
    if strange := [key for key in preset.tuned_for if key not in actual]:
        raise InputError(f"Under tuned_for in {settings.policy}: {unknown_key(strange[0], actual)}")
    apart = [
        f"{key}={tuned} (here {actual[key]})"
        for key, tuned in preset.tuned_for.items()
        if actual[key] != tuned
    ]
    # Steering makes up for a threshold, but not for the rest of a calibration.
    if not apart or not settings.cache.reuses or (settings.speedup and not preset.fitted_on):
        return []
    return [
        f"{settings.policy} was tuned for {', '.join(apart)}. Its speed and fidelity may differ; "
        "check against --policy none."
    ]
