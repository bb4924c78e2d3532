"""Implements `--from`: repeats an earlier run with changes, or cuts, extends or redoes it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from flowgen.config.migrations import removal_note, removed_settings
from flowgen.config.options import Options, flat_options
from flowgen.config.schema import FILE_KEYS, INPUT_KEYS, OUTPUT_KEYS, EarlierRun, Settings
from flowgen.engine.recipe import CONTENT_NAMES
from flowgen.engine.request import Request
from flowgen.errors import InputError, Note
from flowgen.models.base import MODELS, ModelSpec
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.choices import Values
from flowgen.workflows.from_earlier.drafts import finalised, within_reach
from flowgen.workflows.from_earlier.extending import OWN, build_on, frames_to_keep, prompts_from
from flowgen.workflows.from_earlier.kept_latents import is_stored
from flowgen.workflows.from_earlier.rebuild import (
    LENGTH,
    Revision,
    check_history,
    replaced_by,
    request_from,
    reusing,
    revise,
    with_files_of,
    with_given_files,
)
from flowgen.workflows.from_earlier.recorded_files import can_supply, take_files

# What carries over to another model, where the user chose it.
PORTABLE = (*OWN, *INPUT_KEYS, *OUTPUT_KEYS, "width", "height", "fps")


class Aim(NamedTuple):
    """What a command wants of an earlier run, besides changing its settings."""

    options: Options  # as the user gave them, before `--draft` adds any
    cut: float | None  # the seconds of `--redo-from`
    final: bool
    several_seeds: bool
    stopped: bool  # whether that run was stopped before its end


def repeat(pipeline: Pipeline, record: EarlierRun, options: Values, aim: Aim) -> Request:
    """Return the request for a record's video, with the options that are not None changed."""
    given = flat_options(pipeline.own_placement._asdict()) | flat_options(options)
    if record.settings.get("model") != pipeline.family.name:
        record = record.with_settings(shown_frames=None) if aim.stopped else record
        return within_reach(_on_another_model(pipeline, record, given, aim.cut), aim.options)
    record = with_given_files(pipeline, record, given)
    if aim.final:
        record = finalised(pipeline, record, given)
    revision = revise(pipeline, record, given)
    if record.earlier_runs:
        check_history(revision.request.spec, record)
    if revision.old.shown_frames:
        revision = _of_stopped_run(revision, aim) if aim.stopped else _of_cut_video(revision)
    notes, request = [*_changed_since(revision)], _changed(revision, aim)
    if request.repeats and not is_stored(request):
        request = replace(request, repeats=None)
        if not aim.final:
            notes.append(Note("No latents of this video are stored, so it is sampled again."))
    if not request.repeats:
        return within_reach(request, aim.options).warned(*notes)
    harms = [message for message in request.warnings if not isinstance(message, Note)]
    return replace(request, warnings=harms).warned(*notes)  # the notes were on its sampling


def _of_stopped_run(revision: Revision, aim: Aim) -> Revision:
    """Go on to the planned length if anything about the sampling changes, unless one is given."""
    if revision.given.keys() & {*LENGTH}:
        return revision
    changes = revision.differences or not revision.rounds_alike
    if changes or aim.final or aim.several_seeds or aim.cut is not None:
        revision = revision.with_options(revision.given | {"frames": revision.old.frames})
    return revision.uncut if aim.final else revision  # a final keeps nothing of its draft


def _of_cut_video(revision: Revision) -> Revision:
    """Keep the prompts that were cut off out of a longer video."""
    request, old, stored = revision.request, revision.old, revision.record.settings
    shown = _spans_within(stored, old.length)
    is_longer = request.settings.length > request.spec.needed_frames(old)
    if is_longer and shown != stored["prompt_at"] and "prompt_at" not in revision.given:
        return revision.with_options(revision.given | {"prompt_at": shown})
    return revision


def _spans_within(stored: Values, frames: int) -> list[Values]:
    return [span for span in stored["prompt_at"] if span["seconds"] * stored["fps"] < frames]


def _removed_settings(record: EarlierRun) -> Values:
    return removed_settings(record.settings["cache"], "cache.")


def _changed_since(revision: Revision) -> Iterator[str]:
    """Yield a note on each thing that differs from the earlier run though no option changes it."""
    yield from removal_note("The earlier run", _removed_settings(revision.record))
    for name in revision.edited_contents:
        yield (
            f"Since the video was made, {CONTENT_NAMES[name]} has changed. All that is sampled now "
            "has the new one."
        )


