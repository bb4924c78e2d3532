"""Implements `--from`: repeats an earlier run with changes, extends it, or redoes its end."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from flowgen.config import DEFAULT_POLICY
from flowgen.config.parts import PART_KEYS, parse_loras
from flowgen.config.resolve import SECTIONS, Options, flatten
from flowgen.config.schema import INPUT_KEYS, MAX_RUNS, SEEDS, EarlierRun, Settings
from flowgen.config.timed_prompts import parse_spans, parse_time
from flowgen.config.validation import flag
from flowgen.engine.fingerprint import LOCAL_KEYS, OUTPUT_KEYS
from flowgen.engine.request import SCHEMA, Request
from flowgen.errors import InputError
from flowgen.io.mp4 import read_comment
from flowgen.models.base import MODELS, ModelSpec
from flowgen.paths import PathLike, expand
from flowgen.pipeline import Pipeline

Source = PathLike | Mapping[str, Any]  # a report's or a video's file, or a report itself
Values = dict[str, Any]
Fit = Callable[[Request], Request]  # brings a run's speedup within its policy's reach

MAX_BYTES = 200_000_000  # of a report; that of a video of 100,000 frames has about 20 MB
FILE_KEYS = (*INPUT_KEYS, *PART_KEYS, "lora")
# Giving the first of these options drops what the earlier run had for the others.
REPLACES = {
    "policy": ("cache", "speedup"),
    "cache.threshold": ("speedup",),
    "seconds": ("frames",),
    "aspect": ("width", "height"),
    "image": ("video", "keep_clip"),
    "video": ("image",),
}
# What belongs to one run of a video that was made in several. Other changes apply to them all.
OWN = ("prompt", "prompt_at", "seed", "frames", "seconds", "end_image")
# What carries over to another model, where the user chose it.
PORTABLE = (*OWN, *INPUT_KEYS, *OUTPUT_KEYS, "width", "height", "fps")


def read_record(source: Source) -> EarlierRun:
    """Return what a report or a video's metadata says of its run, with the files that are near."""
    path = None if isinstance(source, Mapping) else expand(source)
    content = source if isinstance(source, Mapping) else _read(expand(source))
    try:
        if content["schema"] > SCHEMA:
            raise InputError(f"--from {path} was made by a later flowgen. Upgrade flowgen.")
        record = EarlierRun.model_validate(
            {key: content[key] for key in EarlierRun.model_fields if key in content}
        )
        if "rows" in content or not isinstance(record.settings["prompt"], str):
            raise TypeError
        return _located(record, path.absolute().parent if path else Path.cwd())
    except (KeyError, TypeError, AttributeError, ValidationError) as error:
        raise InputError(
            f"--from {path or 'that'} is not the report of one video. Give the .json file that "
            "flowgen wrote beside a video, or the video itself."
        ) from error


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"--from {path} does not exist. Give a video or its report.")
    if path.suffix.lower() != ".json":
        with suppress(ValueError):
            return json.loads(read_comment(path))
        report = path.with_suffix(".json")
        raise InputError(
            f"--from {path} does not say how it was made. Only an MP4 or WebM that flowgen wrote "
            f"without --no-metadata does. Give its report{f', {report}' * report.is_file()}; to "
            "continue any other clip, use --video."
        )
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"--from {path} has over {MAX_BYTES:,} bytes, which no report has.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise InputError(f"--from {path} cannot be read ({error}). Give the video.") from error


def _located(record: EarlierRun, folder: Path) -> EarlierRun:
    """Look for each file where it was, then beside the source, and then in the working folder."""

    def locate(recorded: str) -> str:
        places = (folder / recorded, folder / Path(recorded).name, Path(Path(recorded).name))
        return str(next((place.absolute() for place in places if place.exists()), recorded))

    settings = dict(record.settings)
    settings |= {key: locate(settings[key]) for key in FILE_KEYS[:-1] if settings.get(key)}
    settings["lora"] = [x | {"path": locate(x["path"])} for x in settings.get("lora", ())]
    earlier = map(EarlierRun.model_validate, settings.get("earlier_runs", ()))
    settings["earlier_runs"] = [_located(run, folder).model_dump() for run in earlier]
    return record.model_copy(update={"settings": settings})


