"""`--workers`: hands a batch's jobs to Ray actors, and a dead one's jobs to another."""

import logging
import os
import signal
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from flowgen.errors import FlowgenError, InputError, RunError
from flowgen.listener import Listener
from flowgen.pipeline import Pipeline
from flowgen.workflows.batch.folder import BatchFolder
from flowgen.workflows.batch.jobs import BatchOptions, Job
from flowgen.workflows.batch.plan import BatchPlan
from flowgen.workflows.batch.worker import Worker

# Ray reads these as it is imported. The second keeps it on the loopback address on any system.
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
OBJECT_STORE = 100_000_000  # bytes, instead of a third of the memory: only settings pass through it

TRIES = 3  # of a job whose worker dies
DEATHS = 8  # for each worker, without any video being made, before the batch gives up
POLL = 0.5  # seconds


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """The module `ray`, running. A connection that the caller already has is used and left open."""
    with ExitStack() as undo:
        if address is None:
            undo.enter_context(patch.dict(os.environ, LOCAL))
        try:
            import ray
        except ImportError as error:
            raise InputError("--workers needs Ray. Install flowgen's ray extra, or ray.") from error
        if not ray.is_initialized():
            terminate = signal.getsignal(signal.SIGTERM)
            undo.callback(ray.shutdown)
            _start(ray, address)
            with suppress(ValueError):  # only the main thread has handlers
                signal.signal(signal.SIGTERM, terminate)  # Ray's own ends with another status
        yield ray


