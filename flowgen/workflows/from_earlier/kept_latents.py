"""Finds the latents that a video builds on, and samples earlier runs again where they are gone."""

import shutil
import time
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgen.config.migrations import removed_settings
from flowgen.config.schema import FILE_KEYS, EarlierRun
from flowgen.engine import latent_store
from flowgen.engine.latent_store import Piece
from flowgen.engine.outputs import UnfinishedVideo
from flowgen.engine.recipe import Recipe
from flowgen.engine.report import PETA, Report
from flowgen.engine.request import Request
from flowgen.errors import Note
from flowgen.io.inputs import Inputs
from flowgen.pipeline import Pipeline
from flowgen.workflows.from_earlier.rebuild import recorded_settings, request_of
from flowgen.workflows.from_earlier.recorded_files import has_hashes, matches
from flowgen.workflows.rendering import Rendering

if TYPE_CHECKING:
    from flowgen.engine.run import Run


class Replay(NamedTuple):
    """An earlier run whose first frames must be sampled again."""

    request: Request  # which shows only those
    exact: bool  # whether it has the weights and the kind of device that it had


class KeptLatents:
    """The latest stored latents that are of use to a request, and the runs to make after those."""

    def __init__(self, pipeline: Pipeline, request: Request) -> None:
        self.pipeline, self.request = pipeline, request
        self.resumable = False  # whether an interrupted replay has saved its state
        self.replayed: dict[str, float] | None = None  # what the replays took
        self._plan()

    def serves(self, request: Request) -> bool:
        """Return whether another request needs the same latents."""
        own, other = (
            (each.settings.earlier_runs, each.settings.reused_frames, each.repeats)
            for each in (self.request, request)
        )
        return own == other

    def _plan(self) -> None:
        pipeline, request = self.pipeline, self.request
        self.stored: Path | None = None
        self.replays: list[Replay] = []
        runs, needed = request.settings.earlier_runs, request.settings.reused_frames
        if request.repeats:
            runs = [*runs, request.repeats]
            needed = request.spec.needed_frames(request.settings)
        for count, last in reversed(list(enumerate(runs, start=1))):
            if _is_named_rightly(request, runs[:count]) and self._find(last.latents, needed):
                break
            if (given := last.settings.get("reused_frames", 0)) >= needed:
                continue  # a later run replaced all that this one sampled
            again = request_of(pipeline, runs[:count], request.placement.device)
            if self._find((record := again.record()).latents, needed):
                break
            known = {key: value for key, value in record.contents.items() if key in last.contents}
            device, dtype = record.settings["device"].partition(":")[0], record.settings["dtype"]
            exact = last.latents == replace(again.recipe, contents=known).latents_name(
                device, dtype
            )
            self.replays.insert(0, Replay(again.changed("shown_frames", needed), exact))
            needed = given

    @property
    def warnings(self) -> list[str]:
        if not self.replays:
            only = Note("All of this video is sampled already, so it is only decoded.")
            return [only] if self.request.decodes_only else []
        message = (
            "No latents of the earlier part are stored with these settings. Sampling that part "
            "first."
        )
        if all(replay.exact for replay in self.replays):
            return [Note(message)]
        return [
            f"{message} It may differ from before, since its files, device or record have changed."
        ]

    def latents(self, run: "Run", unfinished: UnfinishedVideo | None) -> Iterable[Piece]:
        """Return the latents for a run. A replay saves its state in `unfinished` while it runs."""
        started, flops = time.perf_counter(), 0
        stored = None
        while self.stored and not (stored := latent_store.open_pieces(self.stored)):
            self._plan()  # another process has just evicted them
            run.warn(self.warnings)
        pieces: Iterable[Piece] = stored or ()
        for replay in self.replays:
            pieces, spent = self._sample(replay, pieces, run, unfinished)
            flops += spent
            if run.stopping.is_set():
                return ()
        if self.replays:
            seconds = time.perf_counter() - started
            self.replayed = {"runs": len(self.replays), "pflops": flops / PETA, "seconds": seconds}
        return pieces

    def add_to_report(self, report: Report) -> None:
        if self.replayed:
            report["reused"]["replayed"] = self.replayed

    def add_to_forecast(self, report: Report, card: str | None) -> None:
        """Count the replays in a dry run's report, each as if it ran to its end."""
        from flowgen.workflows.dry_run import dry_run

        costs: list[Any] = []
        for replay in self.replays:
            forecast = dry_run(self.pipeline, replay.request, card=card)
            costs.append(forecast["pflops"]["executed"])
            for key in ("low", "high") if report["estimate_s"]["low"] is not None else ():
                report["estimate_s"][key] += forecast["estimate_s"][key] or 0
        if costs:
            pflops = None if None in costs else sum(costs)
            report["reused"]["replayed"] = {"runs": len(costs), "pflops": pflops, "seconds": None}

    def _sample(
        self,
        replay: Replay,
        reused: Iterable[Piece],
        run: "Run",
        unfinished: UnfinishedVideo | None,
    ) -> tuple[list[Piece], int]:
        """Return an earlier run's latents as far as they are needed, and their FLOPs."""
        again = self.pipeline.start(
            replay.request, run.listener, stopping=run.stopping, preview=run.preview, bulk=run.bulk
        )
        rendering = Rendering(self.pipeline, replay.request, again)
        try:
            with rendering.saving(unfinished) if unfinished else nullcontext():
                made = (each for each in rendering.segments(reused) if each.latents.numel())
                pieces = [(segment.window, segment.latents) for segment in made]
        finally:
            again.buffers.held.clear()
            self.resumable |= again.resumable
        if not run.stopping.is_set():
            if again.saver:
                shutil.rmtree(again.saver.folder, ignore_errors=True)
            self.resumable = False
        return pieces, again.stats.flops

    def _find(self, name: str | None, frames: int) -> bool:
        self.stored = latent_store.find(str(name), frames)
        return self.stored is not None


def is_stored(request: Request) -> bool:
    """Return whether the store has all latents of the run that a request repeats."""
    if request.repeats is None:
        return False
    runs = [*request.settings.earlier_runs, request.repeats]
    needed = request.spec.needed_frames(request.settings)
    return _is_named_rightly(request, runs) and bool(
        latent_store.find(str(runs[-1].latents), needed)
    )


def _is_named_rightly(request: Request, runs: list[EarlierRun]) -> bool:
    """Return whether the last run's settings give its `latents`, and not another video's.

    This needs none of its weights, which may be gone. The start is the request's in all runs.
    """
    run, frames = runs[-1], request.input_frames._replace(end_image=None)
    if not all(has_hashes(run, key) for key in FILE_KEYS):
        return False
    own = {"reused_frames": run.settings.get("reused_frames", 0), "earlier_runs": runs[:-1]}
    settings = recorded_settings(request.spec, run.settings).model_copy(update=own)
    if settings.end_image:
        if not matches(run, "end_image"):
            return False
        ending = Inputs({"end_image": settings.end_image}).read(settings)[0].end_image
        frames = frames._replace(end_image=ending)
    removed = removed_settings(run.settings["cache"], "cache.")
    recipe = Recipe(settings, frames.hashes, run.files, run.contents, removed)
    dtype = run.settings["dtype"]
    return run.latents in [recipe.latents_name(device, dtype) for device in ("cuda", "cpu")]
