"""Merges a model's defaults, a preset and the user's options, and checks the result once."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Set
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from pydantic import BaseModel, ValidationError

from flowgen.config import DEFAULT_POLICY
from flowgen.config.migrations import (
    REMOVED,
    former_policy,
    former_settings,
    removal_note,
    removed_settings,
    without_removed,
)
from flowgen.config.options import FLAGS, OWN_KEYS, SECTIONS, Options
from flowgen.config.other_tools import advice_for_keyword
from flowgen.config.parts import PART_KEYS, parse_loras
from flowgen.config.presets import Preset, is_named
from flowgen.config.schema import (
    INPUT_KEYS,
    MAX_FRAMES,
    CacheSettings,
    Settings,
    size_for,
)
from flowgen.config.timed_prompts import first_frames, parse_spans
from flowgen.config.unused import check_few_steps, check_unused, unused_settings
from flowgen.config.validation import explain, flag, unknown_key
from flowgen.errors import InputError, Note
from flowgen.paths import expand
from flowgen.registry import Registry


class Constraint(NamedTuple):
    """A value that one setting forces on another. A different value from the user is an error."""

    key: str  # dotted, as for `--set`
    value: Any
    cause: str
    quiet: bool = False  # no warning, since this is the documented meaning of `cause`


class ModelSchema(Protocol):
    """The part of `ModelSpec` that resolving needs."""

    settings_type: ClassVar[type[Settings]]
    cache_choices: ClassVar[Mapping[str, tuple[str, ...]]]
    lean_settings: ClassVar[Mapping[str, Any]]
    no_step_cache: ClassVar[str | None]

    @property
    def name(self) -> str: ...
    @property
    def defaults(self) -> Mapping[str, Any]: ...
    @property
    def presets(self) -> str | Path: ...
    @property
    def parameters(self) -> int: ...
    def preset(self, policy: str) -> tuple[str, Preset]: ...
    def constraints(
        self, settings: Any, chosen: Set[str], clip_length: int | None
    ) -> Iterator[Constraint]: ...
    def default_policy(self, given: Mapping[str, Any]) -> tuple[str, str] | None: ...
    def default_settings(self, given: Mapping[str, Any], per_chunk: bool) -> dict[str, Any]: ...
    def tuned_for(self, settings: Any) -> dict[str, Any]: ...
    def warnings(self, settings: Any) -> list[str]: ...
    def unused(self, settings: Any) -> Iterator[tuple[str, str]]: ...
    def chunk_frames(self, settings: Any) -> list[range]: ...


class OpenedInputs(Protocol):
    """The part of `Inputs` that resolving needs."""

    @property
    def sizes(self) -> dict[str, tuple[int, int]]: ...
    @property
    def clip_matrix(self) -> str: ...
    def clip_length(self, fps: float) -> int | None: ...


def resolve(
    spec: ModelSchema,
    policies: Registry[Any],
    prompt: str,
    options: Options,
    inputs: OpenedInputs | None = None,
) -> tuple[Settings, list[str]]:
    """Return a run's settings and warnings. Some settings depend on the opened `inputs`."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if unknown := given.keys() - Options.__annotations__.keys():
        raise InputError(" ".join(map(_explain_bad_keyword, sorted(unknown))))
    given = {name: value for name, value in given.items() if name not in ("device", "dtype")}
    for name in given.keys() & {"overrides", *SECTIONS}:
        if not isinstance(given[name], Mapping):
            example = 'overrides={"sampler.shift": 5}'
            raise InputError(
                f"{name} takes a dict of settings, not {given[name]!r:.40}: {example}."
            )
    overrides = {f"{s}.{key}": value for s in SECTIONS for key, value in given.pop(s, {}).items()}
    migrated = removal_note("The earlier run", removed_settings(overrides))  # a report's sections
    overrides = without_removed(overrides)
    overrides |= given.pop("overrides", {})
    for key in ("kv.budget", "kv.bits"):
        value = given.pop(key.replace(".", "_"), None)
        if value is not None and str(overrides.setdefault(key, value)) != str(value):
            raise InputError(f"{flag(key)} and {key} are one setting. Give one of them.")
    given["prompt_at"] = parse_spans(given.get("prompt_at", ()))
    given["lora"] = parse_loras(given.get("lora"))
    paths = (name for name in (*INPUT_KEYS, *PART_KEYS) if name in given)
    given |= {name: str(expand(given[name]).absolute()) for name in paths}
    seconds, aspect = given.pop("seconds", None), given.pop("aspect", None)
    compared = [spec.preset(p)[1] for p in given.pop("compared_with", ())]
    policy, preset, substituted = _policy(spec, policies, given | overrides)
    given.pop("policy", None)
    given.pop("from_record", None)

    method = preset.method
    migrated += removal_note(policy, removed_settings(preset.cache, "cache."))
    preset = preset.model_copy(update={"cache": without_removed(preset.cache, "cache.")})
    if overrides.get("cache.method", method) != method:
        raise InputError(f"The preset sets cache.method. Use --policy {overrides['cache.method']}.")
    if method not in policies:
        raise InputError(f"cache.method must be one of {', '.join(policies)}, not {method!r}.")
    keys = _dotted_keys(spec.settings_type, policies[method])
    fields = policies[method].model_fields
    choices = {key: own for key, own in spec.cache_choices.items() if key in fields}
    # The policy's own default holds where the model has it, and otherwise the model's first choice.
    usual = {key: fields[key].default for key in choices}
    tuned = {key: usual[key] if usual[key] in own else own[0] for key, own in choices.items()}
    tuned |= preset.cache | {"method": method}
    sections = {"sampler": dict(spec.defaults.get("sampler", {})), "engine": {}}
    sections |= {"cache": dict(tuned), "kv": dict(preset.kv)}
    for key, value in overrides.items():
        if key not in keys:
            raise InputError(_explain_bad_key(key, method, keys, policies))
        section, _, name = key.partition(".")
        sections[section][name] = value

    asked = "speedup" in given
    if preset.speedup and "cache.threshold" not in overrides:
        given.setdefault("speedup", preset.speedup)
    warnings = _check_signal(tuned, sections["cache"], {*overrides, *given})
    for key, own in choices.items():
        if (value := sections["cache"][key]) not in own:
            raise InputError(
                f"Policy {policy}: cache.{key} cannot be {value!r} on {spec.name}. Use "
                f"{' or '.join(own)}."
            )
    try:
        cache = policies[method].model_validate(sections["cache"])
    except ValidationError as error:
        raise InputError(f"Policy {policy}: {explain(error, keys, 'cache.')}") from error
    if spec.no_step_cache and (cache.reuses or asked):
        raise InputError(spec.no_step_cache)
    _check_declarations(cache, spec)
    if cache.reuses and not cache.takes_speedup:
        if asked:
            raise InputError(f"Policy {policy} {fixed_cost(cache)}. Leave out --speedup.")
        given.pop("speedup", None)
    elif cache.needs_speedup and "speedup" not in given:
        raise InputError(f"Policy {policy} plans for a cost. Give one, such as --speedup 3.")
    methods = [policies[each.method] for each in (preset, *compared) if each.method in policies]
    chosen = given | {f"{s}.{k}": v for s in ("cache", "kv") for k, v in sections[s].items()}
    implied = _implied(spec, chosen | overrides, any(each.per_chunk for each in methods), inputs)
    named = {"model": spec.name, "policy": policy, "prompt": prompt, "cache": cache}
    for key, value in implied.items():
        section, _, name = key.rpartition(".")
        if key not in given and key not in overrides and (not section or key in keys):
            (sections[section] if section else named)[name] = value
    try:
        settings = spec.settings_type.model_validate(
            {**spec.defaults, **given, **sections, **named}
        )
    except ValidationError as error:
        raise InputError(explain(error, [*keys, *FLAGS])) from error
    cache.check(settings.steps)
    if seconds is not None:
        if "frames" in given:
            raise InputError("--frames and --seconds both set the length. Give one of them.")
        settings = settings.model_copy(update={"frames": _frames(seconds, settings.fps)})
    if settings.speedup is not None and not cache.reuses:
        raise InputError("--speedup needs a policy that reuses work, such as --policy motioncache.")
    threshold = overrides.get("cache.threshold")
    changed = threshold not in (None, tuned.get("threshold")) and "cache.method" not in overrides
    if settings.speedup is not None and changed:  # a report's settings have both
        raise InputError("--speedup chooses cache.threshold. Give one of them.")
    user_set = {*given, *overrides}
    if aspect is not None:
        settings = _with_aspect(settings, aspect, user_set, inputs)
        user_set |= {"width", "height"}
    settings, adjusted = _apply_constraints(spec, settings, user_set, inputs)
    warnings = migrated + substituted + adjusted + spec.warnings(settings) + warnings
    warnings += check_few_steps(settings)
    unused = [*unused_settings(settings), *spec.unused(settings)]
    usual = _usual(spec, settings, tuned, preset) | implied
    warnings += check_unused(unused, flatten(settings), usual)
    if settings.prompt_at:
        first_frames(settings, spec.chunk_frames(settings))
    return settings, warnings + _check_tuning(preset, settings, spec)


