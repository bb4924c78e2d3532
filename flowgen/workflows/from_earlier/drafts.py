"""Implements `--draft`, which puts a cheap policy in place of a run's own, and `--final`."""

import math
from collections.abc import Mapping
from typing import Any

from flowgen.config.schema import FILE_KEYS, EarlierRun
from flowgen.engine.forecast import forecast
from flowgen.engine.request import Request
from flowgen.errors import InputError, Note, OutOfReach
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.choices import Values
from flowgen.workflows.from_earlier.rebuild import reusing, revise
from flowgen.workflows.from_earlier.recorded_files import can_supply

DRAFT_SPEEDUP = 6  # docs/benchmarks.md has what it keeps of the composition


def as_draft(given: Values) -> Values:
    """Return a run's options for its draft. `draft_of` notes a policy that they name."""
    if (policy := given.get("policy")) not in (None, "auto"):
        raise InputError(
            "--draft is --policy auto at a high speedup. Leave out --policy, and give it with "
            "--final later."
        )
    final = {"policy": policy} if policy else {}
    return given | {
        "policy": "auto",
        "speedup": given.get("speedup") or DRAFT_SPEEDUP,
        "draft_of": final,
    }


def within_reach(request: Request, options: Mapping[str, Any]) -> Request:
    """Lower the speedup to the most that the policy can give, unless the user's `options` set it.

    That of a draft or of an earlier run is only an aim.
    """
    if not (settings := request.settings).speedup or options.get("speedup") is not None:
        return request
    try:
        forecast(request.spec.plan(settings, request.device_and_dtype(dry_run=True)[1]))
    except OutOfReach as refusal:
        most = max(math.floor(100 * refusal.fastest) / 100, 1)
        if most < settings.speedup:
            note = Note(
                f"With {settings.steps} steps, {settings.policy} cannot reach a speedup of "
                f"{settings.speedup:g}, so this run has {most:g}."
            )
            return request.changed("speedup", most).warned(note)
    return request


def finalised(pipeline: Pipeline, record: EarlierRun, given: Values) -> EarlierRun:
    """Return the record that a video would have if none of its runs had been a draft."""
    runs: list[EarlierRun] = []
    changing = False  # a run that comes after a changed one is another video too
    for run in (*record.earlier_runs, record):
        stored = run.settings
        is_draft = stored["draft_of"] is not None
        changing = changing or is_draft
        if not changing:
            runs.append(run)
            continue
        files = (key for key in FILE_KEYS if stored.get(key) and not can_supply(run, key))
        local = {key: given[key] for key in (*files, "device") if key in given}
        request = revise(pipeline, run, local, final=is_draft).request
        runs.append(reusing(request, stored["reused_frames"], runs).record())
    if not changing:
        raise InputError("This video is not a draft. Leave out --final.")
    return runs[-1]
