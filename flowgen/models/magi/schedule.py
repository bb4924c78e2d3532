"""MAGI's settings and time grid, which chunk takes which step when, and what each attends to."""

import math
from array import array
from bisect import bisect_left
from functools import cached_property
from statistics import fmean
from typing import Annotated, Literal

from pydantic import Field, field_validator

from flowgen.caching.costs import Iteration, linear_path_change
from flowgen.config.schema import MAX_SIDE, TIME_STRIDE, Settings
from flowgen.config.validation import Section
from flowgen.models.magi.config import CHUNK, TILE_FRAMES

Reach = Annotated[int, Field(ge=1, le=10_000)]  # how many chunks one sees, itself included
Scales = Annotated[list[Annotated[float, Field(ge=0, le=100)]], Field(min_length=1, max_length=64)]

# Three quarters of the steps is a time of exactly 0.3, which is also a threshold. The reference
# counts that step as above it.
TIE = 1e-7
# With 12 steps: each quarter's offsets in sixteenths, and the step-size code of each.
SHORTCUTS = {"8,16,16": ((0, 2, 3), (4, 8, 8)), "16,16,8": ((0, 1, 2), (8, 8, 4))}


class SamplerSettings(Section):
    window_size: int = Field(default=4, ge=1, le=64, description="Chunks denoised at once")
    noise2clean_kvrange: list[Reach] = Field(
        default=[5, 4, 3, 2],
        max_length=1000,
        description="How many chunks one sees, itself included, over equal shares of its steps; "
        "`[]` is unbounded",
    )
    clean_chunk_kvrange: int = Field(
        default=1,
        ge=-1,
        le=10_000,
        description="How many chunks a finished chunk sees when it is encoded; -1 is the last "
        "value of `noise2clean_kvrange`",
    )
    clean_t: float = Field(
        default=0.9999, gt=0, le=1, description="The time at which a finished chunk is encoded"
    )
    shift: float = Field(
        default=3, ge=0.1, le=100, description="How far the steps crowd towards high noise"
    )
    prefix_frames: int = Field(
        default=32,
        ge=TIME_STRIDE,
        le=2400,
        description="Frames read from a clip's end; a multiple of 4. `--video` takes 24 unless "
        "this is set",
    )

    cfg_t_range: Scales = Field(
        default=[0, 0.0217, 0.1, 0.3, 0.999],
        description="Base models: the times, from 0 (noise) to 1, at which each CFG scale starts",
    )
    prev_chunk_scales: Scales = Field(
        default=[1.5, 1.5, 1.5, 1, 1], description="Base models: the CFG scales of earlier chunks"
    )
    text_scales: Scales = Field(
        default=[7.5, 7.5, 7.5, 0, 0], description="Base models: the CFG scales of the prompt"
    )

    nearly_clean_threshold: float = Field(
        default=0.3,
        ge=0,
        le=1,
        description="Distilled models: the time from which a chunk is also evaluated alone",
    )
    prev_chunks_scale: float = Field(
        default=0.7,
        ge=0,
        le=1,
        description="Distilled models: the share of a nearly clean velocity that sees history",
    )
    nominal_steps: int | None = Field(
        default=None,
        ge=1,
        le=1000,
        description="Distilled models: the step count told to the model, if not the true one",
    )
    shortcut_mode: Literal["8,16,16", "16,16,8"] = Field(
        default="8,16,16", description="The uneven time grid used with 12 steps"
    )

    # The reference's launch scripts turn the first two on.
    pad_hq: bool = Field(default=True, description="Add the special token for high quality")
    pad_duration: bool = Field(default=True, description="Add the token for the chunks left")
    pad_static: bool = Field(default=False, description="Add the token for a still opening")
    pad_dynamic: bool = Field(default=False, description="Add the token for a moving opening")
    pad_borderness: bool = Field(default=False, description="Add the token for a border")
    pad_three_d_model: bool = Field(default=False, description="Add the token for a 3D model style")
    pad_two_d_anime: bool = Field(default=False, description="Add the token for a 2D anime style")
    neg_prompt: bool = Field(
        default=False,
        description="Add tokens for borders, cuts, logos and captions to passes without the prompt",
    )

    @property
    def step_unit(self) -> int:
        """Return the number of which the step count must be a multiple."""
        return math.lcm(self.window_size, len(self.noise2clean_kvrange) or 1)

    @field_validator("clean_chunk_kvrange")
    @classmethod
    def _sees_itself(cls, reach: int) -> int:
        if reach == 0:
            raise ValueError("it must be 1 or more, or -1")
        return reach

    @field_validator("prefix_frames")
    @classmethod
    def _holds_whole_latent_frames(cls, frames: int) -> int:
        if extra := frames % TIME_STRIDE:
            below = frames - extra
            raise ValueError(f"it must be a multiple of 4, such as {below} or {below + 4}")
        return frames


