"""The Python API: load a model once, and generate many videos."""

import os
import time
from collections import abc
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, Unpack

from flowgen.config import DEFAULT_MODEL
from flowgen.config.options import HISTORY_KEYS, Options
from flowgen.engine.report import Report, to_json
from flowgen.engine.steering import Steering, open_length
from flowgen.errors import InputError
from flowgen.listener import Listener
from flowgen.paths import PathLike, expand
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.jobs import JOB_OPTIONS, BatchOptions, JobOptions, Queue
from flowgen.workflows.rendering import Rendering
from flowgen.workflows.request_builder import RequestBuilder, VideoOptions
from flowgen.workflows.video import OutputPaths, VideoFileOptions, VideoJob, for_card

if TYPE_CHECKING:
    from numpy import ndarray

    from flowgen.engine.run import Run
    from flowgen.workflows.compare.plan import Sweep
    from flowgen.workflows.experiment import Prompts


class Frames(NamedTuple):
    """A stretch of finished frames."""

    pixels: "ndarray"  # uint8 RGB, [frames, height, width, 3]
    start: int  # the number of its first frame in the video, from 0
    progress: float  # the share of the whole video's denoising that is done


class VideoStream:
    """An iterator over a video's `Frames`. The work happens as it is iterated."""

    def __init__(self, job: VideoJob, run: "Run") -> None:
        self.report: Report | None = None  # set once the last frames have been read
        self._stopping, self._frames = run.stopping, self._produce(job, run)
        self._request, self._steering = job.request, run.steering

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frames:
        return next(self._frames)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Leaving a `with` block frees the run's memory, even if frames were left unread."""
        self._frames.close()

    def stop(self) -> None:
        """End the stream after the current denoising step. Any thread may call this."""
        self._stopping.set()

    def set_prompt(self, prompt: str) -> None:
        """Use this prompt from the next chunk on. Any thread may call this."""
        self._steered().set_prompt(prompt)

    def finish(self) -> None:
        """End the video with a report, once each prompt has had a chunk. Any thread may."""
        self._steered().end()

    def _steered(self) -> Steering:
        open_length(self._request.spec, self._request.settings)
        if self._steering is None:
            raise InputError(
                "All of this video is made already. To steer it on, give more seconds."
            )
        return self._steering

    def _produce(self, job: VideoJob, run: "Run") -> abc.Generator[Frames, None, None]:
        import numpy as np

        pipeline, request, started, start = job.pipeline, job.request, time.perf_counter(), 0
        reused = job.reuse.latents(run, None)
        if run.stopping.is_set():
            return
        kept = (
            Frames(np.array(f)[None], 0, 0.0) for f in request.inputs.kept_frames(request.settings)
        )
        segments = Rendering(pipeline, request, run).segments(reused)
        made = (
            Frames(s.frames.numpy(), 0, 1.0 if request.decodes_only else run.progress)
            for s in segments
        )
        try:
            for frames in chain(kept, made):
                yield frames._replace(start=start)
                start += len(frames.pixels)
                if run.stopping.is_set():
                    return
        finally:
            segments.close()
            run.buffers.held.clear()
        if start == request.kept_frames + (run.steering or request).settings.length:
            self.report = pipeline.report(request, run, time.perf_counter() - started, None)
            job.reuse.add_to_report(self.report)