def _policy(
    spec: ModelSchema, policies: Registry[Any], given: Mapping[str, Any]
) -> tuple[str, Preset, list[str]]:
    """Return the policy's name and preset, and any note on why it stands in for the default."""
    if "policy" not in given and given.get("defaults") == "former":
        return *spec.preset(former_policy(given)), []
    if "policy" not in given and spec.no_step_cache:
        return *spec.preset("none"), []
    lean = spec.lean_settings if given.get("defaults") == "lean" else {}
    if "policy" not in given and (other := spec.default_policy({**lean, **given})):
        name, preset = spec.preset(other[0])
        if _takes(policies[preset.method], given):  # or the options are meant for the default
            return name, preset, [Note(other[1])] if other[1] and not lean else []
    name = str(given.get("policy", DEFAULT_POLICY))
    # A report's settings hold every value of a preset file, which need not be there any more.
    if not is_named(spec.presets, policies, name) and "policy" in given:
        whole = "cache.method" in given
        if given.get("from_record") and not whole:
            raise InputError(f"The record has no settings for the policy {name!r}. Give --policy.")
        if whole and (given.get("from_record") or not expand(name).is_file()):
            return name, Preset(cache={"method": given["cache.method"]}), []
    return *spec.preset(name), []


def fixed_cost(cache: CacheSettings) -> str:
    """Say why a policy that reuses work takes no `--speedup`."""
    if getattr(cache, "steps", None):
        return "lists its steps in cache.steps"
    return "has neither a threshold nor a planner"