def _changed(revision: Revision, aim: Aim) -> Request:
    """Build on the earlier run if the request is longer or has a cut, and else repeat it."""
    request, record, given, old = revision.request, revision.record, revision.given, revision.old
    frames, sampled = request.settings.length, request.spec.needed_frames(old)
    changed = revision.differences - {"frames"}
    if aim.cut is None and sampled < frames <= old.frames and not (changed or aim.several_seeds):
        whole = _changed(revision.uncut, aim)  # more of a video that was cut may be stored
        if is_stored(whole):
            return whole
    if aim.cut is not None or frames > sampled:
        return build_on(revision, aim.cut)
    edited = revision.edited_contents  # then the old frames cannot be sampled again
    notes = []
    if frames > old.length and (changed or aim.several_seeds or edited):
        if edited or frames_to_keep(request, old, changed, None)[1]:
            return build_on(revision, None)
        trimmed = f"The video was sampled to {sampled / old.fps:.2f} s and then trimmed"
        remedy = "Give a greater length, or --redo-from."
        if aim.several_seeds:
            raise InputError(f"{trimmed}, so all --samples would be the same. {remedy}")
        given, changed = _only_longer(record, given, frames), set()
        notes.append(
            f"{trimmed}, so all of it is kept, and the other changes have no effect. {remedy}"
        )
    if not changed and given.keys() & {*LENGTH}:
        revision = revise(revision.pipeline, *_shown(record, given, frames))
    elif cause := _other_noise(request.spec, request.settings, old):
        notes.append(f"{cause} makes another video from this seed.")
    request = _with_earlier_runs(revision, aim).warned(*notes)
    outdated = edited or _removed_settings(revision.record)
    if changed or (outdated and not request.settings.shown_frames):
        return request
    same = _has_history_of(request, revision.record) and revision.rounds_alike
    return replace(request, repeats=revision.record) if same else request


def _shown(record: EarlierRun, given: Values, frames: int) -> tuple[EarlierRun, Values]:
    """Return the run that sampled a video's first frames, and the options that show only those."""
    file = {key: record.settings[key] for key in OUTPUT_KEYS}
    while record.settings["reused_frames"] >= frames:
        record, given = _run_before(record), {k: v for k, v in given.items() if k not in OWN}
    shown = None if frames == record.settings["frames"] else frames
    given = {key: value for key, value in given.items() if key not in LENGTH}
    return record, file | given | {"shown_frames": shown}


def _run_before(record: EarlierRun) -> EarlierRun:
    *others, last = record.settings["earlier_runs"]
    return EarlierRun.model_validate(last).with_settings(earlier_runs=others)


def _has_history_of(request: Request, record: EarlierRun) -> bool:
    """Return whether a request builds on the latents that a run with stored latents built on."""
    own, recorded = (
        [run.latents for run in each.earlier_runs] for each in (request.settings, record)
    )
    return record.latents is not None and own == recorded


def _only_longer(record: EarlierRun, given: Values, frames: int) -> Values:
    """Return those of the options that leave the latents as they are, with a new length."""
    supplied = (key for key in FILE_KEYS if record.settings[key] and not can_supply(record, key))
    keys = {*supplied, *OUTPUT_KEYS, "device", "max_memory", "defaults"}
    return {key: value for key, value in given.items() if key in keys} | {"frames": frames}


def _other_noise(spec: ModelSpec[Any], new: Settings, old: Settings) -> str | None:
    """Return the change by which the same seed gives another video, if there is one."""
    if new.seed != old.seed:
        return None
    if (new.width, new.height) != (old.width, old.height):
        return "Another size"
    shorter = spec.chunk_ends(new)[-1] < spec.chunk_ends(old)[-1]
    return "A shorter length" if shorter and not spec.begins_like_shorter else None


def _with_earlier_runs(revision: Revision, aim: Aim) -> Request:
    """Repeat a video that was made in several runs. A change of settings applies to each."""
    pipeline, record, request = revision.pipeline, revision.record, revision.request
    if not (runs := record.earlier_runs):
        return request
    reused, frames = record.settings["reused_frames"], request.settings.frames
    if reused >= frames:  # it is cut short before its last run begins
        given = revision.given | {"frames": frames, "seconds": None}
        return _with_earlier_runs(revise(pipeline, _run_before(record), given), aim)
    shared = {key: value for key, value in revision.given.items() if _applies_to_all(key, record)}
    if shared.keys() - {"device"}:
        changing = False  # a run that comes after a changed one is another video too
        for number, source in enumerate(runs):
            own = revise(pipeline, source, shared)
            retyped = shared.get("dtype") not in (None, source.settings["dtype"])
            changing = changing or retyped or bool(own.differences)
            if changing:
                made = reusing(own.request, source.settings["reused_frames"], runs[:number])
                runs[number] = within_reach(made, aim.options).record()
    return reusing(request, reused, with_files_of(request, runs))


def _applies_to_all(key: str, last: EarlierRun) -> bool:
    """Return whether an option changes every run. One that supplies a missing file does not."""
    if key in FILE_KEYS and key not in OWN and last.settings.get(key):
        return can_supply(last, key)
    return key not in (*OWN, *OUTPUT_KEYS, "max_memory", "defaults")


def _on_another_model(
    pipeline: Pipeline, record: EarlierRun, given: Values, cut: float | None
) -> Request:
    stored = record.settings | prompts_from(record, {}, 0)
    if shown := stored.pop("shown_frames"):
        stored |= {"frames": shown, "prompt_at": _spans_within(stored, shown)}
    if cut:
        raise InputError(f"--redo-from needs the video's own model, {stored['model']}.")
    usual = MODELS[stored["model"]].defaults if stored["model"] in MODELS else {}
    keys = {*PORTABLE} - replaced_by(given)
    values = {key: stored[key] for key in keys if stored.get(key) not in (None, usual.get(key))}
    take_files(pipeline, record, [k for k in INPUT_KEYS if k in values and k not in given], given)
    note = f"The video was made with {stored['model']}, so only its prompts, seed, size and inputs"
    return request_from(pipeline, values | given).warned(Note(f"{note} carry over."))