def repeat(
    pipeline: Pipeline,
    source: Source,
    prompt: str | None,
    options: Options,
    redo_from: float | str | None,
    fitted: Fit,
) -> Request:
    """Return the request for the source's video, with the options that are not None changed."""
    record, given = read_record(source), _flat({**options, "prompt": prompt})
    cut = None if redo_from is None else parse_time(redo_from, "--redo-from")
    if record.settings.get("model") != pipeline.spec.name:
        return fitted(_on_another_model(pipeline, record, given, cut))
    request, old = _changed(pipeline, record, given)
    before, now = (pipeline.spec.chunk_ends(each)[-1] for each in (old, request.settings))
    if cut is None and (now <= before or request.settings.frames <= old.frames):
        return fitted(_with_earlier_runs(pipeline, record, given, request, old, fitted))
    return fitted(_build_on(pipeline, record, given, request, old, cut))


def request_of(pipeline: Pipeline, runs: list[EarlierRun]) -> Request:
    """Return the request of the last of a video's runs, as it was made."""
    request = _changed(pipeline, runs[-1], {})[0]
    return _reusing(pipeline, request, runs[-1].settings.get("reused_frames", 0), runs[:-1])


def _changed(
    pipeline: Pipeline, record: EarlierRun, given: Values, **more: Any
) -> tuple[Request, Settings]:
    """Return a run's request with `given` and `more` changed, and the run's own settings."""
    stored, dropped = record.settings, {key for name in given for key in REPLACES.get(name, ())}
    if "end_image" in given and stored["policy"] == DEFAULT_POLICY:  # which nobody may have chosen
        dropped |= {"policy", "cache"}
    files = {k: stored[k] for k in FILE_KEYS if stored.get(k) and k not in {*given, *dropped}}
    files = {key: files[key] for key in files if key not in more}
    _ask_for_missing(files)
    own_device, own_dtype = pipeline.own_placement
    placement = {"dtype": own_dtype or stored.get("dtype")}
    placement["device"] = own_device or ("cpu" if stored.get("device") == "cpu" else None)
    pipeline.select(files | given)
    values, old = _chosen(pipeline.spec, stored)
    values = {k: v for k, v in values.items() if k.partition(".")[0] not in {*dropped, *FILE_KEYS}}
    request = _request(pipeline, placement | values | files | given | more)
    for key in files.keys() & record.files.keys():
        if _hashes(request.files[key]) != _hashes(record.files[key]):
            raise InputError(
                f"The video was made with another file of the name in {_spelled(key, files[key])}. "
                f"Give the right one, or this one to use it anyway, with {flag(key)}."
            )
    return request, old


def _chosen(spec: ModelSpec[Any], stored: Values) -> tuple[Values, Settings]:
    """Return a run's settings by dotted key, and as an object.

    The values that followed from others are left out, so that they follow a change too.
    """
    unused = ("model", "prompt", "device", "dtype", "reused_frames", "earlier_runs")
    options = {key: value for key, value in stored.items() if key not in unused}
    old = spec.resolve(stored["prompt"], cast(Options, options))[0]
    own_kv = spec.preset(old.policy)[1].kv if spec.has_preset(old.policy) else None
    plain = old.model_copy(
        update={
            "sampler": type(old.sampler)(**spec.defaults.get("sampler", {})),
            "engine": type(old.engine)(),
        }
    )
    usual = flatten(plain) | {c.key: c.value for c in spec.constraints(plain, {"guidance"}, None)}
    usual |= {f"kv.{key}": value for key, value in type(old.kv)(**own_kv or {})}
    follows = ("sampler.", "engine.", *["kv."] * (own_kv is not None))
    values = {k: v for k, v in flatten(old).items() if not k.startswith(follows) or v != usual[k]}
    return {k: v for k, v in values.items() if k not in unused} | {"prompt": old.prompt}, old


def _with_earlier_runs(
    pipeline: Pipeline,
    record: EarlierRun,
    given: Values,
    request: Request,
    old: Settings,
    fitted: Fit,
) -> Request:
    """Repeat a video that was made in several runs. A change of settings applies to each."""
    runs = [EarlierRun.model_validate(run) for run in record.settings["earlier_runs"]]
    reused = record.settings.get("reused_frames", 0)
    if runs and reused >= request.settings.frames:  # it is cut short before its last run begins
        earlier = runs[-1].settings | {"earlier_runs": record.settings["earlier_runs"][:-1]}
        record = runs[-1].model_copy(update={"settings": earlier})
        given = given | {"frames": request.settings.frames, "seconds": None}
        return _with_earlier_runs(
            pipeline, record, given, *_changed(pipeline, record, given), fitted
        )
    if not runs:
        return request
    retyped = given.get("dtype") not in (None, record.settings["dtype"])
    if retyped or _differences(request, record, old) - {*OWN}:
        shared = {key: value for key, value in given.items() if key not in OWN}
        sources, runs = runs, []
        for source in sources:
            made = _changed(pipeline, source, shared)[0]
            made = _reusing(pipeline, made, source.settings.get("reused_frames", 0), runs)
            runs.append(pipeline.record(fitted(made)))
        request = _changed(pipeline, record, given)[0]
    return _reusing(pipeline, request, reused, _with_files_of(request, runs))