class Generator:
    """Makes videos with one model, which it loads once the first video's settings are checked."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        checkpoint: PathLike | None = None,
        text_encoder: PathLike | None = None,
        vae: PathLike | None = None,
        device: str | None = None,
        dtype: str | None = None,
    ) -> None:
        self._pipeline = Pipeline(model, checkpoint, device, dtype, text_encoder, vae)

    def generate(
        self,
        prompt: str | None = None,
        *,
        interactive: abc.Iterable[str] | None = None,
        listener: Listener | None = None,
        **options: Unpack[VideoFileOptions],
    ) -> Report:
        """Write one video and its report, and return the report.

        Each text that `interactive` yields becomes the prompt from the next chunk on, and its end
        ends the video.
        """
        if isinstance(interactive, bool | str):
            raise InputError("interactive takes the lines to read, such as sys.stdin.")
        paths = OutputPaths.taken_from(options)
        job = VideoJob(RequestBuilder(self._pipeline, prompt, options, lines=interactive))
        return job.generate(paths, listener)

    def samples(
        self,
        prompt: str | None = None,
        samples: int = 4,
        *,
        dry_run: bool = False,
        card: str | None = None,
        listener: Listener | None = None,
        **options: Unpack[VideoFileOptions],
    ) -> dict[str, Any]:
        """Generate on successive seeds. Return their `reports` and the contact `sheet`'s path."""
        from flowgen.workflows.samples import Samples, make_samples

        card, paths = for_card(self._pipeline, card, options), OutputPaths.taken_from(options)
        job = VideoJob(RequestBuilder(self._pipeline, prompt, options, several_seeds=samples != 1))
        if paths.streams:
            raise InputError("-o - plays one video. Leave out --samples, or name a file.")
        if dry_run:
            return Samples(job, samples, paths).dry_run(card)
        return make_samples(job, samples, paths, listener)

    def stream(
        self,
        prompt: str | None = None,
        *,
        listener: Listener | None = None,
        **options: Unpack[VideoOptions],
    ) -> VideoStream:
        """Check the settings, and return an iterator over the frames. It writes no video."""
        job = VideoJob(RequestBuilder(self._pipeline, prompt, options))
        request = job.request.changed("engine.resume", False)
        if request.file_shape != request.model_shape:  # only a file is scaled and interpolated
            width, height, fps = request.model_shape
            request = request.changed("output_size", f"{width}x{height}").changed("output_fps", fps)
        job.request = request
        steerable = (
            not request.decodes_only and request.spec.open_length(request.settings) is not None
        )
        return VideoStream(job, job.start(listener, steerable=steerable))

    def dry_run(
        self,
        prompt: str | None = None,
        *,
        card: str | None = None,
        **options: Unpack[VideoFileOptions],
    ) -> Report:
        """Make the checks of `generate`, and return the report as far as it can be forecast.

        This needs no weights, network or GPU, and writes only to caches. With a `card`, such
        as "rtx4090", the forecast is for that GPU's memory and published rates.
        """
        card, paths = for_card(self._pipeline, card, options), OutputPaths.taken_from(options)
        return VideoJob(RequestBuilder(self._pipeline, prompt, options)).dry_run(paths, card)

    def compare(
        self,
        prompts: "Prompts",
        policies: Sequence[str],
        output_dir: PathLike,
        *,
        sweep: "Sweep | None" = None,
        papers: bool = False,
        same_seed: bool = False,
        rivals: bool | None = None,
        lpips: bool = False,
        keep_videos: bool = False,
        trace: PathLike | None = None,
        merge: Sequence[PathLike] = (),
        floor: bool = True,
        scores: Sequence[PathLike] = (),
        listener: Listener | None = None,
        **options: Unpack[JobOptions],
    ) -> dict[str, Any]:
        """Measure policies against the uncached video, and return the content of compare.json.

        With `papers`, repeat the papers' tables with any `policies` added, and return papers.json.
        """
        from flowgen.workflows.compare.comparison import Comparison
        from flowgen.workflows.compare.papers import repeat_papers
        from flowgen.workflows.compare.plan import CompareOptions

        batch = self._job_options(options)
        own = CompareOptions(
            policies=policies,
            sweep=sweep,
            same_seed=same_seed,
            rivals=not papers if rivals is None else rivals,
            lpips=lpips,
            keep_videos=keep_videos or batch.layout is not None,
            trace=None if trace is None else expand(trace),
            merge=_paths(merge),
            floor=floor,
            scores=_paths(scores),
        )

        def comparison(folder: PathLike, rows: CompareOptions, given: Options) -> Comparison:
            given, heard = self._for_many(given), listener or Listener()
            return Comparison(self._pipeline, prompts, folder, rows, batch, given, heard)

        if papers:
            model = self._pipeline.family.name
            return repeat_papers(model, output_dir, own, batch, options, comparison)
        return comparison(output_dir, own, options).run()

    def analyze(
        self,
        prompt: str,
        output_dir: PathLike,
        *,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Draw the papers' figures from an uncached run, and return what analysis.json holds."""
        from flowgen.workflows.analyze.analysis import analyze

        options = self._for_many(options)
        return analyze(self._pipeline, prompt, output_dir, options, listener or Listener())

    def calibrate(
        self,
        prompts: "Prompts | None",
        output: PathLike,
        *,
        runs: int | None = None,
        held_out: "Prompts | None" = None,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Fit `policy` on the prompts, or on four of our own. Write the preset and return it.

        It makes at most `runs` videos. The gain is measured on the `held_out` prompts, by default
        two of our own; an empty list skips that.
        """
        from flowgen.workflows.calibrate.job import CalibrationJob, PresetFile

        job = CalibrationJob(self._pipeline, prompts, self._for_many(options), held_out, runs)
        with PresetFile(output, job.files) as file:
            from flowgen.workflows.calibrate.calibration import Calibration

            return Calibration(self._pipeline, job, file, listener or Listener()).run()

    def batch(
        self,
        file: PathLike,
        output_dir: PathLike,
        *,
        report_dir: PathLike | None = None,
        draft: bool = False,
        final: bool = False,
        format: str = "mp4",
        listener: Listener | None = None,
        **options: Unpack[JobOptions],
    ) -> dict[str, Any]:
        """Make a prompt file's videos that are still missing. Return the shard's summary."""
        from flowgen.workflows.batch.batch import Batch
        from flowgen.workflows.batch.folder import BatchFolder

        queue = Queue(draft, final, f".{str(format).lower().removeprefix('.')}")
        batch, folder = self._job_options(options, queue), BatchFolder(output_dir, report_dir)
        given = self._for_many(options)
        return Batch(self._pipeline, file, batch, given, folder, listener or Listener()).run()

    def bench(
        self,
        policies: Sequence[str],
        *,
        prompt: str | None = None,
        repeats: int = 3,
        random_weights: bool = False,
        scale: bool = False,
        weights_dir: PathLike | None = None,
        peer: bool | None = None,
        tuned_peer: bool | None = None,
        mp4: bool = True,
        profile: bool = False,
        report: PathLike | None = None,
        listener: Listener | None = None,
        **options: Unpack[Options],
    ) -> dict[str, Any]:
        """Time `none` and the policies side by side. Write the figures as JSON and return them."""
        from flowgen.workflows.bench.job import BenchFolder, BenchJob

        job = BenchJob(
            policies=policies,
            prompt=prompt,
            repeats=repeats,
            random_weights=random_weights,
            scale=scale,
            weights_dir=weights_dir,
            peer=peer,
            tuned_peer=tuned_peer,
            mp4=mp4,
            profile=profile,
            options=self._for_many(options),
        )
        pipeline, experiment = self._pipeline, job.check(self._pipeline)
        with BenchFolder(report, pipeline.family.name, experiment.files) as folder:
            from flowgen.workflows.bench.benchmark import Benchmark

            assert folder.scratch is not None
            result = Benchmark(
                pipeline, job, experiment, folder.scratch, listener or Listener()
            ).run()
            folder.report.write(to_json(result))
            folder.publish()
        return result | {"path": str(folder.report.path)}

    def _job_options(self, options: JobOptions, queue: Queue | None = None) -> BatchOptions:
        """Take the options that choose the jobs out of `options`."""
        given: Any = options
        own = {name: given.pop(name, None) for name in JOB_OPTIONS}
        own = {name: value for name, value in own.items() if value is not None}
        own["card"] = for_card(self._pipeline, own.get("card"), options)
        return BatchOptions(**own, queue=queue)

    def _for_many(self, options: Options) -> Options:
        """Return the options of a command that makes many videos, with arrays as files."""
        if given := [key for key in HISTORY_KEYS if options.get(key)]:
            raise InputError(f"Only `generate` takes these earlier runs. Leave out {given[-1]}.")
        return self._pipeline.checked(options)


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return list(map(expand, [given] if isinstance(given, str | os.PathLike) else given))