def _start(ray: Any, address: str | None) -> None:
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        if address is not None:
            ray.init(address, **quiet)
            return
        # Even with no dashboard and no usage reports, Ray starts an API server whose only job is
        # to ask the clouds' metadata addresses where it runs. No option turns that off.
        with (
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init("local", include_dashboard=False, object_store_memory=OBJECT_STORE, **quiet)
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(f"Could not {'join' if address else 'start'} Ray: {error}") from error


class RemoteWorker(Listener):
    """Keeps what its `Worker` says until the driver asks."""

    def __init__(self, model: tuple[Any, ...], folder: BatchFolder, overwrite: bool, threads: int):
        if not folder.locks.is_dir():
            raise RunError(f"This worker's machine does not see {folder.reports}.")
        self.threads = threads
        self.worker = Worker(Pipeline(*model), folder, overwrite, self)
        self.events: deque[tuple[Any, ...]] = deque()

    def make(self, job: Job, patient: bool) -> bool:
        torch.set_num_threads(self.threads)  # a CPU's sums depend on their number
        return self.worker.make(job, patient)

    def news(self, seconds: float) -> list[tuple[Any, ...]]:
        time.sleep(seconds)
        return [self.events.popleft() for _ in range(len(self.events))]

    def download(self, repository: str, size: int, folder: Path, free: int) -> None:
        self.events.append(("download", repository, size, folder, free))

    def progress(self, fraction: float) -> None:
        self.events.append(("progress", fraction))

    def resumed(self, fraction: float) -> None:
        self.events.append(("resumed", fraction))

    def warning(self, message: str) -> None:
        self.events.append(("warning", message))

    def job_started(self, name: str) -> None:
        self.events.append(("job_started", name))

    def job_ended(self, name: str, error: str | None) -> None:
        self.events.append(("job_ended", name, error))


@dataclass
class WorkerHandle:
    actor: Any
    news: Any  # the answer that is awaited to `news()`
    making: Any = None  # and to `make()`
    job: Job | None = None  # that it is asked of
    ready: bool = False  # an actor that waits for a GPU must hold no job
    proven: bool = False  # it has ended a job
    held: dict[str, Job] = field(default_factory=dict)  # being sampled or written


class Cluster:
    def __init__(
        self,
        pipeline: Pipeline,
        plan: BatchPlan,
        order: BatchOptions,
        folder: BatchFolder,
        listener: Listener,
    ) -> None:
        self.order, self.folder, self.listener = order, folder, listener
        self.gpus = int(plan.placement["device"] != "cpu")
        model = (
            pipeline.spec.name,
            pipeline.checkpoint,
            plan.placement["device"],
            plan.placement["dtype"],
        )
        self.arguments = (model, folder, order.overwrite, torch.get_num_threads())
        self.queue: deque[tuple[Job, bool]] = deque()
        self.deaths: Counter[str] = Counter()
        self.barren = 0  # deaths since the last video
        self.ever_ready = False
        self.retired: list[WorkerHandle] = []
        self.fault = FlowgenError()  # of the last of those
        self.shown: str | None = None  # the job that started last

    def run(self, jobs: list[Job]) -> None:
        self.queue.extend((job, False) for job in jobs)
        with connected(self.order.ray_address) as self.ray:
            wanted, there = self.order.workers or 1, self.ray.cluster_resources().get("GPU", 0)
            if wanted * self.gpus > there:
                problem = f"--workers {wanted} takes a GPU each, and Ray has {there:g}."
                if not self.order.ray_address:
                    raise InputError(f"{problem} Use fewer, or join a cluster with --ray-address.")
                self.listener.warning(f"{problem} The others start if it grows.")
            workers = [self._start_worker() for _ in range(min(wanted, len(jobs)))]
            while self.queue or any(worker.held for worker in workers):
                awaited = [ref for worker in workers for ref in (worker.news, worker.making) if ref]
                answered = self.ray.wait(awaited)[0]
                workers = [kept for worker in workers if (kept := self._tend(worker, answered))]
                if not workers:
                    raise self.fault

    def _tend(self, worker: WorkerHandle, answered: list[Any]) -> WorkerHandle | None:
        """The seat itself, its replacement, or None if its machine is of no use."""
        try:
            self._serve(worker, answered)
        except self.ray.exceptions.RayError as error:
            refused = isinstance(error, self.ray.exceptions.RayTaskError)
            if worker.proven or not refused:
                self._bury(worker, str(error).strip().splitlines()[-1])
                return self._start_worker()
            # It cannot load the model. It stays alive, or the next worker would get its GPU.
            self.retired.append(worker)
            self.queue.extendleft((job, False) for job in worker.held.values())
            known = isinstance(error.cause, FlowgenError)
            self.fault = error.cause if known else RunError(f"A worker failed: {error.cause!r}")
            self.listener.warning(f"A worker is left out: {self.fault}")
            return None
        return worker

    def _start_worker(self) -> WorkerHandle:
        # One call makes a video while another asks how far it is.
        kind = self.ray.remote(num_cpus=0, num_gpus=self.gpus, max_concurrency=2)(RemoteWorker)
        actor = kind.remote(*self.arguments)
        return WorkerHandle(actor, actor.news.remote(0))

    def _serve(self, worker: WorkerHandle, answered: list[Any]) -> None:
        if worker.making in answered and worker.job:
            if not self.ray.get(worker.making):  # another process has it
                self.queue.append((worker.held.pop(worker.job.name), True))
            worker.making = worker.job = None
        if worker.news in answered:
            for event, *details in self.ray.get(worker.news):
                self._hear(worker, event, details)
            worker.ready = self.ever_ready = True
            worker.news = worker.actor.news.remote(POLL)
        if worker.ready and not worker.making and self.queue:
            worker.job, patient = self.queue.popleft()
            worker.held[worker.job.name] = worker.job
            worker.making = worker.actor.make.remote(worker.job, patient)

    def _hear(self, worker: WorkerHandle, event: str, details: list[Any]) -> None:
        if event == "job_ended":
            del worker.held[details[0]]
            self.barren, worker.proven = 0, True
        elif event == "job_started":
            self.shown = details[0]
        if event != "progress" or self.shown in worker.held:
            getattr(self.listener, event)(*details)

    def _bury(self, worker: WorkerHandle, cause: str) -> None:
        self.ray.kill(worker.actor)  # if it is only out of reach, it must let go of its locks
        self.barren += 1
        if not self.ever_ready or self.barren > DEATHS * (self.order.workers or 1):
            raise RunError(
                f"Workers die before they make a video: {cause} Check that each machine has "
                "flowgen, the memory for the model, and the folders at the same paths."
            )
        for name, job in worker.held.items():
            self.deaths[name] += 1
            if self.deaths[name] < TRIES:
                self.listener.warning(f"The worker of {name} died. The job is run again.")
                self.queue.appendleft((job, False))
            else:
                message = f"Its worker died {TRIES} times: {cause}"
                self.folder.note_failure(job, message)
                self.listener.job_ended(name, message)