def _build_on(
    pipeline: Pipeline,
    record: EarlierRun,
    given: Values,
    request: Request,
    old: Settings,
    cut: float | None,
) -> Request:
    """Keep the earlier run's chunks before `cut` seconds, or all of them, and sample the rest."""
    spec, settings, length = pipeline.spec, request.settings, old.frames + request.kept_frames
    changed, more, notes = _differences(request, record, old), dict[str, Any](), list[str]()
    if cut is not None and cut * old.fps >= min(length, settings.frames + request.kept_frames):
        raise InputError(
            f"--redo-from {cut:g} lies past the video's end, at {length / old.fps:.3g} s. To go on "
            "from there, give only a longer --seconds."
        )
    limit = spec.chunk_ends(old)[-1]
    if cut is not None:
        limit = min(limit, math.floor(cut * old.fps + 1e-6) - request.kept_frames)
    if "prompt" in changed and "prompt_at" not in given:
        more["prompt_at"] = []
    elif "prompt_at" in given and "prompt" not in changed:  # earlier prompts hold until a new one
        spans = parse_spans(given["prompt_at"])
        until = min([limit / old.fps, *(span["seconds"] for span in spans)])
        more["prompt_at"] = [s.model_dump() for s in old.prompt_at if s.seconds < until] + spans
    if old.end_image and settings.frames > old.frames and "end_image" not in given:
        more = {f"sampler.{k}": v for k, v in old.sampler if f"sampler.{k}" not in given} | more
        more["end_image"] = None
        notes.append("The new part goes on from the --end-image, and does not end on it.")
    if cut is not None and not changed and "seed" not in given:
        more["seed"] = (old.seed + 1) % SEEDS
        notes.append(
            f"Nothing else was changed, so the new part has the next seed, {more['seed']}."
        )
    request = _changed(pipeline, record, given, **more)[0] if more else request

    fixed = {"width", "height", "image", "video", *(spec.layout_keys or ())}
    clash = min(fixed & _differences(request, record, old), default=None)
    if limit > 0 and (clash or spec.layout_keys is None):
        cause = f"a change of {clash if '.' in clash else flag(clash)}" if clash else spec.name
        if cut is not None:
            raise InputError(f"With {cause}, nothing can be kept. Leave it or --redo-from out.")
        return _warned(request, f"With {cause}, nothing can be kept, so all is sampled anew.")
    runs = list(map(EarlierRun.model_validate, record.settings["earlier_runs"]))
    if len(runs) >= MAX_RUNS:
        raise InputError(f"A video can be built on {MAX_RUNS} times. Continue this one as --video.")
    if limit > 0 and record.latents is None:  # the first release stored and named none
        record = pipeline.record(request_of(pipeline, [record]))
        request = _changed(pipeline, record, given, **more)[0]
    runs.append(record)
    request = _reusing(pipeline, request, limit, _with_files_of(request, runs))

    kept, fps = request.settings.reused_frames, request.settings.fps
    if kept:
        at = kept + request.kept_frames
        notes.insert(
            0, f"Keeping the first {at} frames, to {at / fps:.2f} s, and sampling the rest."
        )
        if cut is None and changed - {*OWN}:
            notes.append("The changed settings apply from there. For all of it, add --redo-from 0.")
        if any(
            span["seconds"] * fps < kept - fps for span in parse_spans(given.get("prompt_at", ()))
        ):
            notes.append("A --prompt-at before that has no effect on what is kept.")
    elif cut != 0:
        notes.insert(0, "No whole chunk lies before the cut, so all of the video is sampled anew.")
    return _warned(request, " ".join(notes)) if notes else request


def _reusing(pipeline: Pipeline, request: Request, limit: int, runs: list[EarlierRun]) -> Request:
    """Take the whole chunks in the first `limit` frames from the last of `runs`."""
    stops = pipeline.spec.chunk_ends(request.settings)[:-1]
    if not (frames := max((stop for stop in stops if stop <= limit), default=0)):
        return request
    flat = [r.model_copy(update={"settings": r.settings | {"earlier_runs": []}}) for r in runs]
    own = request.settings.model_copy(update={"reused_frames": frames, "earlier_runs": flat})
    return request._replace(settings=own)


