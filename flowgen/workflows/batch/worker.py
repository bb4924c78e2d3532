"""Runs jobs in turn on one model, each under its lock."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Generic, Protocol, Self, TypeVar

import torch

from flowgen.engine.latent_store import Piece
from flowgen.engine.recipe import CONTENTS
from flowgen.engine.report import Report
from flowgen.engine.request import Request
from flowgen.engine.run import Run
from flowgen.engine.weights import Weights
from flowgen.errors import DiskError, FlowgenError, Note, RunError
from flowgen.io.files import PendingFile, content_hash
from flowgen.io.inputs import Inputs
from flowgen.io.mp4 import Mp4Writer
from flowgen.listener import Listener
from flowgen.optim.device import check_alive
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.folder import BatchFolder, JobFolder
from flowgen.workflows.batch.jobs import Job
from flowgen.workflows.contact_sheet import ContactSheet, encoded
from flowgen.workflows.from_earlier.kept_latents import KeptLatents
from flowgen.workflows.rendering import Rendering


class Named(Protocol):
    @property
    def name(self) -> str: ...


J = TypeVar("J", bound=Named)


class JobWorker(Generic[J]):
    """A runner of jobs. Its listener gets `job_ended` once for each job that `make` accepts."""

    def __init__(
        self, pipeline: Pipeline, folder: JobFolder, overwrite: bool, listener: Listener
    ) -> None:
        self.pipeline, self.folder = pipeline, folder
        self.overwrite, self.listener = overwrite, listener
        self.device: torch.device | None = None  # once the model is on it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def make(self, job: J, wait: bool) -> bool:
        """Run a job. If another process has its lock, wait if `wait`, or else return False."""
        lock = self.folder.lock(job.name)
        if not lock.acquire():
            if not wait:
                return False
            self.listener.warning(Note(f"Waiting for {job.name}, which another process is making."))
            lock.acquire(wait=True)
        with ExitStack() as held:
            held.callback(lock.release)
            state, message, _ = self.folder.status(job)
            if state == "done":
                self.listener.job_ended(job.name, None)
            elif state == "different" and not self.overwrite:
                self.listener.job_ended(
                    job.name, f"A video of this name has appeared, and {message}."
                )
            else:
                self._make(job, held)
        return True

    def _make(self, job: J, held: ExitStack) -> None:
        """Do a job. Only errors that would fail every job raise: of disk, model or device."""
        raise NotImplementedError

    def _load(self, job: Job) -> Run | None:
        """On the first call, load the weights if every job needs them, and return that run.

        Any other weights are loaded by their job, so that a fault in them fails no other.
        """
        if self.device:
            return None
        if not job.variant.shares_weights:
            weights = self.pipeline.weights_for({})
            self.device = self._bare_request(job, weights).device_and_dtype()[0]
            return None
        request = self._bare_request(job, self.pipeline.weights_for(dict(job.settings)))
        run = self.pipeline.start(request, self.listener, planned=True, bulk=True)
        with self.pipeline.explain_oom():
            self.pipeline.load(request, run)
        self.device = run.device
        return run

    def _bare_request(self, job: Job, weights: Weights) -> Request:
        own = job.variant
        placement = self.pipeline.placement_for(own.placement._asdict())
        return Request(job.settings, weights, placement, chosen=own.chosen, repeats=own.repeats)

    def _request(self, job: Job) -> Request:
        """Read a job's inputs, and fail it if any file is not the one that it was planned with."""
        settings, planned = job.settings, job.recipe
        inputs = Inputs(dict(settings))
        for name, path in inputs.paths.items():
            if content_hash(path) != planned.inputs[name]:
                raise RunError(f"{path} has changed since the batch began. Run it again.")
        request = self._bare_request(job, weights := self.pipeline.weights_for(dict(settings)))
        now = replace(planned, files=weights.described, contents=request.recipe.contents)
        now = now.adding(weights=weights.identity["weights"])
        for name, value in now.sources.items():
            if value != planned.sources.get(name):
                raise RunError(
                    f"A file for {name.removeprefix(CONTENTS)} has changed since the batch began. "
                    "Run it again."
                )
        frames, described, cropped = inputs.read(settings)
        warnings = [*job.variant.warnings, *request.spec.warnings(settings), *cropped]
        read = replace(
            request, warnings=warnings, inputs=inputs, input_frames=frames, input_report=described
        )
        return read.with_hashed_files()

    @contextmanager
    def _guarded(self, job: J) -> Iterator[None]:
        """End the job as failed after an error, unless that would fail every other job too."""
        try:
            yield
        except Exception as error:
            assert self.device is not None
            check_alive(self.device, error)
            if isinstance(error, DiskError):
                raise
            self._fail(job, error)

    def _fail(self, job: J, error: Exception) -> None:
        known = isinstance(error, FlowgenError | OSError)
        message = str(error) if known else f"{type(error).__name__}: {error}"
        self.folder.note_failure(job.name, message)
        self.listener.job_ended(job.name, message)