def _takes(cache: type[CacheSettings], given: Mapping[str, Any]) -> bool:
    """Return whether a policy has every `cache.` setting that is given, and any `--speedup`."""
    names = {key.removeprefix("cache.") for key in given if key.startswith("cache.")}
    if "speedup" in given:
        names.add("threshold")
    return names <= cache.model_fields.keys()


def _implied(
    spec: ModelSchema, given: Mapping[str, Any], per_chunk: bool, inputs: OpenedInputs | None
) -> dict[str, Any]:
    """Return by dotted key the defaults that depend on the inputs and on the policy."""
    if given.get("defaults") == "former":
        return former_settings(given)
    implied = spec.default_settings(given, per_chunk)
    if inputs:
        implied["clip_matrix"] = inputs.clip_matrix
    if given.get("defaults") == "lean":
        implied |= spec.lean_settings
    return implied


def _with_aspect(
    settings: Settings, aspect: Any, user_set: Set[str], inputs: OpenedInputs | None
) -> Settings:
    if {"width", "height"} <= user_set:
        raise InputError("--width and --height leave --aspect nothing to set. Leave one out.")
    if (ratio := _ratio(aspect)) is None:
        if not user_set & {*INPUT_KEYS}:
            raise InputError("--aspect input needs --image, --end-image or --video.")
        if not inputs:  # they are opened after this first check
            return settings
        width, height = next(iter(inputs.sizes.values()))
        ratio = width / height
    fixed = {name: getattr(settings, name) for name in ("width", "height") if name in user_set}
    width, height = size_for(ratio, settings.width * settings.height, **fixed)
    return settings.model_copy(update={"width": width, "height": height})


