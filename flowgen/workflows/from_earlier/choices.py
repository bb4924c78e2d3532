"""Tells which of an earlier run's values hold under new options, and which follow those."""

from typing import Any

from flowgen.config import DEFAULT_POLICY
from flowgen.config.migrations import former_policy, former_settings
from flowgen.config.options import section_of
from flowgen.config.resolve import flatten
from flowgen.config.schema import INPUT_KEYS, EngineSettings, Settings
from flowgen.models.base import ModelSpec

Values = dict[str, Any]  # by dotted key
NOT_OPTIONS = ("model", "prompt", "device", "dtype", "reused_frames", "earlier_runs")


def ways_to_follow(
    spec: ModelSpec[Any], old: Settings, chosen: set[str], starts_otherwise: bool
) -> list[set[str]]:
    """Return growing sets of a run's keys, whose values are to follow new options as defaults do.

    A run with the same start keeps its sampler if it can. If nothing else works, even the choices
    that equal a default give way.
    """

    def unchosen(keys: set[str]) -> set[str]:
        following = {*depending_on_inputs(spec, old), "clip_matrix"}
        if starts_otherwise and "policy" not in keys and old.draft_of is None:
            following |= {key for key in flatten(old) if section_of(key) in ("policy", "cache")}
        return following - keys

    last = unchosen(chosen & guessed_choices(spec, old)) | _at_their_defaults(spec, old)
    return [unchosen(chosen), last] if starts_otherwise else [set(), unchosen(chosen), last]


def own_values(spec: ModelSpec[Any], old: Settings, chosen: set[str]) -> Values:
    """Return a run's settings by dotted key.

    Those that followed from others, and would again, are left out so that they follow a change too.
    """
    left_out = (*NOT_OPTIONS, "draft_of")
    values = {k: v for k, v in flatten(old).items() if section_of(k) not in left_out}
    for key in _at_their_defaults(spec, old) - chosen:
        del values[key]
    return values | {"prompt": old.prompt, "draft_of": old.draft_of}


def _at_their_defaults(spec: ModelSpec[Any], old: Settings) -> set[str]:
    """Return the `sampler.`, `engine.` and `kv.` keys with the value that they get if left out."""
    own_kv = spec.preset(old.policy)[1].kv if spec.has_preset(old.policy) else None
    sampler = type(old.sampler)(**spec.defaults.get("sampler", {}))
    plain = old.model_copy(update={"sampler": sampler, "engine": EngineSettings()})
    usual = flatten(plain) | {c.key: c.value for c in spec.constraints(plain, {"guidance"}, None)}
    usual |= {f"kv.{key}": value for key, value in type(old.kv)(**own_kv or {})}
    sections = ("sampler.", "engine.", *([] if own_kv is None else ["kv."]))
    return {k for k, v in flatten(old).items() if k.startswith(sections) and v == usual[k]}


def depending_on_inputs(spec: ModelSpec[Any], old: Settings) -> Values:
    """Return a run's values whose defaults depend on its inputs.

    It keeps them, whatever the defaults are now, unless other inputs or options need other ones.
    """
    values, usual = flatten(old), spec.default_settings(_inputs(old), per_chunk=False)
    return {key: values[key] for key in (*usual, *spec.lean_settings)}


def guessed_choices(spec: ModelSpec[Any], old: Settings) -> set[str]:
    """Return the keys that have no default's value, for a record that does not name its choices."""
    values, inputs = flatten(old), _inputs(old)
    other = spec.default_policy(inputs)
    default = other[0] if other else DEFAULT_POLICY
    if old.draft_of is not None:
        values["policy"] = old.draft_of.get("policy", default)
    defaults = [
        spec.default_settings(inputs, per_chunk=False),
        spec.lean_settings,
        former_settings(inputs),
        {"policy": former_policy(inputs)},
        {"policy": default, "steps": spec.defaults["steps"]},
    ]
    usual = {key for each in defaults for key in each if values.get(key) == each[key]}
    return {"policy", *depending_on_inputs(spec, old)} - usual - _at_their_defaults(spec, old)


def _inputs(settings: Settings) -> Values:
    return settings.model_dump(include={*INPUT_KEYS}, exclude_none=True)
