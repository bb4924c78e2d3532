"""Keeps the first chunks of an earlier run, to extend it or to redo its end."""

import math
from typing import Any

from flowgen.config.schema import MAX_RUNS, SEEDS, EarlierRun, Settings
from flowgen.config.timed_prompts import parse_spans
from flowgen.config.validation import flag
from flowgen.engine.request import Request
from flowgen.errors import InputError, Note
from flowgen.workflows.from_earlier.choices import Values
from flowgen.workflows.from_earlier.rebuild import (
    Revision,
    request_of,
    reusing,
    revise,
    with_files_of,
)

# What belongs to one run of a video that was made in several. Other changes apply to them all.
OWN = ("prompt", "prompt_at", "seed", "frames", "seconds", "end_image")
# What the kept part of a video cannot differ in, besides the model's `layout_keys`.
FIXED = ("width", "height", "fps", "image", "video")


def build_on(revision: Revision, cut: float | None) -> Request:
    """Keep the earlier run's chunks before `cut` seconds, or all of them, and sample the rest."""
    pipeline, record, given = revision.pipeline, revision.record, revision.given
    request, old = revision.request, revision.old
    changed, more, notes = revision.differences, dict[str, Any](), list[str]()
    limit, obstacle = frames_to_keep(request, old, changed, cut)
    if "prompt" in changed:
        more |= {} if "prompt_at" in given else {"prompt_at": []}
    else:
        more |= prompts_from(record, given, limit)
    if old.end_image and request.settings.frames > old.frames and "end_image" not in given:
        more |= {f"sampler.{k}": v for k, v in old.sampler if f"sampler.{k}" not in given}
        more["end_image"] = None
        notes.append("The new part goes on from the --end-image, and does not end on it.")
    if "draft_of" in given:  # a draft has the seed that its final video would have
        changed = {key for key in changed if key.partition(".")[0] not in ("cache", "speedup")}
    if cut is not None and not changed and "seed" not in given:
        more["seed"] = seed = (old.seed + 1) % SEEDS
        notes.append(f"Nothing else was changed, so the new part has the next seed, {seed}.")

    runs = record.earlier_runs
    if len(runs) >= MAX_RUNS:
        raise InputError(f"A video can be built on {MAX_RUNS} times. Continue this one as --video.")
    named = record
    if limit > 0 and record.latents is None:  # its release stored no latents
        named = request_of(pipeline, [record], request.placement.device).record()
    request = revise(pipeline, record, given, **more).request
    request = reusing(request, limit, with_files_of(request, [*runs, named]))

    kept, fps = request.settings.reused_frames, request.settings.fps
    if kept:
        at = kept + request.kept_frames
        opening = f"Keeping the first {at} frames, to {at / fps:.2f} s, and sampling the rest."
        if cut is None and changed - {*OWN}:
            notes.append(
                "The changed settings apply from there. To apply them to all of it, give them "
                "again with --from and the new video."
            )
        spans = parse_spans(given.get("prompt_at", ()))
        if any((span["seconds"] + 1) * fps < kept for span in spans):
            notes.append("A --prompt-at before that has no effect on what is kept.")
    elif obstacle:
        opening = f"With {obstacle}, nothing can be kept, so all is sampled anew."
    else:
        opening = "" if cut == 0 else "No whole chunk lies before the cut, so all is sampled anew."
    message = " ".join([opening, *notes]).strip()
    return request.warned(message if obstacle else Note(message)) if message else request


def frames_to_keep(
    request: Request, old: Settings, changed: set[str], cut: float | None
) -> tuple[int, str | None]:
    """Return how many of the earlier run's frames may be kept, or 0 and what prevents that."""
    spec = request.spec
    limit = spec.needed_frames(old)
    if cut is not None:
        length = (min(old.length, request.settings.length) + request.kept_frames) / old.fps
        if cut >= length:
            raise InputError(
                f"--redo-from {cut:g} lies past the video's end, at {length:.3g} s. To go on from "
                "its end, give only a longer --seconds."
            )
        limit = min(limit, math.floor(cut * old.fps + 1e-6) - request.kept_frames)
    clash = min(changed & {*FIXED, *(spec.layout_keys or ())}, default=None)
    if limit <= 0 or not (clash or spec.layout_keys is None):
        return limit, None
    obstacle = f"a change of {clash if '.' in clash else flag(clash)}" if clash else spec.name
    if cut is not None:
        raise InputError(f"With {obstacle}, nothing can be kept. Leave it or --redo-from out.")
    return 0, obstacle


def prompts_from(record: EarlierRun, given: Values, kept: int) -> Values:
    """Return the prompts for sampling from frame `kept` on. Each holds until a new one is given."""
    stored = record.settings
    prompt, spans = stored["prompt"], stored.get("prompt_at", [])
    if kept < stored.get("reused_frames", 0):  # the earlier runs' prompts are read again
        first, *later = record.prompts
        times = ((each["frame"] - first["frame"]) / stored["fps"] for each in later)
        prompt = first["prompt"]
        spans = [{"seconds": at, "prompt": e["prompt"]} for at, e in zip(times, later, strict=True)]
    if "prompt_at" in given:
        new = parse_spans(given["prompt_at"])
        until = min([kept / stored["fps"], *(span["seconds"] for span in new)])
        spans = [span for span in spans if span["seconds"] < until] + new
    return {"prompt": prompt, "prompt_at": spans}
