"""Ray itself: starting or joining it, and the actor that holds one model."""

import logging
import os
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from flowgen.batch.folder import BatchFolder
from flowgen.batch.job import Job
from flowgen.batch.worker import Worker
from flowgen.errors import InputError, RunError
from flowgen.host import Host
from flowgen.listener import Listener

# Ray reads these as it is imported. The second keeps it on the loopback address on any system.
LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
OBJECT_STORE = 100_000_000  # bytes, instead of a third of the memory: only settings pass through it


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
        self.worker = Worker(Host(*model), folder, overwrite, self)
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