def _ratio(aspect: Any) -> float | None:
    """Parse `9:16`, `9x16`, `9/16` or a number as width over height. `input` gives None."""
    if (text := str(aspect).strip().lower().replace(",", ".")) == "input":
        return None
    text = re.sub(r"(:\d\d):00$", r"\1", text)  # a spreadsheet takes 9:16 for a time of day
    sides = re.fullmatch(r"(\d+\.?\d*)(?: *[:x/\u00d7] *(\d+\.?\d*))?", text)
    if not sides or not float(sides[2] or 1) / 8 <= float(sides[1]) <= 8 * float(sides[2] or 1) > 0:
        raise InputError(
            f"--aspect cannot be {aspect!r:.40}. Give the width first, as in 9:16, from 1:8 to "
            "8:1, or `input`."
        )
    return float(sides[1]) / float(sides[2] or 1)


def _dotted_keys(settings: type[Settings], cache: type[CacheSettings]) -> list[str]:
    types = {name: field.annotation for name, field in settings.model_fields.items()}
    return [
        f"{section}.{name}"
        for section, kind in (types | {"cache": cache}).items()
        if isinstance(kind, type) and issubclass(kind, BaseModel)
        for name in kind.model_fields
    ]


def _explain_bad_keyword(name: str) -> str:
    if advice := advice_for_keyword(name):
        return f"There is no setting {name}. {advice}"
    return unknown_key(name, [key for key in Options.__annotations__ if key not in OWN_KEYS])


def _explain_bad_key(key: str, method: str, keys: list[str], policies: Registry[Any]) -> str:
    if key in REMOVED:
        return f"{key} no longer exists. Leave it out; work that was begun with it still resumes."
    section, _, name = key.partition(".")
    owners = [other for other in policies.built_in if name in policies[other].model_fields]
    if section == "cache" and owners:
        return f"{key} has no effect on the policy {method}. It belongs to {', '.join(owners)}."
    return unknown_key(key, [*keys, *FLAGS])


def _check_declarations(cache: CacheSettings, spec: ModelSchema) -> None:
    """Refuse a policy whose properties ask for something that the model cannot give."""
    if cache.probe_layers and not (cache.per_chunk and cache.sees_model):
        raise InputError(
            f"The policy {cache.method} probes, so it must declare `per_chunk` and `sees_model`."
        )
    declared = {
        "signal": cache.signal_source,
        "motion_source": cache.motion_signal,
        "residual": cache.residual_kind,
    }
    for key, value in declared.items():
        if value is not None and value not in (own := spec.cache_choices.get(key, ())):
            raise InputError(
                f"The policy {cache.method} needs the {key} {value!r}, and {spec.name} has "
                f"{' or '.join(own) or 'none'}. Use another policy or model."
            )


def _check_signal(tuned: dict[str, Any], cache: dict[str, Any], user_set: set[str]) -> list[str]:
    """If the signal was changed, drop the preset's polynomial and warn about its threshold."""
    if cache.get("signal") == tuned.get("signal"):
        return []
    if "cache.polynomial" not in user_set:
        cache.pop("polynomial", None)
    if user_set & {"cache.threshold", "speedup"}:
        return []
    return [
        "The preset's threshold and polynomial were tuned on another cache.signal. The polynomial "
        "is off unless you set one; choose a cache.threshold too."
    ]


