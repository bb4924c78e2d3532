"""Denoises a video through a window that slides over its chunks."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flowgen.cache.auto import AutoSettings
from flowgen.cache.policy import Decisions, Iteration, Policy
from flowgen.cache.predictor import LastResidual
from flowgen.cache.signals import joint_change, latent_motion, relative_change, scale_per_frame
from flowgen.cache.trajectory import Trajectory
from flowgen.engine.run import check_finite
from flowgen.models.geometry import PATCH
from flowgen.models.magi.config import CHUNK
from flowgen.models.magi.denoiser import Denoiser
from flowgen.models.magi.planner import MAIN, Pass, Planner, Work
from flowgen.models.magi.schedule import Schedule
from flowgen.models.patches import from_patches
from flowgen.resume.stateful import State, Stateful, moved, restored

ALL = slice(None)


class Turn(NamedTuple):
    iteration: Iteration
    work: list[Work]
    finished: Tensor | None  # the latents `[16, F, h, w]` of a chunk that took its last step


class Euler(Stateful):
    """The solver of one chunk, whose first frames may be `given`."""

    saved = ("index",)

    def __init__(self, times: list[float], given: Tensor) -> None:
        self.times, self.given, self.index = times, given, 0

    def step(self, x: Tensor, velocity: Tensor) -> Tensor:
        self.index += 1
        x = torch.cat([self.given, x[:, self.given.shape[1] :]], dim=1)
        return x + velocity * (self.times[self.index] - self.times[self.index - 1])


class Sampler(Stateful):
    """`noise` gives a chunk's, on any device. `prefix`, which may have no frames, is given.

    It is also the `Probe` that the policy reads.
    """

    saved = ("index", "policy", "latents", "predictors", "trajectories")

    def __init__(
        self,
        schedule: Schedule,
        denoiser: Denoiser,
        noise: Callable[[int], Tensor],
        prefix: Tensor,
        policy: Policy | None = None,
    ):
        self.schedule, self.denoiser, self.noise, self.prefix = schedule, denoiser, noise, prefix
        self.cache = schedule.settings.cache
        self.policy = policy or self.cache.start()
        self.planner, self.index = Planner(schedule), 0  # of the next iteration
        # Each by chunk. The latents are those of the active chunks and of the one before them.
        self.latents: dict[int, Tensor] = {}
        self.seen: dict[int, Tensor] = {}  # the active ones', as this iteration found them
        self.embedded: dict[int, Tensor] = {}
        self.signals: dict[int, Tensor] = {}
        self.before: dict[int, Tensor] = {}  # the previous iteration's signals
        self.predictors: dict[int, LastResidual] = {}
        self.trajectories: dict[int, Trajectory] = {}

    def run(self) -> Iterator[Turn]:
        for iteration in map(self.schedule.iteration, range(self.index, self.schedule.iterations)):
            work = self.planner.work(iteration, self._decide(iteration))
            velocities = self._velocities(work)
            for chunk, step in iteration.steps.items():
                if isinstance(self.cache, AutoSettings):
                    velocity = velocities[chunk][1] if chunk in velocities else None
                    self._follow(chunk, step, velocity)
                    continue
                if chunk in velocities:
                    self._record(chunk, step, *velocities[chunk])
                self._advance(chunk, step)
            check_finite(torch.stack([self.latents[c] for c in iteration.steps]), iteration)

            oldest, finished = min(iteration.steps), None
            if iteration.steps[oldest] == iteration.last_step:
                finished = self.latents[oldest][:, max(self.schedule.hidden - CHUNK * oldest, 0) :]
                del (self.trajectories or self.predictors)[oldest]
            self.index += 1
            yield Turn(iteration, work, finished)

    def state(self) -> State:
        """As a chunk finishes, other than the last."""
        own = {"evicted": self.planner.evicted, "queries": self.denoiser.queries}
        seen = self.seen if self.cache.signal_source else {}
        return super().state() | own | {"seen": seen, "kv": self._alive()}

    def restore(self, state: State) -> None:
        stored, state = state["kv"], moved(state | {"kv": None}, self.prefix.device)
        super().restore(state)
        self.planner.evicted, self.denoiser.queries = state["evicted"], state["queries"]
        self.predictors = {
            c: restored(self._predictor(), s) for c, s in state["predictors"].items()
        }
        self.trajectories = {
            chunk: restored(self._trajectory(chunk), own)
            for chunk, own in state["trajectories"].items()
        }
        self._observe(state["seen"])
        for rows, saved in zip(self._alive(), stored, strict=True):
            rows.copy_(saved)

    def _alive(self) -> list[Tensor]:
        chunks = self.schedule.alive(min(self.schedule.iteration(self.index - 1).steps))
        first, stop = (max(end - self.planner.evicted, 0) for end in (chunks.start, chunks.stop))
        return self.denoiser.store.slots(range(first, stop))

    def change(self, chunk: int | None) -> float:
        if chunk is not None:
            return relative_change(self.signals[chunk], self.before[chunk])
        if len(self.signals) == len(self.before):
            # Slot with slot. When the window slides, these are different chunks and all compute.
            return joint_change(zip(self.signals.values(), self.before.values(), strict=True))
        return joint_change(
            (now, self.before[c]) for c, now in self.signals.items() if c in self.before
        )

    def motion(self, chunk: int, branch: int) -> Tensor:
        """The video's first frame has no neighbour, and so counts as moving everywhere."""
        own = self.latents[chunk]
        neighbour = self.latents[chunk - 1][:, -1:] if chunk else own[:, :1]
        return scale_per_frame(latent_motion(torch.cat([neighbour, own], 1), PATCH), constant=1)

    def residual(self, chunk: int) -> Tensor:
        return self.predictors[chunk].predict(ALL, ALL)

    def _decide(self, iteration: Iteration) -> Decisions:
        held = range(max(min(iteration.steps) - 1, 0), max(iteration.steps) + 1)
        self.latents = {chunk: self._as_seen(chunk) for chunk in held}
        self.before = self.signals
        self._observe({chunk: self.latents[chunk] for chunk in iteration.steps})
        decisions = self.policy.decide(iteration, self)
        self.before = {}
        return decisions

    def _observe(self, latents: dict[int, Tensor]) -> None:
        self.seen, self.embedded = latents, {}
        self.embedded = {chunk: self.denoiser.embed(own) for chunk, own in latents.items()}
        self.signals = self.embedded if self.cache.signal_source == "embedding" else latents

    def _as_seen(self, chunk: int) -> Tensor:
        """A chunk's latents with its given frames written over them, as before every pass."""
        if (given := self._given(chunk)).shape[1] == CHUNK:
            return given.contiguous()
        own = self.latents[chunk] if chunk in self.latents else self.noise(chunk)
        return torch.cat([given, own[:, given.shape[1] :].to(given.device)], dim=1)

    def _given(self, chunk: int) -> Tensor:
        return self.prefix[:, CHUNK * chunk : CHUNK * (chunk + 1)]

    def _velocities(self, work: list[Work]) -> dict[int, tuple[Tensor | None, Tensor]]:
        """For each chunk that computes, its tokens and their velocity."""
        tokens: dict[int, Tensor | None] = {}
        sums: dict[int, Tensor] = {}
        for job in work:
            if not isinstance(job, Pass):
                self.denoiser.rearrange(job)
                continue
            chunk, clean = job.chunk, job.step is None
            x = self.denoiser.embed(self._as_seen(chunk)) if clean else self.embedded[chunk]
            if job.branch == MAIN:
                tokens[chunk] = job.tokens
            if (velocity := self.denoiser.run(job, x)) is not None:
                if job.tokens is None and tokens[chunk] is not None:
                    velocity = velocity[tokens[chunk]]
                sums[chunk] = job.weight * velocity + sums.get(chunk, 0)
        return {chunk: (tokens[chunk], velocity) for chunk, velocity in sums.items()}

    def _record(self, chunk: int, step: int, tokens: Tensor | None, velocity: Tensor) -> None:
        if self.cache.repeats != "velocity":
            velocity = velocity * self._step_size(step)
        if step == 0:
            self.predictors[chunk] = self._predictor()
        residual = velocity.unflatten(0, (CHUNK if tokens is None else 1, -1))
        self.predictors[chunk].record(ALL, ALL, tokens, residual[None])

    def _advance(self, chunk: int, step: int) -> None:
        """Euler's step. The published caches repeat an increment although the steps grow."""
        residual = self.predictors[chunk].predict(ALL, ALL)
        if self.cache.repeats == "velocity":
            residual = residual * self._step_size(step)
        increment = from_patches(residual, self.schedule.settings.grid[0])[0]
        self.latents[chunk] = self.latents[chunk] + increment

    def _follow(self, chunk: int, step: int, velocity: Tensor | None) -> None:
        schedule = self.schedule
        if step == 0:
            self.trajectories[chunk] = self._trajectory(chunk)
        if velocity is not None:
            patches = velocity.unflatten(0, (CHUNK, -1))[None]
            velocity = from_patches(patches, schedule.settings.grid[0])[0]
        self.latents[chunk] = self.trajectories[chunk].step(self.latents[chunk], velocity)

    def _predictor(self) -> LastResidual:
        shape = (CHUNK, self.schedule.settings.frame_tokens, PATCH * PATCH * len(self.prefix))
        return LastResidual(1, *shape, self.prefix.device)

    def _trajectory(self, chunk: int) -> Trajectory:
        assert isinstance(self.cache, AutoSettings)
        schedule, solver = self.schedule, Euler(self.schedule.times, self._given(chunk))
        return Trajectory(self.cache, solver, schedule.levels, schedule.regimes(chunk))

    def _step_size(self, step: int) -> float:
        return self.schedule.times[step + 1] - self.schedule.times[step]
