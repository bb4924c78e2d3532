"""Builds an earlier run's request again from its record, with some options changed."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

from flowgen.config.options import (
    POLICY_KEYS,
    SECTIONS,
    Options,
    chosen_keys,
    flat_options,
    section_of,
)
from flowgen.config.parts import PART_KEYS
from flowgen.config.resolve import flatten
from flowgen.config.schema import (
    FILE_KEYS,
    INPUT_KEYS,
    Affects,
    EarlierRun,
    EngineSettings,
    Settings,
)
from flowgen.config.timed_prompts import spans_within
from flowgen.engine.recipe import CONTENTS, settings_values
from flowgen.engine.request import Request
from flowgen.errors import InputError
from flowgen.io.files import name_and_hash
from flowgen.models.base import ModelSpec
from flowgen.paths import expand
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.choices import (
    NOT_OPTIONS,
    Values,
    depending_on_inputs,
    guessed_choices,
    own_values,
    ways_to_follow,
)
from flowgen.workflows.from_earlier.recorded_files import has_hashes, hashes, take_files

LENGTH = ("frames", "seconds")
CONTENT_OPTIONS = {"lora": ("lora",), "configs": PART_KEYS, "policy": ("policy",)}
CONTENT_OPTIONS |= {"eviction": ("kv.eviction",), "kernel": ("engine.attention",)}
# Giving the first of these options drops what the earlier run had for the others.
REPLACES = {
    "policy": ("cache", "speedup", "draft_of"),
    "cache.threshold": ("speedup",),
    "seconds": ("frames", "shown_frames"),
    "frames": ("shown_frames",),
    "aspect": ("width", "height"),
    "image": ("video", "keep_clip"),
    "video": ("image",),
}


@dataclass(frozen=True)
class Revision:
    """An earlier run, some options that change it, and the request that they make together."""

    pipeline: Pipeline
    record: EarlierRun
    given: Values
    old: Settings  # the run's own
    request: Request

    def with_options(self, given: Values) -> "Revision":
        return revise(self.pipeline, self.record, given)

    @property
    def uncut(self) -> "Revision":
        """The same request, set against all that the earlier run was to sample."""
        record = self.record.with_settings(shown_frames=None)
        return replace(self, record=record, old=self.old.changed("shown_frames", None))

    @property
    def edited_contents(self) -> list[str]:
        """The contents that differ from the earlier run's, though no option replaces them."""
        changed = self.request.recipe.changed_contents(self.record.contents)
        return [name for name in changed if not self.given.keys() & CONTENT_OPTIONS.get(name, ())]

    @property
    def differences(self) -> set[str]:
        """The dotted keys that change the latents, of those that the options change."""
        request, record, old = self.request, self.record, self.old
        before, now = (settings_values(each, Affects.LATENTS) for each in (old, request.settings))
        found = {key for key in before | now if before.get(key) != now.get(key)}
        replaced = {*request.recipe.changed_contents(record.contents)} - {*self.edited_contents}
        found |= {CONTENTS + name for name in replaced}
        for key in FILE_KEYS:  # a file may have moved
            if hashes(request.files.get(key)) != hashes(record.files.get(key)):
                found.add(key)
        if [x.strength for x in old.lora] != [x.strength for x in request.settings.lora]:
            found.add("lora")
        if "prompt_at" not in self.given:  # a shorter length drops the later prompts
            found.discard("prompt_at")
        if request.settings.frames == old.length:
            found.discard("frames")
        return found - {"reused_frames"}

    @property
    def rounds_alike(self) -> bool:
        keys, request = {*EngineSettings.affecting(Affects.ROUNDING)}, self.request
        now, before = (s.engine.model_dump(include=keys) for s in (request.settings, self.old))
        return now == before and request.placement.dtype == self.record.settings["dtype"]


def request_of(pipeline: Pipeline, runs: list[EarlierRun], device: str | None) -> Request:
    """Return the request of the last of a video's runs, as it was made."""
    placement = {"device": device, "dtype": runs[-1].settings.get("dtype")}
    request = revise(pipeline, runs[-1], flat_options(placement)).request
    return reusing(request, runs[-1].settings.get("reused_frames", 0), runs[:-1])


def replaced_by(given: Values) -> set[str]:
    return {key for name in given for key in REPLACES.get(name, ())}


def revise(
    pipeline: Pipeline, record: EarlierRun, given: Values, final: bool = False, **more: Any
) -> Revision:
    """Make a run's request again, with the user's `given` options and `more` changed.

    With `final`, a draft gets back the policy that it stood in for.
    """
    stored, options, dropped = record.settings, given, replaced_by(given)
    if final:
        options, dropped = stored["draft_of"] | given, dropped | {"policy", *REPLACES["policy"]}
    changed = {*options, *dropped, *more}
    files = take_files(pipeline, record, [key for key in FILE_KEYS if key not in changed], options)
    placement = {"dtype": stored.get("dtype"), "from_record": "policy" not in given}
    placement["device"] = "cpu" if stored.get("device") == "cpu" else None  # a GPU may be absent
    spec = pipeline.weights_for(files | options).spec
    old = recorded_settings(spec, stored)
    chosen = guessed_choices(spec, old) if record.chosen is None else {*record.chosen}
    # A draft keeps the policy that was chosen for its final video.
    set_aside = POLICY_KEYS if "draft_of" in given or (final and "policy" not in given) else ()
    values, held = own_values(spec, old, chosen), depending_on_inputs(spec, old)
    if options.get("draft_of") == {}:  # a draft keeps all but the policy of its final video
        values |= {k: v for k, v in flatten(old).items() if k.startswith(("sampler.", "kv."))}
        options = options | {"draft_of": _policy_options(old)}

    def built(left_out: set[str]) -> Request:
        gone = {*dropped, *left_out, *FILE_KEYS}
        kept = {k: v for k, v in (values | held).items() if not gone & {k, section_of(k)}}
        own = placement | kept | files | options | more
        if own.get("prompt_at") and "prompt_at" not in given and given.keys() & {*LENGTH}:
            plain = request_from(pipeline, own | {"prompt_at": []}).settings
            own["prompt_at"] = spans_within(plain, spec.chunk_frames(plain)[-1], own["prompt_at"])
        request = request_from(pipeline, own)
        lasting = {key for key in chosen if key in {*kept, *files} or section_of(key) in set_aside}
        now = chosen_keys(given, request.settings)
        return replace(request, chosen=None if now is None else now | lasting)

    attempts = ways_to_follow(spec, old, chosen, _starts_otherwise(record, options))
    return Revision(pipeline, record, given, old, _first_valid(built, attempts))