class MagiSettings(Settings):
    width: int = Field(ge=32, le=MAX_SIDE)
    height: int = Field(ge=32, le=MAX_SIDE)
    distilled: bool = Field(exclude=True)  # the checkpoint's kind, so not reported as a choice
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)

    @property
    def clip_frames(self) -> int:
        return self.sampler.prefix_frames

    @property
    def branches(self) -> int:
        """Return the KV cache's branches: a base model's prompted pass has keys of its own."""
        return 1 if self.distilled or not any(self.sampler.text_scales) else 2


def time_grid(steps: int, shortcut_mode: str, shift: float = 3) -> list[float]:
    """Return `steps + 1` float32 times, from 0 (noise) to 1 (clean)."""
    levels = [step / steps for step in range(steps)]
    if steps == 12:
        levels = [(4 * (n // 3) + SHORTCUTS[shortcut_mode][0][n % 3]) / 16 for n in range(12)]
    return list(array("f", [level**2 / (shift - (shift - 1) * level**2) for level in (*levels, 1)]))


def decoded_frames(latents: int) -> int:
    """Count the decoded frames. A last VAE tile of one latent frame gives one frame, not four."""
    return TIME_STRIDE * latents - (TIME_STRIDE - 1) * (latents % TILE_FRAMES == 1)


class Schedule:
    """Says when each chunk of a video takes each step, what it sees and how it is guided."""

    def __init__(self, settings: MagiSettings) -> None:
        self.settings, self.sampler = settings, settings.sampler
        self.times = time_grid(settings.steps, self.sampler.shortcut_mode, self.sampler.shift)
        self.sigmas = [1 - time for time in self.times]
        self.lag = settings.steps // self.sampler.window_size  # steps between two chunks' starts
        # A clip's latent frames, which are left out of the video. An image's one frame is not.
        self.clip_latents = self.sampler.prefix_frames // TIME_STRIDE if settings.video else 0
        self.clip_chunks = self.clip_latents // CHUNK  # which hold nothing else
        opening, whole = decoded_frames(CHUNK - self.clip_latents % CHUNK), decoded_frames(CHUNK)
        others = -((opening - settings.frames) // whole)
        self.chunks = self.clip_chunks + 1 + others
        self.frames = opening + others * whole  # at least those asked for
        given = self.clip_latents + math.ceil(settings.reused_frames / TIME_STRIDE)
        self.first = given // CHUNK  # the first chunk that is denoised
        self.iterations = settings.steps + (self.chunks - 1 - self.first) * self.lag

    def iteration(self, index: int) -> Iteration:
        """Return an iteration with one branch: a chunk's CFG passes share one cache decision."""
        newest = self.first + index // self.lag
        oldest = max(newest - self.sampler.window_size + 1, self.first)
        active = range(oldest, min(newest + 1, self.chunks))
        steps = {chunk: index - (chunk - self.first) * self.lag for chunk in active}
        return Iteration(index, self.iterations, steps, self.settings.steps - 1, branches=1)

    @property
    def stored_chunks(self) -> int:
        """Return the KV cache's size in chunks."""
        return self.capacity if self.settings.reads_cached_keys(self.chunks) else 0

    @property
    def unseen(self) -> int:
        """Return how many reused chunks lie too far back for any pass to read."""
        bounded = self.settings.reused_frames and self.sampler.noise2clean_kvrange
        return max(self.first + 1 - self.capacity, 0) if bounded else 0

    def frames_of(self, chunk: int) -> range:
        """Return the video frames that a chunk covers. An input clip's are negative."""
        start = TIME_STRIDE * (CHUNK * chunk - self.clip_latents)
        return range(start, start + TIME_STRIDE * CHUNK)

    def prompt_index(self, chunk: int) -> int:
        """Return the index of the prompt that a chunk reads."""
        return self.settings.span_of(self.frames_of(chunk))

    def live_chunks(self, finished: int) -> range:
        """Return the chunks whose KV will be read before it is rewritten, once `finished` ends."""
        cache, steps = self.settings.cache, self.settings.steps
        coming = self.iteration((finished - self.first) * self.lag + steps).steps
        first = min(self.visible(c, s).start for c in coming for s in range(coming[c], steps))
        if cleans := cache.finished_kv != "last_step":
            first = min(first, self.visible(finished, None).start)
            first += first == finished
        entered = min(finished + self.sampler.window_size, self.chunks)
        if cache.stale_keys == "any_step":
            return range(first, entered)
        return range(first, finished if cleans else finished + 1)

    def typical_change(self, iteration: Iteration, chunk: int | None) -> float:
        """Estimate the caches' signal in advance, for a chunk or for all active ones."""
        steps = list(iteration.steps.values()) if chunk is None else [iteration.steps[chunk]]
        if 0 in steps and iteration.index >= self.settings.steps:
            return 1.0  # the active chunks move on, and unlike chunks are compared
        return fmean(linear_path_change(*self.times[step - 1 : step + 1]) for step in steps if step)

    def code(self, step: int) -> float:
        """Return the step-size code on which a distilled model is conditioned."""
        if self.sampler.nominal_steps:
            return self.sampler.nominal_steps / 2
        if self.settings.steps == 12:
            return SHORTCUTS[self.sampler.shortcut_mode][1][step % self.lag % 3]
        return self.settings.steps / 2

    def nearly_clean(self, step: int) -> bool:
        return self.times[step] > self.sampler.nearly_clean_threshold - TIE

    def guidance(self, step: int) -> tuple[float, float]:
        """Return a base model's CFG scales for the earlier chunks and for the prompt."""
        index = bisect_left(self.sampler.cfg_t_range, self.times[step] + TIE) - 1
        return self.sampler.prev_chunk_scales[index], self.sampler.text_scales[index]

    def weights(self, step: int, oldest: bool) -> tuple[float, float]:
        """Return the scales for the earlier chunks and for the prompt, base model or distilled."""
        if not self.settings.distilled:
            return self.guidance(step)
        mixes = self.settings.cache.nearly_clean == "keep" and oldest and self.nearly_clean(step)
        return self.sampler.prev_chunks_scale if mixes else 1, 0

    def regimes(self, chunk: int) -> list[tuple[float, float]]:
        """Return the `weights` of each of a chunk's steps."""
        steps = self.settings.steps
        return [
            self.weights(step, oldest=chunk == self.first or step >= steps - self.lag)
            for step in range(steps)
        ]

    def visible(self, chunk: int, step: int | None) -> range:
        """Return the chunks that a chunk attends to at a step, or in its clean pass if None."""
        reaches, clean = self.sampler.noise2clean_kvrange, self.sampler.clean_chunk_kvrange
        if reaches and step is not None:
            reach = reaches[step * len(reaches) // self.settings.steps]
        elif reaches:
            reach = reaches[-1] if clean == -1 else clean
        elif chunk < self.first:
            reach = 8 if clean == -1 else clean
        else:
            reach = chunk + 1
        return range(max(chunk + 1 - reach, 0), chunk + 1)

    @cached_property
    def capacity(self) -> int:
        """Return the KV cache's size in chunks: the active ones, and all that they can see."""
        active, history = self.sampler.window_size, self.settings.kv.budget or self.chunks
        if self.sampler.noise2clean_kvrange:
            last = self.chunks - 1
            behind = (
                len(self.visible(last, step)) - active + step // self.lag
                for step in range(self.settings.steps)
            )
            history = max(len(self.visible(last, None)) - 1, *behind)
        return min(history + active, self.chunks)