class Worker(JobWorker[Job]):
    """Makes a batch's videos. A thread finishes each MP4 while the next job samples."""

    folder: BatchFolder

    def __init__(
        self,
        pipeline: Pipeline,
        folder: BatchFolder,
        overwrite: bool,
        listener: Listener,
        sheets: bool = False,
    ) -> None:
        super().__init__(pipeline, folder, overwrite, listener)
        self.sheets = sheets  # whether it draws each video's row of the contact sheet

    def __exit__(self, *_: object) -> None:
        """Wait for fully sampled videos to be written, even after an interrupt."""
        self.writing.shutdown()

    @cached_property
    def writing(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "write")

    def _make(self, job: Job, held: ExitStack) -> None:
        self.listener.job_started(job.name)
        started = time.perf_counter()
        self.folder.check_space(self.folder.videos)
        first_run, report = self._load(job), None
        with self._guarded(job):
            unfinished = self.folder.unfinished(job)
            request = self._request(job).resuming(unfinished)
            run = first_run or self.pipeline.start(request, self.listener, planned=True, bulk=True)
            reuse = KeptLatents(self.pipeline, request)
            rendering = Rendering(self.pipeline, request, run)
            run.warn([*request.warnings, *reuse.warnings])
            held.callback(unfinished.close, complete=False)
            unfinished.prepare()
            video = PendingFile(self.folder.videos / job.name, unfinished.video)
            with self.pipeline.explain_oom():
                reused = reuse.latents(run, unfinished)
                writer = held.enter_context(rendering.writer(unfinished))
                with rendering.saving(unfinished):
                    self._sample(job, rendering, writer, reused)
            report = self.pipeline.report(request, run, 0, self.folder.shown / job.name)
            reuse.add_to_report(report)
        if report is None:
            return
        report["video"]["frames"] = request.file_frames(job.variant.skipped)

        def finish(held: ExitStack, sampled: float) -> None:
            try:
                with held:
                    writer.finish()
                    video.flush()
                    _add_latencies(report, started, sampled)
                    self.folder.publish(job, video.partial, report)
            except Exception as error:
                return self._fail(job, error)
            return self.listener.job_ended(job.name, None)

        self.writing.submit(finish, held.pop_all(), time.perf_counter())

    def _sample(
        self, job: Job, rendering: Rendering, writer: Mp4Writer, reused: Iterable[Piece]
    ) -> None:
        sheet = ContactSheet(rendering.request, rows=1)
        sheet.begin_row(f"line {job.line}, seed {job.seed}: {job.name}")
        for segment in rendering.write(writer, job.variant.skipped, reused):
            sheet.add_frames(segment.frames)
        if self.sheets:
            self.folder.write(self.folder.sheet_row(job), encoded(sheet.picture, "JPEG"))
        with rendering.run.stage("write"):  # so that videos cannot pile up behind a slow disk
            self.writing.submit(lambda: None).result()


def _add_latencies(report: Report, started: float, sampled: float) -> None:
    now = time.perf_counter()
    report["latency_s"]["total"] += now - started
    report["latency_s"]["write"] += now - sampled