def _first_valid(built: Callable[[set[str]], Request], attempts: list[set[str]]) -> Request:
    """Leave out ever more of a run's values, until the rest fit the new options."""
    note = "These options need another sampler, so the frames will differ from before."
    for number, left_out in enumerate(attempts[:-1]):
        with suppress(InputError):  # as when a policy for each chunk follows full attention
            return built(left_out).warned(*([note] if number else []))
    return built(attempts[-1]).warned(note)


def recorded_settings(spec: ModelSpec[Any], stored: Values) -> Settings:
    """Return a run's settings, without its history. No file is opened."""
    options = {key: value for key, value in stored.items() if key not in NOT_OPTIONS}
    try:
        return spec.resolve(stored["prompt"], cast(Options, options | {"from_record": True}))[0]
    except InputError as error:
        raise InputError(f"The record that --from gives cannot be used. {error}") from error


def check_history(spec: ModelSpec[Any], record: EarlierRun) -> None:
    """Refuse a record whose runs cannot have been built on each other."""
    keys, layouts = ("width", "height", "fps", *(spec.layout_keys or ())), []
    for run in (*record.earlier_runs, record):
        settings, reused = recorded_settings(spec, run.settings), run.settings["reused_frames"]
        values = flatten(settings)
        layouts.append([values[key] for key in keys])
        if layouts[-1] != layouts[0] or reused not in (0, *spec.chunk_ends(settings)[:-1]):
            raise InputError(
                "The record that --from gives is damaged: its runs do not fit together. Give the "
                "file as flowgen wrote it, and any changes as options."
            )


def _starts_otherwise(record: EarlierRun, given: Values) -> bool:
    """Return whether the options name another picture or clip than the run had."""
    for key in given.keys() & {*INPUT_KEYS}:
        if not record.settings.get(key):
            return True
        is_file = isinstance(given[key], str | os.PathLike) and expand(given[key]).is_file()
        known = hashes(record.files.get(key))
        if is_file and known and hashes(name_and_hash(expand(given[key]))) != known:
            return True
    return False


def _policy_options(settings: Settings) -> Values:
    """Return the options that give a run its policy, or for a draft those of its final video."""
    if settings.draft_of is not None:
        return settings.draft_of
    return {k: v for k, v in flatten(settings).items() if section_of(k) in POLICY_KEYS}


def reusing(request: Request, limit: int, runs: list[EarlierRun]) -> Request:
    """Take the whole chunks in the first `limit` frames from the last of `runs`."""
    stops = request.spec.chunk_ends(request.settings)[:-1]
    if not (frames := max((stop for stop in stops if stop <= limit), default=0)):
        return request
    flat = [run.with_settings(earlier_runs=[]) for run in runs]
    own = request.settings.model_copy(update={"reused_frames": frames, "earlier_runs": flat})
    return request.with_settings(own)


def with_files_of(request: Request, runs: list[EarlierRun]) -> list[EarlierRun]:
    """Point earlier runs at the request's files where they are the same, wherever they lie now."""
    values = request.settings.model_dump(include={*FILE_KEYS})

    def moved(run: EarlierRun) -> EarlierRun:
        same = [k for k in run.files if hashes(run.files[k]) == hashes(request.files.get(k))]
        paths = {key: values[key] for key in same if values[key]}
        if "lora" in paths:
            pairs = zip(run.settings["lora"], paths["lora"], strict=True)
            paths["lora"] = [own | {"path": other["path"]} for own, other in pairs]
        return run.with_settings(**paths)

    return list(map(moved, runs))


def with_given_files(pipeline: Pipeline, record: EarlierRun, given: Values) -> EarlierRun:
    """Return a record in which the user's files stand for those that it has no hashes of."""
    if not (keys := {key for key in FILE_KEYS if key in given and not has_hashes(record, key)}):
        return record
    request = revise(pipeline, record, given).request
    settings = record.settings | request.settings.model_dump(include=keys)
    files = record.files | {key: request.files[key] for key in keys if key in request.files}
    return record.model_copy(update={"settings": settings, "files": files})


def request_from(pipeline: Pipeline, values: Values) -> Request:
    options: Values = {"overrides": {}}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if section in SECTIONS and dot:
            options.setdefault(section, {})[name] = value
        else:
            (options["overrides"] if dot else options)[key] = value
    return pipeline.request(options.pop("prompt"), cast(Options, options))
