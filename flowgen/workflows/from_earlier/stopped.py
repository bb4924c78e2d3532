"""Turns the saved pieces of a stopped run into a video that `--from` can take like any other."""

import secrets
from itertools import islice
from pathlib import Path
from typing import Any

from flowgen.config.schema import LATENT_CHANNELS, SPACE_STRIDE, EarlierRun, Settings
from flowgen.engine import latent_store
from flowgen.engine.outputs import UnfinishedVideo
from flowgen.engine.steering import STEERED
from flowgen.errors import InputError
from flowgen.models.base import find_model
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.rebuild import recorded_settings, reusing, revise


def finished_part(
    pipeline: Pipeline, record: EarlierRun, state: Path, given: dict[str, Any]
) -> EarlierRun:
    """Put the finished latents into the store, and return the record of a video that shows them.

    `given` has the user's own paths of the files that the record names.
    """
    from flowgen.engine.saver import saved_pieces

    spec = find_model(record.settings["model"])
    settings, reused = recorded_settings(spec, record.settings), record.settings["reused_frames"]
    layout = spec.pieces(settings)
    count = sum(end <= reused for _, end in layout)
    path = latent_store.find(str(record.earlier_runs[-1].latents), reused) if count else None
    earlier = latent_store.open_pieces(path) if path else None
    shown, last, name = 0, None, secrets.token_hex(16)
    with latent_store.keeping(name) as keep:
        for piece in islice(earlier or (), count):
            keep(piece)
        for (window, end), saved in zip(layout[count:], saved_pieces(state), strict=False):
            if not _fits(saved, settings):
                break
            keep((window, saved["latents"]))
            shown, last = end, saved
        if last is None:
            raise InputError(f"--from {state.parent} is damaged. Run its command again.")

    recipe = UnfinishedVideo(state.parent).recipes().get(state) or {}
    if recipe.get(STEERED) and spec.name == pipeline.family.name:  # which ends where it was stopped
        record = record.with_settings(prompt_at=last["state"]["run"]["prompts"]["spans"])
        request = revise(pipeline, record, given | {"frames": shown}).request
        record = reusing(request, reused, record.earlier_runs).record()
    elif (length := min(shown, settings.length)) != settings.frames:
        record = record.with_settings(shown_frames=length)
    if count and not earlier:  # the part that it built on is gone, so all must be sampled again
        latent_store.remove(name)
    else:
        latent_store.rename(name, latent_store.part_name(str(record.latents), shown), bulk=False)
    return record


def _fits(piece: Any, settings: Settings) -> bool:
    shape = tuple(getattr(piece.get("latents"), "shape", ()))
    frame = (settings.height // SPACE_STRIDE, settings.width // SPACE_STRIDE)
    return shape[:1] == (LATENT_CHANNELS,) and shape[2:] == frame
