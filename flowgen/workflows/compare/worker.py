"""Makes and measures the missing videos of one prompt, all on the same noise."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flowgen.attention.plugged import ReversedAttention
from flowgen.config.schema import INPUT_KEYS, Settings
from flowgen.engine import latent_store
from flowgen.engine.report import PETA, Report, to_json
from flowgen.engine.request import Request
from flowgen.engine.trace import to_line
from flowgen.io.files import read_object
from flowgen.io.mp4 import Mp4Writer
from flowgen.listener import Listener
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.worker import JobWorker
from flowgen.workflows.compare.folder import DETAILED, SCHEMA, SHOWN, ComparisonFolder, Video
from flowgen.workflows.compare.plan import PromptJob, Row
from flowgen.workflows.compare.sheet import token_map
from flowgen.workflows.experiment import CombinedProgress, FewerSteps, warm_up
from flowgen.workflows.recording import Metrics, Recording, record, stored_frames
from flowgen.workflows.rendering import open_writer


class Reference(NamedTuple):
    request: Request
    frames: np.ndarray


class ComparisonWorker(JobWorker[PromptJob]):
    """Holds the raw frames of the reference and of one other video at a time, on disk."""

    folder: ComparisonFolder

    def __init__(
        self, pipeline: Pipeline, folder: ComparisonFolder, overwrite: bool, listener: Listener
    ) -> None:
        super().__init__(pipeline, folder, overwrite, listener)
        self.metrics: Metrics | None = None
        self.fewer_steps: dict[str, FewerSteps] = {}  # for each shape of run that is warmed up

    def _make(self, job: PromptJob, held: ExitStack) -> None:
        folder, self.job = self.folder, job
        self.listener.job_started(job.name)
        folder.check_space()
        self._load(job.first)
        self.scratch = held.enter_context(folder.scratch(job.name))
        missing = sum(not folder.is_done(job, video) for video in folder.videos(job))
        missing += sum(folder.lacks_floor(job, video) for video in filter(None, folder.videos(job)))
        self.progress = CombinedProgress(self.listener, max(missing, 1))
        with self._guarded(job), self.pipeline.explain_oom():
            for row in folder.rows.values():
                if row.policy is None:
                    self._measure_against(row)
            folder.forget_failure(job.name)
            self.listener.progress(1)
            self.listener.job_ended(job.name, None)

    def _measure_against(self, plain: Row) -> None:
        folder, job = self.folder, self.job
        rows = [r for r in folder.rows.values() if r.policy and r.reference == plain.name]
        own = [folder.video(job, row) for row in (plain, *rows)]
        rivals = [folder.rival(job, row) for row in rows if folder.options.rivals]
        done = all(folder.is_done(job, video) for video in (*own, *rivals))
        if done and not folder.lacks_floor(job, own[0]):
            return
        request = self._request(own[0].job)
        fewer_steps = self._warm_up(request)
        if folder.is_done(job, own[0]) and (pieces := latent_store.open_pieces(own[0].latents)):
            reference = Reference(request, self._decoded(request, pieces))
        else:
            reference = Reference(request, self._run(own[:1], request, None, fewer_steps).frames)
        for video in own[1:]:
            if not folder.is_done(job, video):
                self._run([video], self._request(video.job), reference, fewer_steps)

        equal: dict[Path, list[Video]] = defaultdict(list, {own[0].path: own[:1]})
        for rival in filter(None, (folder.rival(job, row) for row in rows[: len(rivals)])):
            equal[rival.path].append(rival)
        for videos in equal.values():
            left = [video for video in videos if not folder.is_done(job, video)]
            if made := [video for video in videos if video not in left]:
                for video in left:
                    self._copy(made[0], video)
            else:
                self._run(left, self._request(left[0].job), reference, fewer_steps)
        if folder.lacks_floor(job, own[0]):
            self._measure_floor(own[0], reference)

    def _measure_floor(self, video: Video, reference: Reference) -> None:
        """Make the reference again with other rounding, and add how far it moves to its result."""
        request, result = reference.request, video.result()
        arguments = (
            self.pipeline,
            request,
            request.settings,
            self.scratch / "video",
            self.progress,
        )
        fidelity = self._measure(record(*arguments, kernel=ReversedAttention()), reference.frames)
        result["figures"]["floor"] = {key: fidelity[key] for key in ("psnr", "ssim")}
        self.progress.done += 1
        self._write(video.path, to_json(result))

    def _measure(self, made: Recording, reference: np.ndarray) -> dict[str, Any]:
        assert self.device is not None
        self.metrics = self.metrics or Metrics(self.device, self.folder.lpips)
        return self.metrics.measure(made.frames, reference)

    def _warm_up(self, request: Request) -> FewerSteps:
        """Run briefly once for each shape, so that no row pays for setting the kernels up."""
        plain, pipeline = request.settings, self.pipeline
        given = [key for key in INPUT_KEYS if getattr(plain, key)]
        shape = repr([plain.model_dump(exclude={"prompt", "negative", "seed", *given}), given])
        if shape not in self.fewer_steps:
            brief = request.with_settings(warm_up(request.spec, plain))
            record(pipeline, brief, plain, self.scratch / "video", None)
            self.fewer_steps[shape] = FewerSteps(request.spec, plain, request.device_and_dtype()[1])
        return self.fewer_steps[shape]

    def _decoded(self, request: Request, pieces: Iterable[latent_store.Piece]) -> np.ndarray:
        request = replace(request, repeats=request.record())
        segments = self.pipeline.stream(request, self.pipeline.start(request, None), pieces)
        return stored_frames(segments, self.scratch / "reference", request.settings)

    def _run(
        self, videos: list[Video], request: Request, against: Reference | None, fewer: FewerSteps
    ) -> Recording:
        """Make and measure the video that `videos` share. A reference has no `against`."""
        video, number, lines = videos[0], self.job.number, list[dict[str, Any]]()
        plain = (against.request if against else request).settings
        video.path.parent.mkdir(parents=True, exist_ok=True)
        traced = self.folder.needs_trace(self.job, video)
        with ExitStack() as stack:
            keep = None if against else stack.enter_context(latent_store.writing(video.latents))
            file = self.scratch / ("video" if against else "reference")
            trace = lines.append if traced else None
            made = record(self.pipeline, request, plain, file, self.progress, None, trace, keep)
        self.progress.done += len(videos)

        result = self._result(made, (against.frames if against else made.frames))
        if video.kind == "policy":
            rival = fewer.at_cost(made.stats.flops)
            result["rival"] = rival.model_dump(include={"steps", "sampler"})
        if against is None:
            result |= {key: made.report[key] for key in ("settings", "inputs", "hardware")}
            result["figures"]["floor"] = video.result().get("figures", {}).get("floor")
        if traced:
            self._write(video.path.with_suffix(".jsonl"), b"".join(map(to_line, lines)))
        if number < SHOWN:
            if video.kind == "policy" and (mapped := token_map(made.frames, made.computed)):
                result["token_range"], frames = mapped
                self._write_clip(video.path.with_suffix(".tokens.mp4"), frames, request.settings)
            self._write_clip(video.path.with_suffix(".mp4"), made.frames, request.settings)
        self._write(video.path, to_json(result))
        for each in videos if self.folder.kept else ():
            if self.folder.kept_status(each).state != "done":
                self._keep(each, request, made)
        return made

    def _result(self, made: Recording, reference: np.ndarray) -> dict[str, Any]:
        report, detailed = made.report, self.job.number < DETAILED
        fidelity = self._measure(made, reference)
        figures: dict[str, Any] = {key: report[key] for key in ("prompt", "seed")} | {
            "steps": made.steps,
            "sampler": report["settings"]["sampler"],
            "pflops": made.stats.flops / PETA,
            "paper_baseline": report["pflops"]["paper_baseline"],
            "latency_s": made.seconds,
            "denoise_s": report["latency_s"]["denoise"],
            "device_name": report["hardware"]["device_name"],
            **fidelity,
            "peak_memory_gb": {k: report["peak_memory_gb"][k] for k in ("device", "kv_cache")},
            "reuse": report["reuse"],
        }
        if not detailed:
            figures["per_frame"] = None
            figures["reuse"] = figures["reuse"] | {"chunks": None, "thresholds": None}
        return {"schema": SCHEMA, "figures": figures, "warnings": report["warnings"]}

    def _write(self, path: Path, content: bytes) -> None:
        self.folder.write(path, content, self.job.name)

    def _write_clip(self, path: Path, frames: Iterable[np.ndarray], settings: Settings) -> None:
        file = self.folder.pending(path, self.job.name)
        size = (settings.width, settings.height)
        Mp4Writer(file.partial, *size, settings.fps, settings.lossless).write_all(_bytes_of(frames))
        file.publish()

    def _keep(self, video: Video, request: Request, made: Recording) -> None:
        """Write the video and its report as `batch` would."""
        kept, skipped = self.folder.kept[video.name], video.job.variant.skipped
        unfinished = kept.unfinished(video.job)
        unfinished.prepare()
        writer = open_writer(request, unfinished, request.record(), bulk=True)
        writer.write_all(_bytes_of(made.frames[skipped:]))
        self._publish(video, unfinished.video, made.report, len(made.frames) - skipped)

    def _copy(self, source: Video, video: Video) -> None:
        """Keep an equal row's video for this row too."""
        other, unfinished = (
            self.folder.kept[source.name],
            self.folder.kept[video.name].unfinished(video.job),
        )
        unfinished.prepare()
        shutil.copyfile(other.videos / source.job.name, unfinished.video)
        report = read_object(other.report_path(source.job))
        self._publish(video, unfinished.video, report, report["video"]["frames"])

    def _publish(self, video: Video, partial: Path, report: Report, frames: int) -> None:
        kept = self.folder.kept[video.name]
        own = report["video"] | {"path": str(kept.shown / video.job.name), "frames": frames}
        kept.publish(video.job, partial, report | {"video": own})


def _bytes_of(frames: Iterable[np.ndarray]) -> Iterator[memoryview]:
    return (np.ascontiguousarray(frame).data for frame in frames)
