"""A batch from start to end: what is left to do, who does it, and its summaries."""

import time
from collections import deque
from pathlib import Path
from typing import Any

from flowgen.config.resolve import Options
from flowgen.errors import InputError, RunError
from flowgen.listener import Listener
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.folder import (
    SUMMARIES,
    BatchFolder,
    Status,
    summarise,
    to_csv,
    to_text,
)
from flowgen.workflows.batch.jobs import BatchOptions, Job
from flowgen.workflows.batch.plan import BatchPlan

SUMMARY_EVERY = 600  # seconds


class Batch(Listener):
    """It listens to its workers, and passes on what it hears."""

    def __init__(
        self,
        pipeline: Pipeline,
        order: BatchOptions,
        options: Options,
        folder: BatchFolder,
        listener: Listener,
    ) -> None:
        self.pipeline, self.order, self.folder, self.listener = pipeline, order, folder, listener
        self.plan = BatchPlan(pipeline, order, options, folder.videos)
        self.jobs: list[Job] = order.share(self.plan.jobs)
        self.done: dict[str, Status] = {}  # so that each report is read once
        self.errors: dict[str, str] = {}
        self.heard: set[str] = set()
        self.summarised = time.monotonic()

    def run(self) -> dict[str, Any]:
        for message in self.plan.warnings:
            self.warning(message)
        self.folder.check_owner(self.plan.jobs)
        statuses = self._statuses(self.jobs)
        if self.order.dry_run:
            return summarise(self.jobs, statuses, self.folder, list(self.plan.warnings))
        pairs = list(zip(self.jobs, statuses, strict=True))
        others = [(job, status) for job, status in pairs if status.state == "different"]
        if others and not self.order.overwrite:
            raise InputError(
                f"{self.folder.shown} has {len(others):,} videos that are not this batch's. The "
                f"first is {others[0][0].name!r}: {others[0][1].message}. Choose another "
                "--output-dir, or replace them with --overwrite. --dry-run lists them."
            )
        remaining = [job for job, status in pairs if status.state != "done"]
        self._check_device(remaining)
        self.folder.create()
        self.folder.sweep([job for job, status in pairs if status.state == "done"])
        if not self.folder.has_locks:
            self.warning(f"{self.folder.reports} has no locks. Give each process its own --shard.")
        self.listener.batch(len(remaining), len(self.jobs))
        try:
            if remaining and self.order.workers:
                from flowgen.workflows.batch.cluster import Cluster

                Cluster(self.pipeline, self.plan, self.order, self.folder, self).run(remaining)
            elif remaining:
                self._run_here(remaining)
        finally:
            self._write_summaries()
        return self._summary(self.jobs)

    def stage(self, name: str) -> None:
        self.listener.stage(name)

    def download(self, repository: str, size: int, folder: Path, free: int) -> None:
        self.listener.download(repository, size, folder, free)

    def progress(self, fraction: float) -> None:
        self.listener.progress(fraction)

    def resumed(self, fraction: float) -> None:
        self.listener.resumed(fraction)

    def warning(self, message: str) -> None:
        if message not in self.heard:
            self.heard.add(message)
            self.listener.warning(message)

    def job_started(self, name: str) -> None:
        if time.monotonic() - self.summarised > SUMMARY_EVERY:
            try:
                self._write_summaries()
            except (RunError, OSError) as error:  # no reason to stop a week's work
                self.warning(f"The summaries are out of date: {error}")
        self.listener.job_started(name)

    def job_ended(self, name: str, error: str | None) -> None:
        if error:
            self.errors[name] = error
        self.listener.job_ended(name, error)

    def _check_device(self, jobs: list[Job]) -> None:
        """A worker's device is its own, and asking a GPU for its memory would take some."""
        if self.order.workers and ":" in self.plan.placement["device"]:
            raise InputError("Ray gives each worker a GPU. Choose them with CUDA_VISIBLE_DEVICES.")
        if not self.order.workers:
            for variant in {id(job.variant): job.variant for job in jobs}.values():
                self.pipeline.start(variant.settings, None, planned=True)

    def _run_here(self, jobs: list[Job]) -> None:
        """A job that another process holds waits until last, in case that process dies."""
        from flowgen.workflows.batch.worker import Worker

        queue = deque((job, False) for job in jobs)
        with Worker(self.pipeline, self.folder, self.order.overwrite, self) as worker:
            while queue:
                job, patient = queue.popleft()
                if not worker.make(job, patient):
                    queue.append((job, True))

    def _statuses(self, jobs: list[Job]) -> list[Status]:
        unknown = [job for job in jobs if job.name not in self.done]
        found = dict(zip((job.name for job in unknown), self.folder.statuses(unknown), strict=True))
        self.done |= {name: status for name, status in found.items() if status.state == "done"}
        found |= {name: Status("failed", error) for name, error in self.errors.copy().items()}
        return [self.done.get(job.name) or found[job.name] for job in jobs]

    def _summary(self, jobs: list[Job]) -> dict[str, Any]:
        return summarise(jobs, self._statuses(jobs), self.folder, list(self.plan.warnings))

    def _write_summaries(self) -> None:
        """Of all shards, so that the last to end leaves the whole batch's."""
        self.summarised, lock = time.monotonic(), self.folder.lock("summary")
        lock.acquire(patient=True)
        try:
            summary = self._summary(self.plan.jobs)
            contents = (to_text(summary).encode(), to_csv(summary))
            for name, content in zip(SUMMARIES, contents, strict=True):
                self.folder.write(self.folder.reports / name, content, self.order.shard or "")
        finally:
            lock.release()
