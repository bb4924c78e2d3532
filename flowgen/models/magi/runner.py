"""Executes the passes of a MAGI video, and steps its chunks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from flowgen.attention.layout import CacheAccess, CacheShape, Eviction
from flowgen.caching.costs import Iteration
from flowgen.caching.predictors import LastResidual
from flowgen.caching.signals import joint_change, latent_motion, relative_change, scale_per_frame
from flowgen.config.schema import PATCH
from flowgen.models.base import ModelRunner, RunContext
from flowgen.models.layouts import from_patches
from flowgen.models.magi.conditioning import Conditioning
from flowgen.models.magi.config import CHUNK
from flowgen.models.magi.scheduler import MAIN, MagiScheduler, Pass, Share, Work
from flowgen.models.magi.transformer import Transformer, rotary_table
from flowgen.state import State, Stateful, moved, restored, state_of

ALL = slice(None)


class Euler(Stateful):
    """The solver of one chunk, whose first frames may be `given`."""

    saved = ("index",)

    def __init__(self, times: list[float], given: Tensor) -> None:
        self.times, self.given, self.index = times, given, 0

    def step(self, x: Tensor, velocity: Tensor) -> Tensor:
        self.index += 1
        x = torch.cat([self.given, x[:, self.given.shape[1] :]], dim=1)
        return x + velocity * (self.times[self.index] - self.times[self.index - 1])


class MagiRunner(ModelRunner):
    """`noise` gives a chunk's noise, on any device. `prefix` has the latents of a picture or clip,
    and otherwise no frames.
    """

    def __init__(
        self,
        scheduler: MagiScheduler,
        transformer: Transformer,
        conditioning: Conditioning,
        run: RunContext,
        noise: Callable[[int], Tensor],
        prefix: Tensor,
    ) -> None:
        self.scheduler, self.schedule = scheduler, scheduler.schedule
        self.transformer, self.conditioning, self.execution = (
            transformer,
            conditioning,
            run.execution,
        )
        self.settings = settings = scheduler.settings
        self.noise, self.prefix, config = noise, prefix, transformer.config
        heads = (config.layers, settings.branches, config.kv_heads, config.head_dim)
        shape = CacheShape(*heads, CHUNK, settings.frame_tokens)
        self.attention = run.attention(settings, shape, self.schedule.capacity)
        self.rotation = lru_cache(settings.sampler.window_size + 1)(
            lambda chunk: rotary_table(transformer.bands, chunk, *settings.grid)
        )
        self.oldest = 0  # the current iteration's first active chunk
        # Each is by chunk. The latents are those of the active chunks and of the one before them.
        self.latents: dict[int, Tensor] = {}
        self.seen: dict[int, Tensor] = {}  # the active ones', as this iteration found them
        self.embedded: dict[int, Tensor] = {}
        self.signals: dict[int, Tensor] = {}
        self.before: dict[int, Tensor] = {}  # the previous iteration's signals
        self.residuals: dict[int, LastResidual] = {}
        # For each chunk that this iteration computed, its tokens if not all, and their velocity.
        self.velocities: dict[int, tuple[Tensor | None, Tensor]] = {}

    def observe(self, iteration: Iteration) -> None:
        self.oldest = min(iteration.steps)
        held = range(max(self.oldest - 1, 0), max(iteration.steps) + 1)
        self.latents = {chunk: self._with_given_frames(chunk) for chunk in held}
        self.before = self.signals
        self._embed_active({chunk: self.latents[chunk] for chunk in iteration.steps})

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

    def execute(self, iteration: Iteration, passes: list[Work]) -> None:
        """A chunk's velocity is the weighted sum of its passes' results."""
        self.before, self.velocities = {}, {}
        tokens: dict[int, Tensor | None] = {}
        for job in passes:
            if not isinstance(job, Pass):
                self._rearrange(job)
                continue
            if job.tokens is not None:
                job = replace(job, tokens=job.tokens.to(self.prefix.device))
            chunk, clean = job.chunk, job.step is None
            x = self._embed(self._with_given_frames(chunk)) if clean else self.embedded[chunk]
            if job.branch == MAIN:
                tokens[chunk] = job.tokens
            if (velocity := self._run_pass(job, x)) is not None:
                if job.tokens is None and tokens[chunk] is not None:
                    velocity = velocity[tokens[chunk]]
                earlier = self.velocities[chunk][1] if chunk in self.velocities else 0
                self.velocities[chunk] = (tokens[chunk], job.weight * velocity + earlier)

    def _run_pass(self, job: Pass, x: Tensor) -> Tensor | None:
        """Return the velocity of the pass's tokens, `[tokens, 64]`, if the pass has a weight."""
        rotation, size, access = self.rotation(job.chunk), self.attention.cache.chunk_tokens, None
        if job.tokens is not None:
            x, rotation = x[:, job.tokens], rotation[:, job.tokens]
        if job.branch is not None:
            seen = slice(job.slots.start * size, job.slots.stop * size)
            branch = slice(job.branch, job.branch + 1)
            access = CacheAccess(branch, seen, job.tokens, keeps_queries=job.keeps_queries)
        gates, text = self.conditioning.gates(job), self.conditioning.text(job)
        attend = partial(self.attention, access)
        x = self.transformer(x, gates, rotation, text, attend, job.keys_only, self.execution)
        return self.transformer.velocity(x)[0] if job.weight else None

    def _rearrange(self, change: Eviction | Share) -> None:
        if isinstance(change, Share):
            size = self.attention.cache.chunk_tokens
            self.attention.cache.share(slice(change.slot * size, (change.slot + 1) * size))
        else:
            self.attention.evict(change)

    def advance(self, chunk: int, step: int) -> None:
        """Take Euler's step. The published caches repeat an increment although the steps grow."""
        size = self.schedule.times[step + 1] - self.schedule.times[step]
        keeps_velocity = self.settings.cache.repeats == "velocity"
        if step == 0:
            self.residuals[chunk] = self._no_residual()
        if chunk in self.velocities:
            tokens, velocity = self.velocities[chunk]
            residual = velocity if keeps_velocity else velocity * size
            residual = residual.unflatten(0, (CHUNK if tokens is None else 1, -1))
            self.residuals[chunk].record(ALL, ALL, tokens, residual[None])
        increment = self.residual(chunk) * size if keeps_velocity else self.residual(chunk)
        self.latents[chunk] = (
            self.latents[chunk] + from_patches(increment, self.settings.grid[0])[0]
        )
        if step == self.settings.steps - 1:
            del self.residuals[chunk]

    def latents_of(self, chunk: int) -> Tensor:
        return self.latents[chunk]

    def set_latents(self, chunk: int, latents: Tensor) -> None:
        self.latents[chunk] = latents

    def velocity(self, chunk: int) -> Tensor | None:
        if chunk not in self.velocities:
            return None
        patches = self.velocities[chunk][1].unflatten(0, (CHUNK, -1))[None]
        return from_patches(patches, self.settings.grid[0])[0]

    def solver(self, chunk: int) -> tuple[Euler, Sequence[float], Sequence[Hashable]]:
        schedule = self.schedule
        return Euler(schedule.times, self._given(chunk)), schedule.levels, schedule.regimes(chunk)

    def residual(self, chunk: int) -> Tensor:
        return self.residuals[chunk].predict(ALL, ALL)

    def finished(self, iteration: Iteration) -> Tensor | None:
        if iteration.steps[self.oldest] != iteration.last_step:
            return None
        return self.latents[self.oldest][:, max(self.schedule.hidden - CHUNK * self.oldest, 0) :]

    def state(self) -> State:
        """Return the state just after a chunk has finished."""
        return {
            "latents": self.latents,
            "predictors": state_of(self.residuals),
            "queries": self.attention.queries,
            "seen": self.seen if self.settings.cache.signal_source else {},
            "kv": self._live_rows(),
        }

    def restore(self, state: State) -> None:
        """The scheduler must have been restored first."""
        own = moved(
            {k: state[k] for k in ("latents", "predictors", "queries", "seen")}, self.prefix.device
        )
        self.oldest = min(self.schedule.iteration(state["index"] - 1).steps)
        self.latents, self.attention.queries = own["latents"], own["queries"]
        self.residuals = {c: restored(self._no_residual(), s) for c, s in own["predictors"].items()}
        self._embed_active(own["seen"])
        for rows, saved in zip(self._live_rows(), state["kv"], strict=True):
            rows.copy_(saved)

    def _live_rows(self) -> list[Tensor]:
        """Return the rows of the KV cache that will be read again before they are written."""
        chunks = self.schedule.alive(self.oldest)
        first, stop = (max(end - self.scheduler.evicted, 0) for end in (chunks.start, chunks.stop))
        return self.attention.cache.slots(range(first, stop))

    def _embed(self, latents: Tensor) -> Tensor:
        """Turn a chunk `[16, 6, h, w]` into float32 tokens `[1, n, D]`."""
        return self.transformer.embed(latents[None])

    def _embed_active(self, latents: dict[int, Tensor]) -> None:
        self.seen, self.embedded = latents, {}  # which frees the old embeddings first
        self.embedded = {chunk: self._embed(own) for chunk, own in latents.items()}
        self.signals = (
            self.embedded if self.settings.cache.signal_source == "embedding" else latents
        )

    def _with_given_frames(self, chunk: int) -> Tensor:
        """Return a chunk's latents with the prefix's frames written over them."""
        if (given := self._given(chunk)).shape[1] == CHUNK:
            return given.contiguous()
        own = self.latents[chunk] if chunk in self.latents else self.noise(chunk)
        return torch.cat([given, own[:, given.shape[1] :].to(given.device)], dim=1)

    def _given(self, chunk: int) -> Tensor:
        return self.prefix[:, CHUNK * chunk : CHUNK * (chunk + 1)]

    def _no_residual(self) -> LastResidual:
        width = PATCH * PATCH * len(self.prefix)
        return LastResidual(self.prefix.new_zeros(1, CHUNK, self.settings.frame_tokens, width))
