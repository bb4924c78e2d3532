"""Denoises one window."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from flowgen.cache.auto import AutoSettings
from flowgen.cache.policy import Iteration, Policy
from flowgen.cache.signals import hidden_motion, latent_motion, relative_change, scale_per_frame
from flowgen.cache.trajectory import Trajectory
from flowgen.engine.run import check_finite
from flowgen.models.geometry import PATCH
from flowgen.models.skyreels.denoiser import Denoiser, Video, as_slice
from flowgen.models.skyreels.planner import Pass, Planner
from flowgen.models.skyreels.schedule import Window, noise_levels
from flowgen.models.skyreels.solver import UniPC


class WindowSampler:
    """Turns `latents` `[16, F, h, w]`, a clean prefix and then noise, into clean latents in place.

    It is also the `Probe` that the window's policy reads.
    """

    def __init__(
        self, video: Video, window: Window, latents: Tensor, spans: Sequence[int] = ()
    ) -> None:
        self.video, self.window, self.latents = video, window, latents
        self.denoiser = Denoiser(video, window, spans)
        sigmas = noise_levels(video.settings.steps, video.settings.sampler.shift)[0]
        self.solvers: dict[int, UniPC] = defaultdict(lambda: UniPC(sigmas))
        self.trajectories: dict[int, Trajectory] = {}
        if isinstance(cache := video.settings.cache, AutoSettings):
            self.trajectories = {
                c: Trajectory(cache, UniPC(sigmas), sigmas) for c in window.sampled
            }
        self.index = 0
        self.before = latents  # as the previous iteration found them

    def run(
        self, draw: Callable[[int], Tensor], policy: Policy | None = None
    ) -> Iterator[tuple[Iteration, list[Pass]]]:
        """Yields after each iteration. `draw(frames)` gives that many frames of fresh noise."""
        window = self.window
        for iteration, passes in Planner(self.video.settings, window).plan(self, policy):
            if self.video.settings.cache.signal_source == "latent":
                self.before = self.latents.clone()
            seen = self.latents
            if window.prefix_noise:
                # Drawn even when no pass reads it, so that all policies get the same noise.
                seen, frames = seen.clone(), window.prefix * window.block
                seen[:, :frames].lerp_(draw(frames), window.prefix_noise / 1000)
            active = window.span(min(iteration.steps), max(iteration.steps))
            self.denoiser.embed(seen, active)
            for job in passes:
                self.denoiser.run(job, seen)
            self._step(iteration, passes)
            self.index += 1
            yield iteration, passes

    def change(self, chunk: int | None) -> float:
        if self.video.settings.cache.signal_source == "modulation":
            return self.video.times.change(self.window, chunk, self.index)
        frames = slice(None) if chunk is None else as_slice(self.window.span(chunk))
        return relative_change(self.latents[:, frames], self.before[:, frames])

    def motion(self, chunk: int, branch: int) -> Tensor:
        span = self.window.span(chunk)
        frames = range(max(span.start - 1, 0), span.stop)  # with the neighbour, if there is one
        if len(frames) == 1:
            return self.latents.new_ones(1, self.video.settings.frame_tokens)
        if self.video.settings.cache.motion_map == "hidden":
            motion = hidden_motion(self.denoiser.hidden(frames, slice(branch, branch + 1))[0])
        else:
            motion = latent_motion(self.latents[:, as_slice(frames)], PATCH)
        if chunk == 0:
            motion = torch.cat([motion[:1], motion])
        return scale_per_frame(motion)

    def residual(self, chunk: int) -> Tensor:
        return self.denoiser.predictor.predict(slice(None), as_slice(self.window.span(chunk)))

    def _step(self, iteration: Iteration, passes: list[Pass]) -> None:
        for chunk in iteration.steps:
            frames = self.window.span(chunk)
            latents = self.latents[:, as_slice(frames)]
            if trajectory := self.trajectories.get(chunk):
                computed = any(frames.start in job.outputs for job in passes)
                latents.copy_(trajectory.step(latents, self._velocity(chunk) if computed else None))
            else:
                latents.copy_(self.solvers[chunk].step(latents, self._velocity(chunk)))
        check_finite(self.latents, iteration)

    def _velocity(self, chunk: int) -> Tensor:
        video, settings = self.video, self.video.settings
        embedding = video.times.embedding(self.window.timestep(chunk, self.index))
        velocity, *negative = video.transformer.velocity(
            self.denoiser.hidden(self.window.span(chunk)), embedding, settings.grid[0]
        )
        return negative[0].lerp(velocity, settings.guidance) if negative else velocity
