"""Runs a batch: finds the jobs that remain, hands them to workers, and writes the summaries."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from flowgen.config.migrations import BEGUN_WITH, removal_note, removed_settings
from flowgen.config.options import Options
from flowgen.config.schema import GIGA, Defaults
from flowgen.engine.latent_store import MAX_BYTES
from flowgen.engine.request import Request
from flowgen.errors import InputError, Note, RunError
from flowgen.io.delivery import Shape
from flowgen.io.mp4 import check_format
from flowgen.io.prompts.file import PromptFile
from flowgen.listener import Listener
from flowgen.paths import PathLike, expand
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.campaign import LATENT_BYTES, campaign, file_bytes, pixels
from flowgen.workflows.batch.folder import (
    SHEET,
    SUMMARIES,
    BatchFolder,
    JobFolder,
    Status,
    summarise,
    to_csv,
    to_text,
)
from flowgen.workflows.batch.jobs import BatchOptions, Job, NewWorker, Variant
from flowgen.workflows.batch.plan import BatchPlan
from flowgen.workflows.experiment import CombinedProgress
from flowgen.workflows.seeds import is_random, random_seed

SUMMARY_EVERY = 600  # seconds
SHEET_ROWS, SHEET_VIDEOS = 40, 1000  # on each page of the contact sheet, and in all


class JobRunner(CombinedProgress):
    """Hands jobs to a worker here or to several on Ray, and forwards their events to the caller."""

    def __init__(
        self, pipeline: Pipeline, options: BatchOptions, folder: JobFolder, listener: Listener
    ) -> None:
        super().__init__(listener, videos=1)  # so that progress is reported for each job
        self.pipeline, self.options, self.folder = pipeline, options, folder
        self.errors: dict[str, str] = {}

    def check_workers(self, placement: dict[str, Any]) -> None:
        if self.options.workers and ":" in placement["device"]:
            raise InputError("Ray gives each worker a GPU. Choose them with CUDA_VISIBLE_DEVICES.")

    def check_device(self, variants: Iterable[Variant]) -> None:
        """Check that each video fits. With Ray, leave the GPUs alone."""
        for variant in {id(each.pflops): each for each in variants}.values():
            if not self.options.workers:
                weights = self.pipeline.weights_for(dict(variant.settings))
                request = Request(
                    variant.settings, weights, variant.placement, repeats=variant.repeats
                )
                self.pipeline.start(request, None, planned=True)

    def check_formats(self, videos: Iterable[tuple[Variant, str]]) -> None:
        """Check that each video can be written to a file with its suffix."""
        distinct = {(id(variant.pflops), suffix): (variant, suffix) for variant, suffix in videos}
        for variant, suffix in distinct.values():
            own = variant.settings
            made = Shape(own.width, own.height, own.fps)
            check_format(suffix, variant.shape, own.lossless, None, made)

    def run_jobs(
        self, jobs: list[Any], total: int, placement: dict[str, Any], new_worker: NewWorker
    ) -> None:
        """Run the jobs in a folder that has been created."""
        if not self.folder.has_locks:
            self.warning(f"{self.folder.reports} has no locks. Give each process its own --shard.")
        self.listener.batch(len(jobs), total)
        if jobs and self.options.workers:
            from flowgen.workflows.batch.cluster import Cluster

            Cluster(self.pipeline, placement, self.options, self.folder, new_worker, self).run(jobs)
        elif jobs:
            queue = deque((job, False) for job in jobs)
            with new_worker(self.pipeline, self.options.overwrite, self) as worker:
                while queue:  # a locked job is retried last, in case its owner dies
                    job, wait = queue.popleft()
                    if not worker.make(job, wait):
                        queue.append((job, True))

    def job_started(self, name: str) -> None:
        self.listener.job_started(name)

    def job_ended(self, name: str, error: str | None) -> None:
        if error:
            self.errors[name] = error
        self.listener.job_ended(name, error)


class Batch(JobRunner):
    """One run of a batch."""

    folder: BatchFolder

    def __init__(
        self,
        pipeline: Pipeline,
        file: PathLike,
        batch_options: BatchOptions,
        options: Options,
        folder: BatchFolder,
        listener: Listener,
    ) -> None:
        super().__init__(pipeline, batch_options, folder, listener)
        self.source, self.given = PromptFile(expand(file)), options
        self.drawn: int | None = None  # under `--seed random`
        if is_random(options.get("seed")):
            assert batch_options.queue is not None
            queue = replace(batch_options.queue, scatters_seeds=True)
            self.options, kept = replace(batch_options, queue=queue), folder.drawn_seed()
            self.drawn = random_seed() if kept is None else kept
        self._make_plan()

    def _make_plan(self) -> None:
        folder, options = self.folder, self.given
        if self.drawn is not None:
            options = options | {"seed": self.drawn}

        def plan(defaults: Defaults) -> BatchPlan:
            source, own = self.source.anew(), options | {"defaults": defaults}
            return BatchPlan(self.pipeline, source, self.options, own, folder.videos, self.listener)

        self.plan = plan("current")
        if folder.may_have_former_defaults:
            with suppress(InputError):  # an earlier release would have refused it
                self._keep_former_defaults(plan("former"))
            planned = [job for job in self.plan.jobs if job.variant.settings.cache.predicts]
            for found in folder.begun(planned):
                notes = removal_note("A video of this batch", removed_settings(found))
                self.plan.warnings |= dict.fromkeys(notes)
        self.jobs: list[Job] = self.options.select_shard(self.plan.jobs)
        self.finished: dict[str, Status] = {}  # so that each report is read once
        self.last_summary = time.monotonic()

    def run(self) -> dict[str, Any]:
        for message in self.plan.warnings:
            self.warning(message)
        self.folder.check_outputs(self.plan.jobs, self.plan.files)
        self.folder.check_owner(self.plan.jobs)
        self.check_workers(self.plan.placement)
        self.check_formats((job.variant, job.suffix) for job in self.jobs)
        statuses = self._statuses(self.jobs)
        pairs = list(zip(self.jobs, statuses, strict=True))
        if self.options.dry_run:
            summary = summarise(self.jobs, statuses, self.folder, list(self.plan.warnings))
            left = [job.variant for job, status in pairs if status.state != "done"]
            return {"campaign": _campaign(left), **summary}
        others = [(job, status) for job, status in pairs if status.state == "different"]
        if others and not self.options.overwrite:
            raise InputError(
                f"{self.folder.shown} has {len(others):,} videos that are not this batch's. The "
                f"first is {others[0][0].name!r}: {others[0][1].message}. Choose another "
                "--output-dir, or replace them with --overwrite. --dry-run lists them."
            )
        remaining = [job for job, status in pairs if status.state != "done"]
        self.check_device(job.variant for job in remaining)
        self.folder.create()
        if self.drawn is not None and (kept := self.folder.keep_seed(self.drawn)) != self.drawn:
            self.drawn = kept
            self._make_plan()
            return self.run()
        self.folder.remove_leftovers([job for job, status in pairs if status.state == "done"])
        try:
            new_worker = partial(_worker, self.folder, self.options.layout is None)
            self.run_jobs(remaining, len(self.jobs), self.plan.placement, new_worker)
        finally:
            self._write_summaries()
        return self._summary(self.jobs)

    def remaining(self, seconds: float) -> None:
        self.listener.remaining(seconds)

    def resumed(self, fraction: float) -> None:
        self.listener.resumed(fraction)

    def job_started(self, name: str) -> None:
        if time.monotonic() - self.last_summary > SUMMARY_EVERY:
            try:
                self._write_summaries()
            except (RunError, OSError) as error:  # no reason to stop a week's work
                self.warning(f"The summaries are out of date: {error}")
        super().job_started(name)

    def _keep_former_defaults(self, former: BatchPlan) -> None:
        """Take the plan with an earlier release's defaults, if a job was begun with those."""
        for job, now in zip(former.jobs, self.plan.jobs, strict=True):
            before, after = job.recipe.of_file, now.recipe.of_file
            moved = {key: value for key, value in before.items() if after.get(key) != value}
            for found in filter(None, self.folder.begun([job] if moved else [])):
                if all(found.get(key, value) == value for key, value in moved.items()):
                    former.warnings[Note(f"This batch {BEGUN_WITH['former']}")] = None
                    self.plan = former
                    return

    def _statuses(self, jobs: list[Job]) -> list[Status]:
        unknown = [job for job in jobs if job.name not in self.finished]
        found = dict(zip((job.name for job in unknown), self.folder.statuses(unknown), strict=True))
        self.finished |= {name: each for name, each in found.items() if each.state == "done"}
        found |= {name: Status("failed", error) for name, error in self.errors.copy().items()}
        return [self.finished.get(job.name) or found[job.name] for job in jobs]

    def _summary(self, jobs: list[Job]) -> dict[str, Any]:
        return summarise(jobs, self._statuses(jobs), self.folder, list(self.plan.warnings))

    def _write_summaries(self) -> None:
        """Summarise all shards, so that the last one to end leaves the whole batch's summary."""
        self.last_summary = time.monotonic()
        with self.folder.summarising():
            summary = self._summary(self.plan.jobs)
            contents = (to_text(summary).encode(), to_csv(summary["jobs"]))
            for name, content in zip(SUMMARIES, contents, strict=True):
                self.folder.write(self.folder.reports / name, content, self.options.shard or "")
            self._write_sheets()

    def _write_sheets(self) -> None:
        """Join the rows that the workers drew of the first finished videos."""
        from flowgen.workflows.contact_sheet import stacked

        done = (job for job in self.plan.jobs if job.name in self.finished)
        rows = list(filter(Path.is_file, map(self.folder.sheet_row, islice(done, SHEET_VIDEOS))))
        for page, first in enumerate(range(0, len(rows), SHEET_ROWS), start=1):
            name = SHEET if page == 1 else SHEET.replace(".", f"-{page}.")
            content = stacked(rows[first : first + SHEET_ROWS])
            self.folder.write(self.folder.reports / name, content, self.options.shard or "")


def _campaign(variants: list[Variant]) -> dict[str, Any]:
    latents = sum(LATENT_BYTES * pixels(variant.settings) for variant in variants)
    disk = sum(file_bytes(variant.settings, variant.shape) for variant in variants) + min(
        latents, MAX_BYTES
    )
    disk += GIGA * max((variant.cost.state_gb for variant in variants), default=0)
    return campaign([variant.cost for variant in variants], disk)


def _worker(
    folder: BatchFolder, sheets: bool, pipeline: Pipeline, overwrite: bool, listener: Listener
) -> Any:
    from flowgen.workflows.batch.worker import Worker  # which imports torch

    return Worker(pipeline, folder, overwrite, listener, sheets)