def _frames(seconds: float, fps: float) -> int:
    if not isinstance(seconds, Real):
        raise InputError(f"--seconds cannot be {seconds!r:.40}: it should be a number.")
    frames = math.floor(seconds * fps + 0.5) if math.isfinite(seconds * fps) else 0
    if not 1 <= frames <= MAX_FRAMES:
        raise InputError(
            f"--seconds cannot be {seconds:g}: at {fps:g} fps it should be between "
            f"{1 / fps:.3g} and {MAX_FRAMES / fps:.0f}."
        )
    return frames


def _usual(
    spec: ModelSchema, settings: Settings, cache: Mapping[str, Any], preset: Preset
) -> dict[str, Any]:
    """Return the values that the settings have if the user gives none, by their dotted keys."""
    usual = {"clip_matrix": Settings.model_fields["clip_matrix"].default, **spec.defaults}
    chosen = {"sampler": usual.get("sampler", {}), "cache": cache, "kv": preset.kv, "engine": {}}
    for section, values in chosen.items():
        for name, field in type(getattr(settings, section)).model_fields.items():
            usual[f"{section}.{name}"] = values.get(name, field.default)
    return usual


def _check_tuning(preset: Preset, settings: Settings, spec: ModelSchema) -> list[str]:
    actual = flatten(settings) | {"parameters": spec.parameters}
    if unknown := [key for key in preset.tuned_for if key not in actual]:
        raise InputError(f"Under tuned_for in {settings.policy}: {unknown_key(unknown[0], actual)}")
    diffs = [
        f"{key}={tuned} (here {actual[key]})"
        for key, tuned in (preset.tuned_for | spec.tuned_for(settings)).items()
        if actual[key] != tuned
    ]
    # --speedup replaces a mistuned threshold, but not the rest of a calibration.
    if not diffs or not settings.cache.reuses or (settings.speedup and not preset.fitted_on):
        return []
    return [
        f"{settings.policy} was tuned for {', '.join(diffs)}. Its speed and fidelity may differ; "
        "check against --policy none."
    ]


def flatten(settings: Settings) -> dict[str, Any]:
    """Return every setting by its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in settings.model_dump().items():
        inner = value.items() if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}.{name}": v for name, v in inner}
    return flat


def _apply_constraints(
    spec: ModelSchema, settings: Settings, user_set: Set[str], inputs: OpenedInputs | None
) -> tuple[Settings, list[str]]:
    """Apply the model's and inputs' constraints. A clash with a key in `user_set` is refused."""
    if settings.keep_clip and settings.video is None:
        raise InputError("--keep-clip needs a clip to keep. Give one with --video.")
    length, before = inputs.clip_length(settings.fps) if inputs else None, flatten(settings)
    changes: dict[str, list[str]] = {}
    for constraint in [
        *_orientation(settings, user_set, inputs),
        *spec.constraints(settings, user_set, length),
    ]:
        if before[constraint.key] == constraint.value:
            continue
        wanted = _assignment(constraint.key, constraint.value)
        if constraint.key in user_set:
            raise InputError(
                f"{constraint.cause} needs {wanted}, but you set "
                f"{_assignment(constraint.key, before[constraint.key])}. Leave that out, and it "
                "will follow."
            )
        settings = settings.changed(constraint.key, constraint.value)
        if not constraint.quiet:
            changes.setdefault(constraint.cause, []).append(wanted)
    if length is not None and length < settings.clip_frames:
        raise InputError(
            f"--video is {length} frames long at {settings.fps:g} fps, and {spec.name} continues "
            f"from the last {settings.clip_frames}. Give a longer clip, or its last frame as "
            "--image."
        )
    return settings, [Note(f"{cause} sets {', '.join(made)}.") for cause, made in changes.items()]


def _orientation(
    settings: Settings, user_set: Set[str], inputs: OpenedInputs | None
) -> Iterator[Constraint]:
    if inputs and inputs.sizes and not {"width", "height"} & user_set:
        width, height = next(iter(inputs.sizes.values()))
        if (width - height) * (settings.width - settings.height) < 0:
            cause = f"A {'portrait' if height > width else 'landscape'} input"
            yield Constraint("width", settings.height, cause)
            yield Constraint("height", settings.width, cause)


def _assignment(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"