def _on_another_model(
    pipeline: Pipeline, record: EarlierRun, given: Values, cut: float | None
) -> Request:
    stored = record.settings
    if cut:
        raise InputError(f"--redo-from needs the video's own model, {stored['model']}.")
    usual = MODELS[stored["model"]].defaults if stored["model"] in MODELS else {}
    dropped = {key for name in given for key in REPLACES.get(name, ())}
    values = {
        k: stored[k] for k in {*PORTABLE} - dropped if stored.get(k) not in (None, usual.get(k))
    }
    _ask_for_missing({key: values[key] for key in INPUT_KEYS if key in values and key not in given})
    note = f"The video was made with {stored['model']}, so only its prompts, seed, size and inputs"
    return _warned(_request(pipeline, values | given), f"{note} carry over.")


def _differences(request: Request, record: EarlierRun, old: Settings) -> set[str]:
    """Return the dotted keys that change the latents, of those in which a request differs."""
    before, now = flatten(old), flatten(request.settings)
    keys = {key for key in before | now if before.get(key) != now.get(key)}
    found = {key for key in keys if key.partition(".")[0] not in (*LOCAL_KEYS, *OUTPUT_KEYS)}
    for key in FILE_KEYS:  # a file may have moved. The first release recorded no hashes
        known = key in record.files or not before[key]
        if (
            _hashes(request.files.get(key)) != _hashes(record.files.get(key))
            if known
            else key in keys
        ):
            found.add(key)
    if [x.strength for x in old.lora] != [x.strength for x in request.settings.lora]:
        found.add("lora")
    if old.engine.lossy_options != request.settings.engine.lossy_options:
        found.add("engine")
    return found - {"reused_frames"}


def _with_files_of(request: Request, runs: list[EarlierRun]) -> list[EarlierRun]:
    """Point earlier runs at the request's files where they are the same, wherever they lie now."""
    values = request.settings.model_dump(include={*FILE_KEYS})

    def moved(run: EarlierRun) -> EarlierRun:
        same = [k for k in run.files if _hashes(run.files[k]) == _hashes(request.files.get(k))]
        paths = {key: values[key] for key in same if values[key]}
        if "lora" in paths:
            pairs = zip(run.settings["lora"], paths["lora"], strict=True)
            paths["lora"] = [own | {"path": other["path"]} for own, other in pairs]
        return run.model_copy(update={"settings": run.settings | paths})

    return list(map(moved, runs))


def _ask_for_missing(files: Values) -> None:
    def paths(key: str) -> list[str]:
        return [lora.path for lora in parse_loras(files[key])] if key == "lora" else [files[key]]

    if missing := [key for key in files if not all(Path(path).exists() for path in paths(key))]:
        raise InputError(
            "The video was made with files that are not here. Put them beside it, or give their "
            f"paths: {' '.join(_spelled(key, files[key]) for key in missing)}"
        )


def _spelled(key: str, value: Any) -> str:
    if key == "lora":
        return " ".join(f"--lora {Path(x['path']).name}:{x['strength']:g}" for x in value)
    return f"{flag(key)} {Path(value).name}"


def _hashes(described: Any) -> list[str]:
    files = described if isinstance(described, list) else [described]
    return [file["hash"] for file in files if file]


def _flat(options: Mapping[str, Any]) -> Values:
    """Return the options that are set, with the settings of a section under their dotted keys."""
    flat = {key: value for key, value in options.items() if value is not None}
    for name in (*SECTIONS, "overrides"):
        if isinstance(flat.get(name), Mapping):
            prefix = f"{name}." * (name != "overrides")
            flat |= {prefix + key: value for key, value in flat.pop(name).items()}
    flat |= {
        f"kv.{name}": flat.pop(f"kv_{name}") for name in ("budget", "bits") if f"kv_{name}" in flat
    }
    return flat


def _request(pipeline: Pipeline, values: Values) -> Request:
    options: Values = {"overrides": {}}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if section in SECTIONS and dot:
            options.setdefault(section, {})[name] = value
        else:
            (options["overrides"] if dot else options)[key] = value
    return pipeline.request(options.pop("prompt"), cast(Options, options))


def _warned(request: Request, message: str) -> Request:
    return request._replace(warnings=[*request.warnings, message])
