"""Sends a run's frames into its file, its latents into the store, and its state to the disk."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flowgen.config.schema import EarlierRun
from flowgen.engine import latent_store
from flowgen.engine.latent_store import Piece
from flowgen.engine.outputs import RECORD, UnfinishedVideo
from flowgen.engine.recipe import DEFAULTS, PLANNER_CHOSE_BITS
from flowgen.engine.request import Request
from flowgen.engine.sharing import keep_record, record_file, video_comment
from flowgen.io.caches import write_cache_file
from flowgen.io.mp4 import Mp4Writer, add_comment
from flowgen.models.network import Segment
from flowgen.pipeline import Pipeline, as_made, record_of

if TYPE_CHECKING:
    from torch import Tensor

    from flowgen.engine.run import Run


def open_writer(
    request: Request, unfinished: UnfinishedVideo, record: EarlierRun, bulk: bool
) -> Mp4Writer:
    """Store a video's record, and start the writer of its file and of its preview.

    A steered video has no record before its end.
    """
    if not request.steered:
        keep_record(record, bulk)
    return Mp4Writer(
        unfinished.video,
        *request.file_shape,
        request.settings.lossless,
        unfinished.preview,
        request.inputs.sound,
        None if request.steered else video_comment(record),
        unfinished.suffix,
        request.model_shape,
    )


@dataclass(frozen=True)
class Rendering:
    pipeline: Pipeline
    request: Request
    run: "Run"

    def render(
        self,
        unfinished: UnfinishedVideo,
        *,
        keeps_latents: bool,
        mp4: bool = True,
        reused: Iterable[Piece] = (),
        on_frames: Callable[["Tensor"], None] = lambda frames: None,
    ) -> dict[str, "Tensor"]:
        """Make the video in its unfinished folder, and return each window's latents if asked to."""
        import torch

        request, run = self.request, self.run
        announced = request.decodes_only or not mp4
        latents: dict[str, list[Tensor]] = defaultdict(list)
        with ExitStack() as held:
            held.enter_context(self.saving(unfinished))
            writer = held.enter_context(self.writer(unfinished)) if mp4 else None
            if writer:
                segments = self.write(writer, reused=reused)
            else:
                segments = self.pipeline.stream(request, run, reused)
            for segment in segments:
                if not announced and run.progress < 1:
                    announced = True
                    run.listener.preview(unfinished.preview)
                if keeps_latents:
                    latents[f"latents.{segment.window}"].append(segment.latents)
                on_frames(segment.frames)
            if writer:
                with run.stage("write"):
                    writer.finish()
                    if request.steered:
                        self._name_steered_video(unfinished)
        return {name: torch.cat(parts, dim=1) for name, parts in latents.items()}

    def writer(self, unfinished: UnfinishedVideo) -> Mp4Writer:
        return open_writer(
            self.request, unfinished, record_of(self.request, self.run), self.run.bulk
        )

    def _name_steered_video(self, unfinished: UnfinishedVideo) -> None:
        record = record_of(as_made(self.request, self.run), self.run)
        keep_record(record, self.run.bulk)
        if comment := video_comment(record):
            add_comment(unfinished.video, unfinished.suffix, comment)

    def write(
        self, writer: Mp4Writer, skipped: int = 0, reused: Iterable[Piece] = ()
    ) -> Iterator[Segment]:
        """Stream the video into `writer`, after a kept clip and less the first `skipped` frames."""
        with self.run.stage("write"):
            for frame in self.request.inputs.kept_frames(self.request.settings):
                writer.write(frame, converted=True)
        for segment in self.segments(reused):
            frames, skipped = segment.frames[skipped:], max(skipped - len(segment.frames), 0)
            if len(frames):
                with self.run.stage("write", waits=False):
                    writer.write(frames.numpy().data)
            yield segment

    def segments(self, reused: Iterable[Piece] = ()) -> Generator[Segment, None, None]:
        """Stream the video. If it comes to its end, its latents are stored for later runs."""
        from flowgen.engine.run import Stopped

        request, run = self.request, self.run
        segments = self.pipeline.stream(request, run, reused)
        if request.decodes_only:
            yield from segments
            return
        # What a steered video is, and so the name of its latents, is known only at its end.
        name = secrets.token_hex(16) if run.steering else str(record_of(request, run).latents)
        if request.settings.shown_frames:
            name = latent_store.part_name(name, request.spec.needed_frames(request.settings))
        with suppress(Stopped):
            with latent_store.keeping(name, run.bulk) as keep:
                for segment in segments:
                    if segment.latents.numel():
                        with run.stage("write", waits=False):
                            keep((segment.window, segment.latents))
                    yield segment
                if run.stopping.is_set():
                    raise Stopped
            if run.steering:
                final = record_of(as_made(request, run), run)
                latent_store.rename(name, str(final.latents), run.bulk)

    @contextmanager
    def saving(self, unfinished: UnfinishedVideo) -> Iterator[None]:
        """Load the model, and let the run save and resume its state inside this context."""
        from flowgen.optim.device import dtype_name

        request, run = self.request, self.run
        if request.decodes_only:
            yield
            return
        assert run.memory_plan is not None
        settings, bits = request.settings, run.savings.kv_bits
        recipe = request.recipe.of_latents | {"kv.bits": bits, DEFAULTS: settings.defaults}
        recipe[PLANNER_CHOSE_BITS] = bits != settings.kv.bits
        unfinished.check_space(run.memory_plan.disk, recipe)
        self.pipeline.load(request, run, encodes_text=True)
        recipe |= self.pipeline.loaded_identity | {"dtype": dtype_name(run.dtype)}
        with ExitStack() as stack:
            stack.callback(run.buffers.held.clear)  # pinned memory must not wait for the collector
            if settings.engine.resume:
                folder, warnings = unfinished.state_folder(recipe)
                run.warn(warnings)
                write_cache_file(folder / RECORD, record_file(record_of(request, run)))
                stack.enter_context(run.saving(folder, recipe))
            elif unfinished.has_state:
                unused = f"With engine.resume=false, the state in {unfinished.path} is not used."
                run.warn([f"{unused} It is kept until this video is complete."])
            yield
