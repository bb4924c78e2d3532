"""`--workers`: hands a batch's jobs to Ray actors, and a dead one's jobs to another."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import torch

from flowgen.batch.folder import BatchFolder
from flowgen.batch.job import Job
from flowgen.batch.order import Order
from flowgen.batch.plan import Plan
from flowgen.batch.remote import RemoteWorker, connected
from flowgen.errors import FlowgenError, InputError, RunError
from flowgen.host import Host
from flowgen.listener import Listener

TRIES = 3  # of a job whose worker dies
DEATHS = 8  # for each worker, without any video being made, before the batch gives up
POLL = 0.5  # seconds


@dataclass
class Seat:
    actor: Any
    news: Any  # the answer that is awaited to `news()`
    making: Any = None  # and to `make()`
    job: Job | None = None  # that it is asked of
    ready: bool = False  # an actor that waits for a GPU must hold no job
    proven: bool = False  # it has ended a job
    held: dict[str, Job] = field(default_factory=dict)  # being sampled or written


class Cluster:
    def __init__(
        self, host: Host, plan: Plan, order: Order, folder: BatchFolder, listener: Listener
    ) -> None:
        self.order, self.folder, self.listener = order, folder, listener
        self.gpus = int(plan.placement["device"] != "cpu")
        model = (host.card.name, host.checkpoint, plan.placement["device"], plan.placement["dtype"])
        self.arguments = (model, folder, order.overwrite, torch.get_num_threads())
        self.queue: deque[tuple[Job, bool]] = deque()
        self.deaths: Counter[str] = Counter()
        self.barren = 0  # deaths since the last video
        self.ever_ready = False
        self.retired: list[Seat] = []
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
            seats = [self._seat() for _ in range(min(wanted, len(jobs)))]
            while self.queue or any(seat.held for seat in seats):
                awaited = [ref for seat in seats for ref in (seat.news, seat.making) if ref]
                answered = self.ray.wait(awaited)[0]
                seats = [kept for seat in seats if (kept := self._tend(seat, answered))]
                if not seats:
                    raise self.fault

    def _tend(self, seat: Seat, answered: list[Any]) -> Seat | None:
        """The seat itself, its replacement, or None if its machine is of no use."""
        try:
            self._serve(seat, answered)
        except self.ray.exceptions.RayError as error:
            refused = isinstance(error, self.ray.exceptions.RayTaskError)
            if seat.proven or not refused:
                self._bury(seat, str(error).strip().splitlines()[-1])
                return self._seat()
            # It cannot load the model. It stays alive, or the next worker would get its GPU.
            self.retired.append(seat)
            self.queue.extendleft((job, False) for job in seat.held.values())
            known = isinstance(error.cause, FlowgenError)
            self.fault = error.cause if known else RunError(f"A worker failed: {error.cause!r}")
            self.listener.warning(f"A worker is left out: {self.fault}")
            return None
        return seat

    def _seat(self) -> Seat:
        # One call makes a video while another asks how far it is.
        kind = self.ray.remote(num_cpus=0, num_gpus=self.gpus, max_concurrency=2)(RemoteWorker)
        actor = kind.remote(*self.arguments)
        return Seat(actor, actor.news.remote(0))

    def _serve(self, seat: Seat, answered: list[Any]) -> None:
        if seat.making in answered and seat.job:
            if not self.ray.get(seat.making):  # another process has it
                self.queue.append((seat.held.pop(seat.job.name), True))
            seat.making = seat.job = None
        if seat.news in answered:
            for event, *details in self.ray.get(seat.news):
                self._hear(seat, event, details)
            seat.ready = self.ever_ready = True
            seat.news = seat.actor.news.remote(POLL)
        if seat.ready and not seat.making and self.queue:
            seat.job, patient = self.queue.popleft()
            seat.held[seat.job.name] = seat.job
            seat.making = seat.actor.make.remote(seat.job, patient)

    def _hear(self, seat: Seat, event: str, details: list[Any]) -> None:
        if event == "job_ended":
            del seat.held[details[0]]
            self.barren, seat.proven = 0, True
        elif event == "job_started":
            self.shown = details[0]
        if event != "progress" or self.shown in seat.held:
            getattr(self.listener, event)(*details)

    def _bury(self, seat: Seat, cause: str) -> None:
        self.ray.kill(seat.actor)  # if it is only out of reach, it must let go of its locks
        self.barren += 1
        if not self.ever_ready or self.barren > DEATHS * (self.order.workers or 1):
            raise RunError(
                f"Workers die before they make a video: {cause} Check that each machine has "
                "flowgen, the memory for the model, and the folders at the same paths."
            )
        for name, job in seat.held.items():
            self.deaths[name] += 1
            if self.deaths[name] < TRIES:
                self.listener.warning(f"The worker of {name} died. The job is run again.")
                self.queue.appendleft((job, False))
            else:
                message = f"Its worker died {TRIES} times: {cause}"
                self.folder.note_failure(job, message)
                self.listener.job_ended(name, message)
